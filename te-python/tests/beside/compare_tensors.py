"""The tensor methods, and the embedding tables."""

import contextlib
import ctypes
import struct
import tempfile
from types import SimpleNamespace

import mooncake.store as module
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tensors import (
    DTYPES,
    HEADER,
    along,
    axis,
    encoded,
    modernize_torch,
    numbered,
    partition,
    showing,
    shown,
    target,
    tp,
)

# With an old torch, Mooncake cannot read the 16-bit floats.
UNREADABLE = [] if hasattr(torch, "uint16") else [torch.float16, torch.bfloat16]
modernize_torch()

MARK = slice(172, 176)
MATRIX = numbered(4, 6)
OTHER_AXES = [
    [axis("dp", 1, 2)],
    [axis("EP", 0, 2, expert_id=7)],
    [axis("pp", 1, 3, stage_id=-4), axis("dp", 0, 1), axis("ep", 1, 2, expert_id=0)],
]


@contextlib.contextmanager
def buffer(run, content=b""):
    memory = ctypes.create_string_buffer(content, 4096)
    addr = ctypes.addressof(memory)
    assert run.store.register_buffer(addr, len(memory)) == 0
    yield addr
    assert run.store.unregister_buffer(addr) == 0


def see(run, method, *args, **kwargs):
    """Records a call of the store, under a label that is the same on both sides."""
    label = f"{len(run.records)}: {method} {args[0] if args else ''}"
    return run.see(label, showing(getattr(run.store, method)), *args, **kwargs)


def differs(run, method, *args, ours, theirs, listed):
    call, ours, theirs = showing(getattr(run.store, method)), shown(ours), shown(theirs)
    run.differs(f"{method} {args[0]}", call, *args, ours=ours, theirs=theirs, listed=listed)


def see_read(run, key, wanted):
    see(run, "get_tensor_with_parallelism", key, wanted)
    with buffer(run) as addr:
        if see(run, "get_tensor_with_parallelism_into", key, addr, 4096, wanted):
            run.see("the buffer", ctypes.string_at, addr, 1024)


def config(**settings):
    made = module.ReplicateConfig()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


def case_every_type_and_layout_is_stored_as_the_same_bytes(run):
    tensors = [numbered(2, 3, dtype=dtype) for dtype in DTYPES]
    tensors += [MATRIX.t(), MATRIX[1:, ::2], MATRIX[:1].expand(3, 6), numbered(*[1] * 7, 2)]
    tensors += [numbered(0), numbered(3, 0, 2), MATRIX.clone().requires_grad_()]
    keys = [run.key(at) for at in range(len(tensors))]
    see(run, "batch_put_tensor", keys=keys, tensors_list=tensors)
    see(run, "get_batch", keys)
    see(run, "batch_get_tensor", keys=[keys[0], run.key("missing"), keys[0]])
    for key, tensor in zip(keys, tensors, strict=True):
        value = run.see("encoded", encoded, tensor)
        if tensor.dtype not in UNREADABLE:
            see(run, "get_tensor", key)
            run.see("decoded", showing(module._deserialize_tensor), value)
    run.see("header", module._tensor_metadata_size)


def case_puts_keep_a_value_and_upserts_replace_it(run):
    writes = ["put_tensor", "pub_tensor", "upsert_tensor", "upsert_pub_tensor"]
    writes += ["put_tensor_with_tp", "pub_tensor_with_tp"]
    writes += ["put_tensor_with_parallelism", "upsert_tensor_with_parallelism"]
    for method in writes:
        one, many = run.key(method), run.key(f"batch_{method}")
        for tensor in (MATRIX, numbered(3, dtype=torch.int16)):
            see(run, method, key=one, tensor=tensor)
            see(run, f"batch_{method}", [many, ""], tensors_list=[tensor, tensor])
            see(run, "get_tensor", key=one)
            see(run, "get_tensor_with_parallelism", key=many)
        see(run, f"batch_{method}", [many], [])
        see(run, f"batch_{method}", [], [])
    for method in ("batch_put_tensor", "batch_upsert_tensor"):
        see(run, method, [run.key(f"twice {method}")] * 2, [MATRIX, MATRIX + 1])
        see(run, "get_tensor", run.key(f"twice {method}"))


def case_what_is_no_tensor_is_refused(run):
    bad = [None, "text", np.ones(2), numbered(*[1] * 9), MATRIX.to(torch.complex64)]
    bad += [MATRIX.to_sparse(), MATRIX.to("meta")]
    for tensor in bad:
        see(run, "batch_put_tensor", [run.key("bad"), run.key("good")], [tensor, MATRIX])
        run.see("encoded", module._serialize_tensor, tensor)
    see(run, "batch_is_exist", [run.key("bad"), run.key("good")])
    see(run, "put_tensor", 7, MATRIX)
    see(run, "batch_get_tensor", "text")


def case_values_with_a_bad_header_are_refused(run):
    good = encoded(MATRIX)
    bad = [b"short", good[: HEADER - 1], good[:-4], good + b"more"]
    fields = [(0, 1), (4, 2), (8, 15), (8, 1), (12, 9), (12, 1), (24, 8), (32, 8), (168, 5)]
    bad += [good[:at] + struct.pack("<i", value) + good[at + 4 :] for at, value in fields]
    for at, value in enumerate(bad):
        run.see(f"decoded {at}", showing(module._deserialize_tensor), value)
        assert run.store.put(run.key(at), value) == 0
        see(run, "get_tensor", run.key(at))
    for at, value in enumerate(bad):
        with buffer(run, value) as addr:
            see(run, "put_tensor_from", run.key("from"), addr, len(value))
            see(run, "get_tensor_into", run.key(at), addr, 4096)
    gap = good[:24] + struct.pack("<Q", HEADER + 16) + good[32:] + bytes(16)
    with buffer(run, gap) as addr:
        listed = "A header that leaves a gap"
        arguments = (run.key("from"), addr, len(gap))
        differs(run, "put_tensor_from", *arguments, ours=-600, theirs=0, listed=listed)


def case_buffers_hold_the_header_and_the_elements(run):
    store, value = run.store, encoded(MATRIX)
    with buffer(run, value) as source, buffer(run) as sink:
        for method in ["put_tensor", "upsert_tensor", "put_tensor_with_tp"] + [
            "put_tensor_with_parallelism",
            "upsert_tensor_with_parallelism",
        ]:
            one, many = run.key(method), [run.key(f"{method} {at}") for at in range(2)]
            assert store.put_tensor(one, numbered(2)) == 0
            see(run, f"{method}_from", key=one, buffer_ptr=source, size=len(value))
            see(run, f"{method}_from", one, 0, len(value))
            see(run, f"batch_{method}_from", many, [source, sink], [len(value)] * 2)
            see(run, "batch_is_exist", many)
            see(run, f"batch_{method}_from", many, [source], [len(value)] * 2)
            see(run, f"batch_{method}_from", many, buffer_ptrs=[source] * 2, sizes=[len(value)] * 2)
            see(run, "batch_get_tensor_into", [one, many[1]], [sink, sink + 1024], [1024] * 2)

        store.get_tensor_into(key=many[0], buffer_ptr=sink, size=len(value)).fill_(9)
        run.see("the tensor shares the buffer", ctypes.string_at, sink, len(value))
        see(run, "get_tensor_into", many[0], sink, len(value) - 1)
        see(run, "get_tensor_into", many[0], 0, 4096)
        see(run, "get_tensor_into", run.key("missing"), sink, 4096)
        see(run, "batch_get_tensor_into", many, [sink], [4096])
        see(run, "batch_get_tensor_with_tp_into", many, [sink], [4096], 0, 2)


def case_configs(run):
    two = [run.key(0), run.key(1)]
    see(run, "pub_tensor", run.key(), MATRIX, config(preferred_segments=["a", "b"]))
    see(run, "batch_upsert_pub_tensor", two, [MATRIX] * 2, config(preferred_segments=["a", "b"]))
    see(run, "pub_tensor", run.key(), MATRIX, config=config(replica_num=0))
    see(run, "batch_pub_tensor", two, [MATRIX] * 2, config(group_ids=["a"]))
    see(run, "batch_pub_tensor", two, [None, MATRIX], config(group_ids=["a", "b"]))
    see(run, "batch_pub_tensor_with_tp", two, [MATRIX] * 2, config(group_ids=["c", "d"]), 0, 2)
    see(run, "pub_tensor_with_tp", run.key(2), MATRIX, config(group_ids=["e", "f"]), 0, 2)
    arguments = (run.key(3), MATRIX, config(group_ids=["g"]), 0, 2)
    differs(run, "pub_tensor_with_tp", *arguments, ours=0, theirs=-600, listed="one group id")


def case_a_store_that_is_not_set_up(run):
    store, key = module.MooncakeDistributedStore(), run.key()
    run.see("put", store.put_tensor, key, MATRIX)
    run.see("batch", store.batch_put_tensor_with_tp, [key], [MATRIX], tp_size=2)
    run.see("get", store.batch_get_tensor, [key])
    run.see("full", store.get_tensor_with_parallelism, key, target("full"))
    run.see("cuda", store.get_tensor_into_cuda, key, MATRIX)
    run.see("save", store.save_tensor_to_safetensor, key)


def case_tp_shards(run):
    value = encoded(MATRIX)
    with buffer(run, value) as source, buffer(run) as sink:
        for size, dim in [(2, 0), (3, 1), (0, 5), (3, 0), (2, 2), (2, -1)]:
            keys = [run.key(f"{form} {size} {dim}") for form in ("tensor", "from")]
            cut = {"tp_rank": 1, "tp_size": size, "split_dim": dim}
            see(run, "put_tensor_with_tp", keys[0], MATRIX, **cut)
            see(run, "put_tensor_with_tp_from", keys[1], source, len(value), **cut)
            for rank in range(size + 1):
                values = run.store.get_batch([f"{key}_tp_{rank}" for key in keys])
                run.see("stored", list, [it[: MARK.start] + it[MARK.stop :] for it in values])
                see(run, "batch_get_tensor_with_tp", base_keys=keys, tp_rank=rank, tp_size=size)
                see(run, "get_tensor_with_tp_into", keys[0], sink, 4096, rank, size, 0)
        see(run, "batch_put_tensor_with_tp", keys, [numbered(3), numbered(0, 2)], tp_size=2)
        see(run, "get_tensor_with_tp", keys[1], 1, 2)
        see(
            run,
            "batch_put_tensor_with_tp_from",
            keys,
            [sink + 2048, source],
            [len(value)] * 2,
            0,
            2,
        )


def case_shards_that_carry_a_mark_are_read(run):
    assert run.store.put_tensor_with_tp(run.key(), MATRIX, tp_size=2) == 0
    for key in (run.key("key_tp_0"), run.key("key_tp_1")):
        value = bytearray(run.store.get(key))
        value[MARK] = b"mark"
        assert run.store.upsert(key, value) == 0
    assert see(run, "get_tensor_with_tp", run.key(), 1, 2) == shown(MATRIX[2:])
    see_read(run, run.key(), target("full", tp(0, 2, 0)))


def case_a_lone_tp_axis_names_the_shard_that_is_given(run):
    key, whole = run.key(), numbered(2, 12, 2)
    for rank, shard in enumerate(whole.chunk(4, 1)):
        see_read(run, key, target("full", tp(0, 4, 1)))
        see(run, "put_tensor_with_parallelism", key, shard, parallelism=along(tp(rank, 4, 1)))
        see_read(run, key, target("shard", tp(rank, 4, 1)))
    see(run, "get_batch", [f"{key}_tp_3", f"{key}__parallelism_manifest"])
    for size in (1, 2, 3, 6):
        see_read(run, key, target("full", tp(0, size, 1)))
        for rank in range(size):
            see_read(run, key, target("shard", tp(rank, size, 1)))
    for wanted in (target("full", tp(0, 5, 1)), target("full", tp(0, 2, 0)), target("full")):
        see_read(run, key, wanted)
    with buffer(run) as addr:
        size = len(encoded(whole)) - 1
        see(run, "get_tensor_with_parallelism_into", key, addr, size, target("full", tp(0, 4, 1)))


def case_with_other_axes_the_shard_is_cut_from_the_whole(run):
    for at, others in enumerate(OTHER_AXES):
        key = run.key(at)
        for method, tensor in [("put", MATRIX), ("put", MATRIX + 1), ("upsert", MATRIX + 2)]:
            ranks = [along(tp(rank, 3, 1), *others) for rank in range(3)]
            see(run, f"batch_{method}_tensor_with_parallelism", [key] * 3, [tensor] * 3, ranks)
            see_read(run, key, target("full", *others, tp(1, 3, 1)))
        see_read(run, key, target("shard", *others, tp(2, 3, 1)))
        see_read(run, key, target("shard", tp(1, 2, 1), *others))
        see_read(run, key, target("shard", tp(1, 3, 1)))
        see(run, "put_tensor_with_parallelism", key, MATRIX, along(*others))
        see_read(run, key, target("shard", *others))
        see_read(run, key, target("full", *others))
    names = ["0__dp_1of2", "1__tp_2of3_sd1__ep_0of2_eid7", "1__parallelism_manifest"]
    names += ["2__dp_0of1__ep_1of2_eid0__pp_1of3_sid-4"]
    assert all(see(run, "get_batch", [run.key(name) for name in names]))


def case_a_buffer_is_cut_into_all_its_shards(run):
    value = encoded(MATRIX)
    with buffer(run, value) as addr:
        for at, others in enumerate([[], *OTHER_AXES]):
            key, parallelism = run.key(at), along(tp(1, 2, 0), *others)
            see(run, "upsert_tensor_with_parallelism_from", key, addr, len(value), parallelism)
            see(run, "is_exist", f"{key}__parallelism_manifest")
            see_read(run, key, target("full", tp(0, 2, 0), *others))
            see_read(run, key, target("shard", tp(0, 2, 0), *others))
            see_read(run, key, target("shard", tp(3, 4, 0), *others))
        see(run, "put_tensor_with_parallelism_from", key, addr, len(value), along(*others))
        see_read(run, key, target("shard", *others))


def case_writers_each_store_a_part(run):
    key, value = run.key(), encoded(MATRIX)
    see(run, "put_tensor_with_parallelism", key, MATRIX, writer_partition=partition(0, 3, 1))
    parts = [partition(1, 3, 1)]
    see(run, "batch_upsert_tensor_with_parallelism", [key], [MATRIX], writer_partitions=parts)
    see_read(run, key, target("full"))
    with buffer(run, value) as addr:
        last = {"writer_partition": partition(2, 3, 1)}
        see(run, "put_tensor_with_parallelism_from", key, addr, len(value), **last)
    assert all(see(run, "get_batch", [f"{key}__writer_2of3_sd1", f"{key}__writer_manifest"]))
    wanted = [target("full"), target("shard", tp(1, 3, 1)), target("shard", tp(1, 2, 1)), None]
    see(run, "batch_get_tensor_with_parallelism", keys=[key] * 4, targets=wanted)
    see(run, "put_tensor", run.key("plain"), MATRIX)
    for name in (key, run.key("plain")):
        see_read(run, name, target("full"))
        see_read(run, name, target("as_stored"))
    see(run, "get_tensor_with_parallelism", run.key("plain"), target("shard", tp(0, 1, 0)))


def case_bad_axes_and_targets(run):
    key, good = run.key(), along(tp(0, 2, 0))
    bad = [[], [tp(2, 2, 0)], [tp(0, 0, 0)], [tp(-1, 2, 0)], [tp(0, 2, None)], [tp(0, 2, -1)]]
    bad += [[tp(0, 2, 2)], [tp(0, 2, 0)] * 2, [axis("xp", 0, 1)], [axis("dp", 0, 2, split_dim=0)]]
    bad += [[axis("ep", 0, 2)], [axis("pp", 0, 2)], [axis("dp", 0, 2), tp(0, 4, 1)]]
    for axes in bad:
        see(run, "put_tensor_with_parallelism", key, MATRIX, along(*axes))
        see_read(run, key, target("shard", *axes))
    for part in [partition(2, 2, 0), partition(0, 3, 0), partition(0, 2, 2), "text"]:
        see(run, "put_tensor_with_parallelism", key, MATRIX, writer_partition=part)
    see(run, "put_tensor_with_parallelism", key, MATRIX, "text")
    see(run, "put_tensor_with_parallelism", key, MATRIX, good, config(), partition(0, 2, 0))
    see(run, "batch_put_tensor_with_parallelism", [key] * 2, [MATRIX] * 2, [good])
    see(run, "remove_by_regex", f"^{key}", True)
    see(run, "batch_put_tensor_with_parallelism", [key] * 3, [MATRIX] * 3, [None, "text", good])
    for wanted in ["text", target("as_stored", tp(0, 2, 0)), target("shard")]:
        see_read(run, key, wanted)
    for mode in ("FULL", "other"):
        see_read(run, key, SimpleNamespace(mode=mode, parallelism=None))
    see(run, "batch_get_tensor_with_parallelism", [key] * 2, [None])
    see(run, "batch_get_tensor_with_parallelism_into", [key] * 2, [1], [1])


def case_the_classes_check_and_copy_what_they_are_given(run):
    names = ("kind", "rank", "size", "split_dim", "expert_id", "stage_id")
    run.see("axis", lambda: [getattr(module.ParallelAxis(), name) for name in names])
    run.see("target", lambda: [module.ReadTarget().mode, module.ReadTarget().parallelism])
    for name, value in [("kind", 1), ("rank", "1"), ("size", None), ("stage_id", []), ("x", 1)]:
        run.see(name, setattr, module.ParallelAxis(), name, value)
    run.see("axes", along, "text")
    for mode in ("Shard", "other", 1):
        run.see("mode", lambda mode=mode: target(mode).mode)
    first = tp(0, 2, 0)
    parallelism, wanted = along(first), module.ReadTarget()
    first.rank, wanted.parallelism = 1, parallelism
    parallelism.axes[0].size = 4
    run.see("copies", lambda: [parallelism.axes[0].rank, wanted.parallelism.axes[0].size])
    run.see("in place", lambda: parallelism.axes[0].size)


def case_safetensors(run):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        see(run, "put_tensor", "saved", MATRIX)
        see(run, "save_tensor_to_safetensor", "saved")
        see(run, "save_tensor_to_safetensor", key="saved", file_name="one")
        run.see("the file", lambda: {name: shown(it) for name, it in load_file("saved").items()})
        see(run, "save_tensor_to_safetensor", "saved", "no folder/one")
        see(run, "save_tensor_to_safetensor", "missing")
        save_file({"a": numbered(1), "b": numbered(2)}, "two")
        save_file({}, "none")
        with open("other", "w") as file:
            file.write("not a safetensors file")
        for key, name in [("renamed", "one"), ("b", "two"), (None, "two")] + [
            ("c", name) for name in ("none", "other", "missing")
        ]:
            see(run, "load_tensor_from_safetensor", key=key, file_name=name)
            see(run, "get_tensor", key or name)
        see(run, "load_tensor_from_safetensor", file_name="one")
        see(run, "load_tensor_from_safetensor", "c")
        listed = "A file with several entries"
        differs(
            run,
            "load_tensor_from_safetensor",
            "c",
            "two",
            ours=None,
            theirs=numbered(1),
            listed=listed,
        )


def case_where_mooncake_gives_another_tensor(run):
    store, scalar, negated = run.store, torch.tensor(3.0), MATRIX._neg_view()
    assert store.batch_put_tensor([run.key("scalar"), run.key("neg")], [scalar, negated]) == [0, 0]
    differs(
        run, "get_tensor", run.key("scalar"), ours=scalar, theirs=scalar[None], listed="A scalar"
    )
    differs(run, "get_tensor", run.key("neg"), ours=-MATRIX, theirs=MATRIX, listed="negated view")

    assert store.put_tensor_with_tp(run.key(), MATRIX, 0, 2, 1) == 0
    another = {"ours": None, "theirs": MATRIX[:, :3], "listed": "A shard of another cut"}
    differs(run, "get_tensor_with_tp", run.key(), 0, 3, 1, **another)
    differs(run, "get_tensor_with_parallelism", run.key(), target("shard", tp(0, 2, 0)), **another)


def case_where_kvferry_takes_more(run):
    store, key = run.store, run.key()
    parameter = torch.nn.Parameter(MATRIX)
    differs(run, "put_tensor", key, parameter, ours=0, theirs=-600, listed="`nn.Parameter`")
    assert store.put_tensor(key, MATRIX) == 0
    listed = "`get_tensor_into_cuda` needs"
    differs(run, "get_tensor_into_cuda", key, MATRIX * 0, ours=96, theirs=-600, listed=listed)
    see(run, "batch_get_tensor_into_cuda", [key, run.key("missing")], [numbered(2), MATRIX])
    listed = "Any sequence"
    differs(run, "batch_put_tensor", [key], (MATRIX,), ours=[0], theirs="TypeError", listed=listed)
    arguments = (key, "text", along(tp(0, 2, 0)))
    listed = "raises `AttributeError`"
    differs(
        run,
        "put_tensor_with_parallelism",
        *arguments,
        ours=-600,
        theirs="AttributeError",
        listed=listed,
    )
    assert store.put_tensor_with_tp(run.key("cut"), MATRIX, 0, 2, 1) == 0
    arguments = (run.key("cut"), target("full", tp(0, 1, 1)))
    listed = "A tp axis of size 1"
    differs(run, "get_tensor_with_parallelism", *arguments, ours=MATRIX, theirs=None, listed=listed)
    loose = ctypes.create_string_buffer(4096)
    arguments = ("get_tensor_with_parallelism_into", key, ctypes.addressof(loose), len(loose))
    differs(run, *arguments, ours=MATRIX, theirs=None, listed="A buffer that is not registered")
    assert store.put_tensor_with_parallelism(key, MATRIX, along(axis("dp", 0, 2, stage_id=1))) == 0
    differs(run, "is_exist", f"{key}__dp_0of2", ours=1, theirs=0, listed="an axis of another kind")

    small, long = run.open(local_buffer_size=1 << 20), numbered(1 << 19)
    assert store.put_tensor(run.key("long"), long) == 0
    run.differs(
        "a long get",
        lambda: shown(small.get_tensor(run.key("long"))) == shown(long),
        ours=True,
        theirs=False,
        listed="longer than `local_buffer_size`",
    )


def case_engram_tables(run):
    def layer(rows, dim, store):
        settings = module.EngramStoreConfig()
        settings.table_vocab_sizes, settings.embedding_dim = rows, dim
        return module.EngramStore(layer_id=3, config=settings, store=store)

    def lookup(engram, ids):
        rows = engram.lookup(row_ids=ids)
        return [str(rows.dtype), rows.tolist()]

    default = module.EngramStoreConfig()
    run.see("defaults", lambda: [default.table_vocab_sizes, default.embedding_dim])
    for bad in [([], 2, None), ([3, 0], 2, None), ([3], 0, None), ([3], 2, "text")]:
        run.see(f"layer {bad}", layer, *bad)
    tables, ids = [numbered(3, 2).numpy(), np.arange(10.0).reshape(2, 5).T], [[[2, 4], [0, 4]]]
    for engram in (layer([3, 5], 2, None), layer([3, 5], 2, run.store)):
        for name in ("table_vocab_sizes", "store_keys", "num_heads", "embedding_dim"):
            run.see(name, getattr(engram, f"get_{name}"))
        run.see("no tables", lookup, engram, ids)
        for given in (tables[:1], tables[::-1], tables, tables):
            run.see("populate", engram.populate, embedding_buffers=given)
        see(run, "get_batch", engram.get_store_keys())
        for given in [ids, np.array(ids, np.int32), [], [[]], [[[0]]], [[[3, 0]]], [[[0, -1]]]]:
            run.see(f"lookup {given}", lookup, engram, given)
        run.see("ragged", lookup, engram, [[[0, 0], [0]]])
        for force in (False, True, True):
            run.see("remove", engram.remove_from_store, force=force)
