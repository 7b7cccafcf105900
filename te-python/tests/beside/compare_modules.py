"""Mooncake's own Python modules, on either store."""

import asyncio

import numpy
import torch
from tensors import modernize_torch

modernize_torch()

ROWS = numpy.arange(64 * 48, dtype=numpy.int32).reshape(64, 48)


def _transfers(run):
    """With the pool that the module makes for itself, with one of the caller's, and in chunks."""
    from mooncake import BufferPool
    from mooncake.structured_object_store import MooncakeBundleTransfer

    yield MooncakeBundleTransfer(run.store)
    yield MooncakeBundleTransfer(run.store, buffer_pool=BufferPool(run.store))
    yield MooncakeBundleTransfer(run.store, default_chunk_bytes=1000)


def case_structured_objects_are_read_whole_and_in_slices(run):
    tensor = torch.arange(24, dtype=torch.float32).reshape(4, 6)
    for transfer in _transfers(run):
        ref = transfer.put_object({"rows": ROWS, "raw": b"bytes", "tensor": tensor})
        whole = transfer.get_object(ref)
        assert numpy.array_equal(whole["rows"], ROWS) and bytes(whole["raw"]) == b"bytes"
        assert torch.equal(whole["tensor"], tensor)
        run.see("kind of array", lambda it: type(it).__name__, whole["rows"])

        spec = transfer.read_spec(ref).select_members(["rows"]).slice_member("rows", 0, 3, 40, 5)
        assert numpy.array_equal(transfer.materialize(spec).objects["rows"], ROWS[3:40:5])
        target = numpy.zeros_like(ROWS[3:40:5])
        transfer.materialize_into(spec, {"rows": target})
        assert numpy.array_equal(target, ROWS[3:40:5])

        run.see("remove", transfer.remove_bundle, ref)
        run.see("removed", transfer.get_object, ref)


def case_a_batch_is_read_by_rows_and_fields(run):
    batch = {"ids": ROWS, "mask": torch.from_numpy(ROWS % 7).float()}
    for transfer in _transfers(run):
        ref = transfer.put(batch, type="dict")
        part = transfer.get(ref, type="dict", rows=[7, 2, 50])
        assert numpy.array_equal(part["ids"], ROWS[[7, 2, 50]])
        assert torch.equal(part["mask"], batch["mask"][[7, 2, 50]])
        run.see("fields", sorted, transfer.get(ref, type="dict", fields=["ids"]))
        transfer.release_result(part)
        run.see("clean up", transfer.cleanup_dataproto, ref)


def case_the_async_store_wraps_every_call(run):
    from mooncake.async_store import MooncakeDistributedStoreAsync

    async def use(store):
        settings = ("127.0.0.1", "P2PHANDSHAKE", 0, 1 << 20, "tcp", "", run.master)
        assert await store.async_setup(*settings) == 0
        keys = [run.key(str(number)) for number in range(8)]
        await asyncio.gather(*(store.async_put(key, key.encode()) for key in keys))
        assert await store.async_get_batch(keys) == [key.encode() for key in keys]
        assert await store.async_put_tensor(run.key(), torch.ones(3)) == 0
        assert torch.equal(await store.async_get_tensor(run.key()), torch.ones(3))
        return await store.async_close()

    store = MooncakeDistributedStoreAsync()
    run.see("unknown call", getattr, store, "async_nothing")
    run.see("close", lambda result: result, asyncio.run(use(store)))


def case_shared_segments_and_the_topology_dump_keep_their_engine(run):
    from mooncake import shared_segment, transfer_engine_topology_dump

    run.see("supported", shared_segment.shared_segment_supported)
    assert transfer_engine_topology_dump.dump_te_topology("").startswith("{")
