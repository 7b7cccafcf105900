"""Turns each tensor of a batch into values, and stores them all in one call."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvferry.store._bytes import ByteStore, Config, Ints, Key, Keys
from kvferry.store._tensors import codec
from kvferry.store._tensors.axes import shard_key, with_tp
from kvferry.store._tensors.header import Axes, Axis, Header, marked
from kvferry.store._tensors.refusal import INVALID_PARAMS, Refusal, check_counts, refusing

if TYPE_CHECKING:
    from torch import Tensor


class Value(NamedTuple):
    """What one key is to hold."""

    key: Key
    parts: list[ctypes.Array[ctypes.c_char]]
    owner: Tensor | None = None

    @staticmethod
    def of_bytes(key: Key, data: bytes) -> Value:
        return Value(key, [ctypes.create_string_buffer(data, len(data))])

    @staticmethod
    def of_tensor(key: Key, header: Header, tensor: Tensor) -> Value:
        owner = codec.packed(tensor)
        parts = Value.of_bytes(key, header.encode()).parts
        return Value(key, [*parts, codec.memory(*codec.span(owner))], owner)


def whole(key: Key, tensor: Tensor) -> list[Value]:
    return [Value.of_tensor(key, codec.describe(tensor), tensor)]


def cut(tensor: Tensor, axes: Axes) -> tuple[Header, Tensor]:
    """The shard at `axes` of a whole tensor."""
    header = dataclasses.replace(codec.describe(tensor), axes=axes)
    return header, tensor[tuple(slice(span.start, span.stop) for span in header.box)]


def every_shard(key: Key, tensor: Tensor, axes: Axes, tp: Axis) -> list[Value]:
    """The mark comes from the elements, so that several writers of one tensor agree on it."""
    ranks = (with_tp(axes, rank=rank) for rank in range(tp.size))
    values = [Value.of_tensor(shard_key(key, it), *cut(tensor, it)) for it in ranks]
    checksum = 0
    for _, (_, elements), _ in values:
        checksum = zlib.crc32(elements, checksum)
    for _, (front, _), _ in values:
        front.raw = marked(front.raw, checksum)
    return values


def write(
    store: ByteStore,
    values_of: Callable[..., list[Value]],
    keys: Keys,
    *lists: Sequence[Any],
    config: Config = None,
    replace: bool = False,
) -> list[int]:
    """Stores what `values_of` makes of each key and its item of each list.

    Gives each key 0, or the first failure among its values.
    """
    codes = [INVALID_PARAMS] * len(keys)
    with refusing(keys[:1]):
        _check_preferred(config)
        groups = config.group_ids if config else None
        check_counts(keys, *lists, groups if len(keys) != 1 else None)
        values: list[Value] = []
        origins: list[int] = []
        for at, items in enumerate(zip(keys, *lists, strict=True)):
            with refusing(keys[at]):
                made = values_of(*items)
                values += made
                origins += [at] * len(made)
                codes[at] = 0
        # A lone tensor may instead have a group for each of its shards.
        if config and groups is not None and len(groups) == len(keys):
            config = copy.copy(config)
            config.group_ids = [groups[at] for at in origins]
        for at, code in zip(origins, _put(store, values, (config, replace)), strict=True):
            codes[at] = codes[at] or code
    return codes


def write_from(
    store: ByteStore,
    keys: Keys,
    addrs: Ints,
    sizes: Ints,
    config: Config = None,
    replace: bool = False,
) -> list[int]:
    """Stores values that have their headers, in place. A bad one stops the whole batch."""
    with refusing(keys[:1]):
        check_counts(keys, addrs, sizes)
        for addr, size in zip(addrs, sizes, strict=True):
            codec.header_at(addr, size)
        _check_preferred(config)
        return store._put_from(keys, (addrs, sizes), (config, replace))
    return [INVALID_PARAMS] * len(keys)


def _check_preferred(config: Config) -> None:
    if config and len(config.preferred_segments) not in (0, config.replica_num):
        raise Refusal("preferred_segments must be empty, or name a segment for each replica")


def _put(store: ByteStore, values: list[Value], how: tuple[Config, bool]) -> list[int]:
    """Stages the values if they fit, since RDMA cannot reach them where they are.

    That gives one code for all. After a failure they go again from where they are, for a code each.
    """
    keys, parts = [value.key for value in values], [value.parts for value in values]
    sizes = [list(map(len, its)) for its in parts]
    fits = bool(values) and max(map(sum, sizes)) <= (store._staging_bytes() or 0)
    if fits and ((code := store._put_values(keys, parts, how)) == 0 or len(keys) == 1):
        return [code] * len(keys)
    addrs = [list(map(ctypes.addressof, its)) for its in parts]
    return store._put_from_pieces(keys, (addrs, sizes), how)
