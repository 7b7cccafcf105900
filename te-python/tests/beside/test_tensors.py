"""What the tensor methods promise beyond Mooncake's. They are here because they need torch."""

import ctypes
import math
import mmap
import random
import subprocess
import sys
import threading

import pytest
import torch
from tensors import DTYPES, HEADER, along, axis, encoded, numbered, partition, shown, target, tp

from kvferry.store import _deserialize_tensor
from kvferry.store._tensors import reads
from stores import open_store
from support import Memory

MIB = 1 << 20


@pytest.fixture
def store(master):
    store = open_store(master, segment=24 * MIB)
    yield store
    store.close(0)


def test_importing_the_store_imports_no_torch():
    script = "import sys, kvferry.store; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_any_cut_is_read_back_as_any_other(store, master):
    dice, reader, memory = random.Random(1), open_store(master), Memory(MIB)
    for key in map(str, range(40)):
        stored, wanted = dice.randint(1, 4), dice.randint(1, 5)
        shape = [dice.choice([0, 1, 1, 2, 2, 3, 3, 5]) for _ in range(dice.randint(1, 4))]
        dim = dice.randrange(len(shape))
        # Short tensors and long ones are read in different ways.
        shape[dim] *= math.lcm(stored, wanted) * dice.choice([1, 6000 // max(math.prod(shape), 1)])
        whole = numbered(*shape[::-1], dtype=dice.choice(DTYPES))
        whole = whole.permute(*reversed(range(len(shape))))
        others = dice.choice([[], [axis("pp", 0, 2, stage_id=3)]])
        for rank, shard in enumerate(whole.tensor_split(stored, dim)):
            place = along(tp(rank, stored, dim), *others)
            assert store.put_tensor_with_parallelism(key, whole if others else shard, place) == 0

        rank = dice.randrange(wanted)
        for mode, expected in [("full", whole), ("shard", whole.tensor_split(wanted, dim)[rank])]:
            read = target(mode, *others, tp(rank, wanted, dim))
            assert shown(reader.get_tensor_with_parallelism(key, read)) == shown(expected)
            memory.bytes[:] = b"x" * MIB
            filled = reader.get_tensor_with_parallelism_into(key, memory.addr, MIB, read)
            assert shown(filled) == shown(expected)
            size = len(encoded(expected))
            assert shown(_deserialize_tensor(bytes(memory.bytes[:size]))) == shown(expected)
            assert bytes(memory.bytes[size:]) == b"x" * (MIB - size)


@pytest.mark.parametrize(
    "shard, place",
    [
        (numbered(2, 4, dtype=torch.int32), tp(1, 2, 0)),
        (numbered(4, 2), tp(1, 2, 0)),
        (numbered(4, 2), tp(1, 2, 1)),
        (numbered(1, 4), tp(1, 4, 0)),
    ],
)
def test_shards_that_disagree_are_not_joined(store, caplog, shard, place):
    assert store.put_tensor_with_tp("key", numbered(4, 4), tp_size=2) == 0
    assert store.upsert_tensor_with_parallelism("key", shard, along(place)) == 0
    assert store.get_tensor_with_parallelism("key", target("full", tp(0, 2, 0))) is None
    assert "'key_tp_1' holds" in caplog.text


def test_a_put_that_finds_some_shards_of_another_tensor_makes_no_mixture(store, caplog):
    old, new, full = numbered(4, 4), numbered(4, 4, first=1), target("full", tp(0, 2, 0))
    for tensor, expected in [(old, old), (old, old), (new, None)]:
        store.remove("key_tp_1", force=True)
        assert store.put_tensor_with_tp("key", tensor, tp_size=2) == 0
        assert shown(store.get_tensor_with_parallelism("key", full)) == shown(expected)
    assert "cut from different tensors" in caplog.text
    assert store.upsert_tensor_with_parallelism("key", old[2:] * 2, along(tp(1, 2, 0))) == 0
    assert store.get_tensor_with_parallelism("key", full).equal(torch.cat([old[:2], old[2:] * 2]))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_read_that_meets_an_upsert_gives_one_version(store, monkeypatch, dim):
    old, new, read = numbered(4, 4), numbered(4, 4, first=1), reads.read
    for key, tensor in [("key", old), ("new", new)]:
        assert store.put_tensor_with_tp(key, tensor, tp_size=2, split_dim=dim) == 0
    ranks = [0, 1]

    def read_after_one_more_shard(*arguments):
        rank = ranks.pop()
        assert store.upsert(f"key_tp_{rank}", store.get(f"new_tp_{rank}")) == 0
        return read(*arguments)

    monkeypatch.setattr(reads, "read", read_after_one_more_shard)
    assert store.get_tensor_with_parallelism("key", target("full", tp(0, 2, dim))).equal(new)


def test_a_shard_under_the_key_of_another_rank_is_not_joined(store):
    for rank in range(2):
        part = {"writer_partition": partition(rank, 2, 0)}
        assert store.put_tensor_with_parallelism("key", numbered(4), **part) == 0
    assert store.upsert("key__writer_1of2_sd0", store.get("key__writer_0of2_sd0")) == 0
    assert store.get_tensor_with_parallelism("key", target("full")) is None


def test_experts_of_one_key_keep_their_own_shapes_and_cuts(store):
    experts = [(numbered(4, 2), 2, 0), (numbered(1, 6, dtype=torch.int8), 3, 1)]
    for expert, (whole, size, dim) in enumerate(experts):
        ep = axis("ep", expert, 2, expert_id=expert)
        places = [along(ep, tp(rank, size, dim)) for rank in range(size)]
        codes = store.batch_put_tensor_with_parallelism([b"key"] * size, [whole] * size, places)
        assert codes == [0] * size
        read = store.get_tensor_with_parallelism("key", target("full", ep, tp(0, size, dim)))
        assert shown(read) == shown(whole)


def test_a_get_beside_upserts_of_other_shapes_gives_one_of_them(store):
    versions = [numbered(64), numbered(8, 8, dtype=torch.int32), numbered(4096, first=9)]
    assert store.put_tensor("key", versions[0]) == 0
    writer = threading.Thread(
        target=lambda: [store.upsert_tensor("key", it) for it in versions * 40]
    )
    writer.start()
    seen = []
    while writer.is_alive():
        seen += [store.get_tensor("key"), store.get_tensor_with_parallelism("key", target("full"))]
    assert all(it in [*shown(versions), None] for it in shown(seen))
    assert shown(store.get_tensor("key")) == shown(versions[-1])


def test_a_damaged_header_raises_value_error_or_keeps_the_elements(store):
    assert store.put_tensor_with_tp("key", numbered(4, 6), tp_size=2) == 0
    dice, good = random.Random(2), store.get("key_tp_1")
    refused = 0
    for _ in range(2000):
        value = bytearray(good)
        value[dice.randrange(208)] = dice.choice([0, 1, 2, 0x7F, 0x80, 0xFF])
        try:
            assert shown(_deserialize_tensor(value))[1:] == [[2, 6], good[HEADER:]]
        except ValueError:
            refused += 1
    assert refused > 1000


def test_each_tensor_of_a_batch_has_its_own_result(store):
    tensors = [numbered(8), torch.zeros(32 * MIB, dtype=torch.uint8), numbered(MIB)]
    assert store.batch_put_tensor(["short", "too long", "long"], tensors) == [0, -200, 0]
    read = store.batch_get_tensor(["short", "too long", "long"])
    assert shown(read) == shown([tensors[0], None, tensors[2]])


def test_a_destination_is_filled_only_by_its_own_type_and_shape(store):
    assert store.put_tensor("key", numbered(2, 3)) == 0
    fits = [torch.zeros(3, 2).t(), torch.nn.Parameter(torch.zeros(2, 3))]
    others = [torch.zeros(3, 2), torch.zeros(2, 3, dtype=torch.int32)]
    assert store.batch_get_tensor_into_cuda(["key"] * 4, fits + others) == [24, 24, -600, -600]
    assert shown(fits) == shown([numbered(2, 3)] * 2)
    assert not any(it.any() for it in others)


def test_an_address_that_cannot_be_read_is_refused(store):
    # A GPU's memory looks like this to the host.
    page = mmap.mmap(-1, 4096)
    closed = ctypes.addressof(ctypes.c_char.from_buffer(page))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(closed), ctypes.c_size_t(4096), 0) == 0
    assert store.put_tensor("key", numbered(4)) == 0
    for addr in (0, 8, closed):
        assert store.put_tensor_from("other", addr, 320) == -600
        assert store.put_tensor_with_tp_from("other", addr, 320, tp_size=2) == -600
        assert store.get_tensor_with_parallelism_into("key", addr, 320, target("full")) is None
