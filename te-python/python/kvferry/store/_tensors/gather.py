"""Finds the stored shards that hold what a `ReadTarget` asks for, and joins them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from kvferry.store._bytes import ByteStore, Key, Keys
from kvferry.store._tensors import codec, reads
from kvferry.store._tensors.axes import (
    ReadTarget,
    axes_of,
    fields,
    is_only_tp,
    shard_key,
    shard_manifest_key,
    with_tp,
    writer_key,
    writer_manifest_key,
)
from kvferry.store._tensors.header import (
    HEADER_SIZE,
    MANIFEST_SIZE,
    Axes,
    Axis,
    Header,
    decode_manifest,
    marks_agree,
    tp_axis,
)
from kvferry.store._tensors.refusal import Refusal, refusing

if TYPE_CHECKING:
    from torch import Tensor


class Plan(NamedTuple):
    """The tensor to give, and stored ones that together hold it."""

    result: Header
    sources: dict[Key, Header]


def gather(store: ByteStore, key: Key, target: ReadTarget | None) -> Tensor | None:
    with refusing(key):
        if plan := _plan(store, key, target):
            tensor = _allocate(plan.result)
            return tensor if _fill(store, plan, tensor) else None
    return None


def gather_into(
    store: ByteStore, key: Key, addr: int, size: int, target: ReadTarget | None
) -> Tensor | None:
    with refusing(key):
        if plan := _plan(store, key, target):
            if size < (needed := HEADER_SIZE + plan.result.nbytes):
                raise Refusal(f"the tensor needs {needed} bytes, and the buffer has {size}")
            # Torch would crash on a bad address.
            codec.front_at(addr)
            codec.front_at(addr + needed - HEADER_SIZE)
            tensor = codec.view_at(addr, plan.result)
            if _fill(store, plan, tensor):
                codec.memory(addr, HEADER_SIZE).raw = plan.result.encode()
                return tensor
    return None


def _plan(store: ByteStore, key: Key, target: ReadTarget | None) -> Plan | None:
    mode, parallelism = fields(ReadTarget() if target is None else target, "mode", "parallelism")
    axes = () if parallelism is None else axes_of(parallelism)
    match str.lower(mode), bool(axes):
        case "as_stored", False:
            return _stored(store, [key])
        case "full", False:
            return _from_writers(store, key) or _stored(store, [key])
        case "full", True:
            return _from_shards(store, key, axes, is_full=True)
        case "shard", True:
            return _stored_shard(store, key, axes) or _from_shards(store, key, axes, is_full=False)
    raise Refusal('the mode is "as_stored" with no parallelism, "shard" with one, or "full"')


def _stored(
    store: ByteStore, keys: Keys, fits: Callable[[Header], bool] = lambda _: True
) -> Plan | None:
    """The first of these keys whose tensor fits."""
    for key, header in zip(keys, _headers(store, keys), strict=True):
        if header and fits(header):
            return Plan(header, {key: header})
    return None


def _stored_shard(store: ByteStore, key: Key, axes: Axes) -> Plan | None:
    keys = [shard_key(key, axes), *([writer_key(key, axes)] if is_only_tp(axes) else [])]
    plan = _stored(store, keys, lambda header: set(header.axes) == set(axes))
    if not plan and is_only_tp(axes) and axes[0].size == 1:
        # Where `put_tensor_with_tp` puts the only shard.
        return _stored(store, [key])
    return plan


def _from_writers(store: ByteStore, key: Key) -> Plan | None:
    tp = _manifest(store, writer_manifest_key(key))
    shards = tp and _shards(store, key, (tp,), tp.size, writer_key)
    return Plan(_whole(shards), shards) if shards else None


def _from_shards(store: ByteStore, key: Key, axes: Axes, is_full: bool) -> Plan | None:
    """The stored shards may be more or fewer than `axes` say, but cut the same dimension."""
    if not (wanted := tp_axis(axes)):
        return None
    if is_only_tp(axes):
        (first,) = _headers(store, [shard_key(key, with_tp(axes, rank=0))])
        stored = first.tp if first else None
    else:
        stored = _manifest(store, shard_manifest_key(key))
    # All of a key's experts, stages and replicas share a manifest, which may not fit this one.
    for count in dict.fromkeys([(stored or wanted).size, wanted.size]):
        if shards := _shards(store, key, axes, count, shard_key):
            shard = dataclasses.replace(_whole(shards), axes=axes)
            return Plan(_whole(shards) if is_full else shard, shards)
    return None


def _shards(
    store: ByteStore, key: Key, axes: Axes, count: int, name: Callable[[Key, Axes], Key]
) -> dict[Key, Header]:
    """All `count` shards of one tensor, or none."""
    places = [with_tp(axes, rank=rank, size=count) for rank in range(count)]
    keys = [name(key, place) for place in places]
    shards = {key: it for key, it in zip(keys, _headers(store, keys), strict=True) if it}
    if len(shards) < count:
        return {}
    whole = _whole(shards)
    for (key, shard), place in zip(shards.items(), places, strict=True):
        if set(shard.axes) != set(place) or dataclasses.replace(shard, axes=()) != whole:
            raise Refusal(f"{key!r} holds {shard}, which is not the shard {place} of {whole}")
    return shards


def _whole(shards: dict[Key, Header]) -> Header:
    return dataclasses.replace(next(iter(shards.values())), axes=())


def _headers(store: ByteStore, keys: Keys) -> list[Header | None]:
    return [Header.decode(it) if it else None for it in reads.peek(store, keys, HEADER_SIZE)]


def _manifest(store: ByteStore, key: Key) -> Axis | None:
    (manifest,) = reads.peek(store, [key], MANIFEST_SIZE)
    return decode_manifest(manifest) if manifest else None


def _fill(store: ByteStore, plan: Plan, tensor: Tensor) -> bool:
    """Reads each source that has a part in `tensor`: in place, where it lies there in one piece."""
    rooms: dict[Key, Tensor] = {}
    copies = []
    for key, source in plan.sources.items():
        part = tensor[_overlap(plan.result, source)]
        if part.shape == source.shape and part.is_contiguous():
            rooms[key] = part
        elif part.numel():
            rooms[key] = spare = _allocate(source)
            copies.append((part, spare[_overlap(source, plan.result)]))
    if not _read_one_version(store, plan, rooms):
        return False
    for part, elements in copies:
        part.copy_(elements)
    return True


def _read_one_version(store: ByteStore, plan: Plan, rooms: dict[Key, Tensor]) -> bool:
    """An upsert replaces shards one at a time, so a read that meets it is made again."""
    for _ in range(reads.TRIES):
        results = reads.read(store, list(rooms), list(rooms.values()))
        for key, (front, size) in zip(rooms, results, strict=True):
            if size < 0:
                return False
            if Header.decode(front, size) != plan.sources[key]:
                raise Refusal(f"{key!r} was replaced by another shape or type during the read")
        if marks_agree(front for front, _ in results):
            return True
    raise Refusal("its shards were cut from different tensors; upsert them all")


def _overlap(header: Header, other: Header) -> tuple[slice, ...]:
    """Where the elements that both hold lie in the first."""
    return tuple(
        slice(max(its.start - own.start, 0), max(its.stop - own.start, 0))
        for own, its in zip(header.box, other.box, strict=True)
    )


def _allocate(header: Header) -> Tensor:
    return codec.shaped(codec.allocate(header.nbytes), header)
