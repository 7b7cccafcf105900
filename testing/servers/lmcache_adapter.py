"""`kvferry.lmcache` on LMCache's own loader, keys and L1 memory, in cases that no server shows."""

import json
import select
import signal
import unittest
from typing import Any

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.config import L1MemoryManagerConfig, parse_args
from lmcache.v1.distributed.key_codec import encode_storage_key
from lmcache.v1.distributed.memory_manager.l1_memory_manager import L1MemoryManager
from lmcache.v1.distributed.storage_manager import StorageManager
from lmcache.v1.platform import consume_fd

from caching import start_master
from frameworks import ADAPTER
from kvferry.lmcache import _MAX_UNFINISHED, L2Adapter
from kvferry.store import MooncakeDistributedStore
from processes import HOST, Stage

CHUNK_BYTES = 100_000
PATIENCE_SECONDS = 60
LEASED = -706


class Adapter(unittest.TestCase):
    def setUp(self) -> None:
        stage = Stage(f"lmcache-adapter/{self.id()}")
        self.addCleanup(stage.close)
        self.master = start_master(stage)
        self.l1 = L1MemoryManager(L1MemoryManagerConfig(16 << 20, use_lazy=False, shm_name=""))
        self.addCleanup(self.l1.close)
        self.writer = self.adapter(global_segment_size="16mb")
        self.reader = self.adapter(global_segment_size=0)

    def test_each_key_has_its_own_result(self) -> None:
        self.assertTrue(store(self.writer, [key(1), key(3)], [self.chunk(1), self.chunk(3)]))
        keys, targets = [key(1), key(2), key(3)], [self.chunk(0) for _ in range(3)]
        self.assertEqual(look_up(self.reader, keys), [0, 2])
        self.assertEqual(load(self.reader, keys, targets), [0, 2])
        for seed in (1, 3):
            self.assertTrue(torch.equal(targets[seed - 1].tensor, self.chunk(seed).tensor))

    def test_models_ranks_groups_salts_and_tenants_are_apart(self) -> None:
        store(self.writer, [key(1)], [self.chunk(1)])
        changes = {"model_name": "other", "kv_rank": 1, "object_group_id": 1, "cache_salt": "a"}
        others = [key(1, **{name: value}) for name, value in changes.items()]
        self.assertEqual(look_up(self.reader, [key(1), *others]), [0])
        self.assertEqual(look_up(self.adapter(tenant_id="other"), [key(1)]), [])

    def test_a_value_of_another_length_is_a_miss(self) -> None:
        store(self.writer, [key(1)], [self.chunk(1)])
        targets = [self.chunk(0, size) for size in (CHUNK_BYTES // 2, CHUNK_BYTES, CHUNK_BYTES * 2)]
        self.assertEqual(load(self.reader, [key(1)] * 3, targets), [1])

    def test_a_lock_keeps_a_chunk_from_all_but_a_delete(self) -> None:
        other = MooncakeDistributedStore()
        self.addCleanup(other.close)
        other.setup({"local_hostname": HOST, "metadata_server": "P2PHANDSHAKE"})
        store(self.writer, [key(1)], [self.chunk(1)])
        look_up(self.reader, [key(1)])
        self.assertEqual(other.remove(encode_storage_key(key(1))), LEASED)
        self.reader.delete([key(1)])
        self.assertEqual(look_up(self.reader, [key(1)]), [])

    def test_a_task_that_raises_ends_as_a_miss(self) -> None:
        with self.assertLogs("kvferry", "ERROR"):
            self.assertEqual(load(self.reader, [key(1)], [None]), [])

    def test_an_outage_fills_the_queue_of_stores_and_holds_up_nothing_else(self) -> None:
        self.master.signal(signal.SIGSTOP)
        chunks = [self.chunk(1)]
        tasks = [
            self.reader.submit_store_task([key(1)], chunks) for _ in range(_MAX_UNFINISHED + 1)
        ]
        self.assertEqual(look_up(self.reader, [key(1)]), [])
        self.assertFalse(self.reader.report_status()["is_healthy"])
        done = self.reader.pop_completed_store_tasks()
        self.assertEqual({it: done[it].is_successful() for it in done}, {tasks[-1]: False})

        self.reader.close()
        self.master.signal(signal.SIGCONT)
        self.master.wait_until(lambda: bool(self.writer.report_status()["is_healthy"]), "it woke")
        self.assertEqual(look_up(self.writer, [key(1)]), [])

    def test_settings_that_would_have_no_effect_are_refused(self) -> None:
        with self.assertRaisesRegex(ValueError, "'tenant'"):
            self.adapter(tenant="a")
        with self.assertRaisesRegex(RuntimeError, "-600"):
            self.adapter(global_segment_size="much")
        evicting = ADAPTER | {"eviction": {"eviction_policy": "IsolatedLRU"}}
        flags = ["--l1-size-gb=0.01", "--no-l1-use-lazy", "--eviction-policy=LRU"]
        config = parse_args([*flags, "--l2-adapter", json.dumps(evicting)])
        config.l1_manager_config.memory_config.shm_name = ""
        with self.assertRaisesRegex(ValueError, "master evicts"):
            StorageManager(config)

    def adapter(self, **params: object) -> L2Adapter:
        adapter = L2Adapter(params, self.l1.get_l1_memory_desc())
        self.addCleanup(adapter.close)
        return adapter

    def chunk(self, seed: int, size: int = CHUNK_BYTES) -> Any:
        _, (chunk,) = self.l1.allocate(MemoryLayoutDesc([torch.Size([size])], [torch.uint8]), 1)
        chunk.tensor.random_(generator=torch.Generator().manual_seed(seed))
        return chunk


def key(number: int, **fields: object) -> ObjectKey:
    return ObjectKey(bytes([number]) * 32, **{"model_name": "model", "kv_rank": 0, **fields})


def store(adapter: L2Adapter, keys: list[ObjectKey], chunks: list[Any]) -> Any:
    task = adapter.submit_store_task(keys, chunks)
    wait_for(adapter.get_store_event_fd())
    return adapter.pop_completed_store_tasks()[task].is_successful()


def look_up(adapter: L2Adapter, keys: list[ObjectKey]) -> Any:
    task = adapter.submit_lookup_and_lock_task(keys, {})
    wait_for(adapter.get_lookup_and_lock_event_fd())
    found: Any = adapter.query_lookup_and_lock_result(task)
    return found.get_indices_list()


def load(adapter: L2Adapter, keys: list[ObjectKey], chunks: list[Any]) -> Any:
    task = adapter.submit_load_task(keys, chunks)
    wait_for(adapter.get_load_event_fd())
    loaded: Any = adapter.query_load_result(task)
    return loaded.get_indices_list()


def wait_for(event: int) -> None:
    if not select.select([event], [], [], PATIENCE_SECONDS)[0]:
        raise TimeoutError("no task has ended")
    consume_fd(event)


if __name__ == "__main__":
    unittest.main(verbosity=2)
