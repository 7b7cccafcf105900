"""SGLang's own `MooncakeStore` on a stand-in pool, for models and settings that no server runs."""

import hashlib
import os
import unittest
from typing import Any
from unittest import mock

import torch
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import (
    MooncakeHostTensorAllocator,
    MooncakeStore,
)

from caching import start_master
from frameworks import MASTER
from host_pool import HostPool, tokens_of
from processes import HOST, Stage

METADATA_PORT = 8080
CLIENT_PORT = 50052

# The pages that the writer saves, and where the reader wants them.
SAVED = [3, 0, 23, 7, 8, 9, 15, 1]
LOADED = [10, 22, 2, 0, 5, 4, 23, 17]


class MooncakeStoreOnKvferry(unittest.TestCase):
    def setUp(self) -> None:
        self.stage = Stage(f"sglang-backend/{self.id()}")
        self.addCleanup(self.stage.close)
        master = start_master(self.stage, "--enable_http_metadata_server=true")
        master.wait_for_port(METADATA_PORT)

    def test_mla(self) -> None:
        self.save_and_load(mla=True)

    def test_mla_with_a_buffer_for_each_layer(self) -> None:
        self.save_and_load(mla=True, layer_first=True)

    def test_groups(self) -> None:
        writer = self.save_and_load(enable_group_semantics=True)
        self.assertTrue(writer._can_use_group_semantics())

    def test_the_metadata_server_of_the_master(self) -> None:
        self.save_and_load(metadata_server=f"http://{HOST}:{METADATA_PORT}/metadata")

    def test_the_engine_of_prefill_and_decode_is_shared(self) -> None:
        # Without a device, SGLang shares its engine only under this variable. The other patch makes
        # it forget the engine afterwards.
        with (
            mock.patch.dict(os.environ, MC_FORCE_TCP="1"),
            mock.patch.object(mooncake_transfer_engine, "_mooncake_transfer_engine", None),
        ):
            engine = mooncake_transfer_engine.init_mooncake_transfer_engine(HOST)
            writer = self.backend(self.pool(1), global_segment_size=64 << 20)
        self.assertEqual(writer.store.get_hostname(), engine.get_session_id())
        self.move_pages(writer, self.backend(self.pool(2), global_segment_size=0))

    def test_standalone_storage(self) -> None:
        node = self.stage.start("node", "mooncake_client", "--global_segment_size=64MB")
        node.wait_for_port(CLIENT_PORT)
        pools = [self.pool(seed) for seed in (1, 2)]
        for pool in pools:
            pool.move_to(MooncakeHostTensorAllocator())
        address = f"{HOST}:{CLIENT_PORT}"
        writer, reader = (
            self.backend(pool, standalone_storage=True, client_server_address=address)
            for pool in pools
        )
        self.move_pages(writer, reader)

    def test_clear(self) -> None:
        writer = self.backend(self.pool(1), global_segment_size=64 << 20)
        keys = page_hashes(len(SAVED))
        self.assertTrue(all(writer.batch_set_v1(keys, tokens_of(SAVED))))
        writer.clear()
        self.assertEqual(writer.batch_exists(keys), 0)

    def save_and_load(
        self, *, mla: bool = False, layer_first: bool = False, **settings: Any
    ) -> MooncakeStore:
        """The reader donates nothing, so every byte that it gets has crossed a connection."""
        pools = [self.pool(seed, mla, layer_first) for seed in (1, 2)]
        writer = self.backend(pools[0], mla, global_segment_size=64 << 20, **settings)
        reader = self.backend(pools[1], mla, global_segment_size=0, check_server=True, **settings)
        self.move_pages(writer, reader)
        return writer

    def move_pages(self, writer: MooncakeStore, reader: MooncakeStore) -> None:
        *keys, absent = page_hashes(len(SAVED) + 1)
        self.assertEqual(reader.batch_exists(keys), 0)
        self.assertEqual(writer.batch_set_v1(keys[:3], tokens_of(SAVED[:3])), [True] * 3)
        self.assertEqual(reader.batch_exists(keys), 3)
        self.assertEqual(writer.batch_set_v1(keys, tokens_of(SAVED)), [True] * len(keys))
        self.assertEqual(reader.batch_exists(keys), len(keys))
        self.assertEqual(reader.batch_exists([*keys[:5], absent, *keys[5:]]), 5)

        expected = reader.mem_pool_host.kv_buffer.clone()
        expected[:, LOADED] = writer.mem_pool_host.kv_buffer[:, SAVED]
        found = reader.batch_get_v1([absent, *keys], tokens_of([1, *LOADED]))
        self.assertEqual(found, [False] + [True] * len(keys))
        self.assertTrue(torch.equal(reader.mem_pool_host.kv_buffer, expected))

    def pool(self, seed: int, mla: bool = False, layer_first: bool = False) -> HostPool:
        return HostPool(parts=1 if mla else 2, layer_first=layer_first, seed=seed)

    def backend(self, pool: HostPool, mla: bool = False, **settings: Any) -> MooncakeStore:
        """Its constructor does the warm-up. Other settings keep SGLang's defaults, such as RDMA."""
        config = HiCacheStorageConfig(
            tp_rank=0,
            tp_size=1,
            pp_rank=0,
            pp_size=1,
            attn_cp_rank=0,
            attn_cp_size=1,
            is_mla_model=mla,
            enable_storage_metrics=False,
            is_page_first_layout=not pool.layer_first,
            model_name=self.id(),
            extra_config={"master_server_address": MASTER, **settings},
        )
        backend = MooncakeStore(config, pool)
        self.addCleanup(backend.store.close)
        backend.register_mem_pool_host(pool)
        return backend


def page_hashes(count: int) -> list[str]:
    return [hashlib.sha256(bytes([page])).hexdigest() for page in range(count)]


if __name__ == "__main__":
    # These clients share a host, as the ranks of one server do.
    del os.environ["MC_FORCE_TCP"]
    unittest.main(verbosity=2)
