"""Memory that is lent after `setup`, and taken back."""

import os
import sys

import pytest

from stores import PAGE, open_store, start_master, value_of
from support import eventually

MIB = 1 << 20


@pytest.fixture
def master(spawn):
    return start_master(spawn, 0, "--default_kv_lease_ttl=0").expect("listening on")


@pytest.fixture
def pool(tmp_path):
    path = tmp_path / "pool"
    path.write_bytes(bytes(2 * MIB))
    return path


def test_a_file_holds_the_objects_within_its_range_and_is_free_after_the_unmount(master, pool):
    store, reader = open_store(master), open_store(master)
    mount = store.mount_segment(pool, MIB, MIB)
    assert reader.put("a", value_of("a")) == 0
    assert (reader.get("a"), store.get("a")) == (value_of("a"), value_of("a"))
    assert pool.read_bytes().find(value_of("a")) >= MIB
    assert pool.read_bytes()[:MIB] == bytes(MIB)

    assert store.unmount_segment(mount["segment_ids"]) == 0
    assert reader.is_exist("a") == 0
    assert reader.mount_segment(pool, 2 * MIB)["ret"] == 0
    reader.close()
    assert store.mount_segment(pool, 2 * MIB)["ret"] == 0


def test_no_byte_of_a_file_is_lent_twice(master, pool):
    store, other = open_store(master), open_store(master)
    first = store.mount_segment(pool, MIB)["segment_ids"]
    assert store.put("a", value_of("a")) == 0
    assert store.mount_segment(pool, MIB, MIB // 2)["ret"] == -1
    assert other.mount_segment(pool, MIB)["ret"] == -1

    second = store.mount_segment(pool, MIB)["segment_ids"]
    assert (store.unmount_segment(first), store.get("a")) == (0, value_of("a"))
    assert (store.unmount_segment(second), store.is_exist("a")) == (0, 0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 0),
        lambda path: path.write_bytes(bytes(2 * MIB)),
    ],
    ids=["truncated", "made anew"],
)
def test_a_damaged_file_leaves_the_store_and_hands_nothing_over(master, pool, damage, caplog):
    store = open_store(master)
    mount = store.mount_segment(pool, 2 * MIB)
    assert store.put("a", value_of("a")) == 0
    reader = open_store(master, segment=MIB)
    damage(pool)
    eventually(lambda: reader.is_exist("a") == 0)
    eventually(lambda: "truncated or overwritten" in caplog.text)
    assert store.unmount_segment(mount["segment_ids"]) == 0


def test_a_file_that_its_file_system_cannot_fill_is_refused(master, spawn, tmp_path):
    small = 'mount -t tmpfs -o size=1M tmpfs "$0" && truncate -s 2M "$0/pool" && exec "$@"'
    script = (
        "import sys; from stores import open_store;"
        "print('gave', open_store(sys.argv[1]).mount_segment(sys.argv[2], 2 << 20)['ret'])"
    )
    program = (sys.executable, "-u", "-c", script, master, tmp_path / "pool")
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c", small, tmp_path)
    child = spawn(*private, *program, PYTHONPATH=os.path.dirname(__file__))
    assert child.expect("gave") == "-1"
    assert "No space left" in child.output


def test_a_grace_period_and_a_close_hand_the_objects_over(master):
    stores = [open_store(master) for _ in range(3)]
    mount = stores[0].allocate_and_mount_segment(1)
    assert stores[0].put("a", value_of("a")) == 0

    def segments():
        return {it.segment for it in stores[2].get_replica_desc("a")}

    assert stores[1].allocate_and_mount_segment(1)["ret"] == 0
    assert stores[0].unmount_and_free_segment(mount["segment_ids"], 3600) == 0
    eventually(lambda: stores[1].get_hostname() in segments())
    stores[0].close()
    assert stores[2].allocate_and_mount_segment(1)["ret"] == 0
    stores[1].close()
    assert (segments(), stores[2].get("a")) == ({stores[2].get_hostname()}, value_of("a"))


def test_an_unmounted_disk_is_hidden_and_keeps_what_was_not_removed(master, tmp_path):
    disk = {"enable_ssd_offload": True, "ssd_offload_path": str(tmp_path)}
    store = open_store(master, segment=PAGE, **disk)
    keys = ["kept", "removed", "in memory"]
    for key in keys:
        assert store.put(key, value_of(key)) == 0
    assert store.batch_is_exist(keys) == [1, 1, 1]

    assert store.unmount_local_disk_segment() == 0
    assert store.get_batch(keys) == [b"", b"", value_of("in memory")]
    assert store.remove("removed") == 0
    store.close()
    store = open_store(master, segment=PAGE, **disk)
    assert [store.get(key) for key in keys] == [value_of("kept"), b"", value_of("in memory")]
