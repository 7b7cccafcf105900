"""The calls that name a shard by its axes of parallelism, and read it back cut another way."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from kvferry.store._bytes import Config, Ints, Key, Keys
from kvferry.store._tensors import codec
from kvferry.store._tensors.axes import (
    ReadTarget,
    TensorParallelism,
    WriterPartition,
    axes_of,
    axis_of,
    is_only_tp,
    shard_key,
    shard_manifest_key,
    writer_key,
    writer_manifest_key,
)
from kvferry.store._tensors.gather import gather, gather_into
from kvferry.store._tensors.header import Header, encode_manifest, tp_axis
from kvferry.store._tensors.plain import TensorStore
from kvferry.store._tensors.refusal import Refusal, check_counts, refusing
from kvferry.store._tensors.writes import Value, cut, every_shard, whole, write, write_from

if TYPE_CHECKING:
    from torch import Tensor

_T = TypeVar("_T")
_Parallelisms = Sequence[TensorParallelism | None] | None
_Partitions = Sequence[WriterPartition | None] | None
# The last says whether values are replaced.
_How = tuple[_Parallelisms, Config, _Partitions, bool]
_Targets = Sequence[ReadTarget | None] | None


class ParallelStore(TensorStore):
    def put_tensor_with_parallelism(
        self,
        key: Key,
        tensor: Tensor,
        parallelism: TensorParallelism | None = None,
        config: Config = None,
        writer_partition: WriterPartition | None = None,
    ) -> int:
        """Stores the shard that `parallelism` or `writer_partition` names, or else all of it.

        With only a tp axis, `tensor` is that shard. Otherwise the shard is cut from `tensor`.
        """
        how = (_listed(parallelism), config, _listed(writer_partition))
        return self.batch_put_tensor_with_parallelism([key], [tensor], *how)[0]

    def batch_put_tensor_with_parallelism(
        self,
        keys: Keys,
        tensors_list: Sequence[Tensor],
        parallelisms: _Parallelisms = None,
        config: Config = None,
        writer_partitions: _Partitions = None,
    ) -> list[int]:
        """`put_tensor_with_parallelism` for each key."""
        how = (parallelisms, config, writer_partitions, False)
        return _write(self, keys, tensors_list, how)

    def put_tensor_with_parallelism_from(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        parallelism: TensorParallelism | None = None,
        config: Config = None,
        writer_partition: WriterPartition | None = None,
    ) -> int:
        """Stores a whole tensor as `get_tensor_into` leaves it. A tp axis stores all its shards."""
        how = (_listed(parallelism), config, _listed(writer_partition))
        return self.batch_put_tensor_with_parallelism_from([key], [buffer_ptr], [size], *how)[0]

    def batch_put_tensor_with_parallelism_from(
        self,
        keys: Keys,
        buffer_ptrs: Ints,
        sizes: Ints,
        parallelisms: _Parallelisms = None,
        config: Config = None,
        writer_partitions: _Partitions = None,
    ) -> list[int]:
        """`put_tensor_with_parallelism_from` for each key."""
        how = (parallelisms, config, writer_partitions, False)
        return _write_from(self, keys, buffer_ptrs, sizes, how)

    def upsert_tensor_with_parallelism(
        self,
        key: Key,
        tensor: Tensor,
        parallelism: TensorParallelism | None = None,
        config: Config = None,
        writer_partition: WriterPartition | None = None,
    ) -> int:
        """`put_tensor_with_parallelism`, replacing any values."""
        how = (_listed(parallelism), config, _listed(writer_partition))
        return self.batch_upsert_tensor_with_parallelism([key], [tensor], *how)[0]

    def batch_upsert_tensor_with_parallelism(
        self,
        keys: Keys,
        tensors_list: Sequence[Tensor],
        parallelisms: _Parallelisms = None,
        config: Config = None,
        writer_partitions: _Partitions = None,
    ) -> list[int]:
        """`upsert_tensor_with_parallelism` for each key."""
        how = (parallelisms, config, writer_partitions, True)
        return _write(self, keys, tensors_list, how)

    def upsert_tensor_with_parallelism_from(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        parallelism: TensorParallelism | None = None,
        config: Config = None,
        writer_partition: WriterPartition | None = None,
    ) -> int:
        """`put_tensor_with_parallelism_from`, replacing any values."""
        how = (_listed(parallelism), config, _listed(writer_partition))
        return self.batch_upsert_tensor_with_parallelism_from([key], [buffer_ptr], [size], *how)[0]

    def batch_upsert_tensor_with_parallelism_from(
        self,
        keys: Keys,
        buffer_ptrs: Ints,
        sizes: Ints,
        parallelisms: _Parallelisms = None,
        config: Config = None,
        writer_partitions: _Partitions = None,
    ) -> list[int]:
        """`upsert_tensor_with_parallelism_from` for each key."""
        how = (parallelisms, config, writer_partitions, True)
        return _write_from(self, keys, buffer_ptrs, sizes, how)

    def get_tensor_with_parallelism(
        self, key: Key, target: ReadTarget | None = None
    ) -> Tensor | None:
        """The shard or whole tensor that `target` asks for, or None on any failure."""
        return self.batch_get_tensor_with_parallelism([key], _listed(target))[0]

    def batch_get_tensor_with_parallelism(
        self, keys: Keys, targets: _Targets = None
    ) -> list[Tensor | None]:
        """`get_tensor_with_parallelism` for each key."""
        if targets is None:
            return self.batch_get_tensor(keys)
        with refusing(keys[:1]):
            check_counts(keys, targets)
            return [gather(self, *items) for items in zip(keys, targets, strict=True)]
        return [None] * len(keys)

    def get_tensor_with_parallelism_into(
        self, key: Key, buffer_ptr: int, size: int, target: ReadTarget | None = None
    ) -> Tensor | None:
        """`get_tensor_with_parallelism` into a buffer, laid out as by `get_tensor_into`."""
        lists = ([key], [buffer_ptr], [size], _listed(target))
        return self.batch_get_tensor_with_parallelism_into(*lists)[0]

    def batch_get_tensor_with_parallelism_into(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, targets: _Targets = None
    ) -> list[Tensor | None]:
        """`get_tensor_with_parallelism_into` for each key."""
        with refusing(keys[:1]):
            check_counts(keys, buffer_ptrs, sizes, targets)
            if targets is None:
                return self.batch_get_tensor_into(keys, buffer_ptrs, sizes)
            requests = zip(keys, buffer_ptrs, sizes, targets, strict=True)
            return [gather_into(self, *items) for items in requests]
        return [None] * len(keys)


def _write(store: TensorStore, keys: Keys, tensors: Sequence[Tensor], how: _How) -> list[int]:
    parallelisms, config, partitions, replace = how
    lists = (tensors, _each(parallelisms, keys), _each(partitions, keys))
    return write(store, _values, keys, *lists, config=config, replace=replace)


def _write_from(store: TensorStore, keys: Keys, addrs: Ints, sizes: Ints, how: _How) -> list[int]:
    parallelisms, config, partitions, replace = how
    if parallelisms is None and partitions is None:
        return write_from(store, keys, addrs, sizes, config, replace)
    lists = (addrs, sizes, _each(parallelisms, keys), _each(partitions, keys))
    return write(store, _values_from, keys, *lists, config=config, replace=replace)


def _values(
    key: Key,
    tensor: Tensor,
    parallelism: TensorParallelism | None,
    partition: WriterPartition | None,
) -> list[Value]:
    if partition is not None:
        if parallelism is not None:
            raise Refusal("give a parallelism or a writer partition, not both")
        own = (axis_of(partition),)
        return _with_manifest(writer_key(key, own), writer_manifest_key(key), *cut(tensor, own))
    if parallelism is None:
        return whole(key, tensor)
    axes = axes_of(parallelism)
    if is_only_tp(axes):
        (tp,), shard = axes, codec.describe(tensor)
        shape = tuple(n * tp.size if dim == tp.dim else n for dim, n in enumerate(shard.shape))
        header = dataclasses.replace(shard, global_shape=shape, axes=axes)
    else:
        header, tensor = cut(tensor, axes)
    return _with_manifest(shard_key(key, axes), shard_manifest_key(key), header, tensor)


def _values_from(
    key: Key,
    addr: int,
    size: int,
    parallelism: TensorParallelism | None,
    partition: WriterPartition | None,
) -> list[Value]:
    tensor = codec.tensor_at(addr, size)
    axes = () if parallelism is None else axes_of(parallelism)
    if partition is None and (tp := tp_axis(axes)):
        return every_shard(key, tensor, axes, tp)
    return _values(key, tensor, parallelism, partition)


def _with_manifest(key: Key, manifest_key: Key, header: Header, shard: Tensor) -> list[Value]:
    values = [Value.of_tensor(key, header, shard)]
    if tp := header.tp:
        values.append(Value.of_bytes(manifest_key, encode_manifest(header, tp)))
    return values


def _listed(item: _T | None) -> list[_T] | None:
    return None if item is None else [item]


def _each(items: Sequence[_T | None] | None, keys: Keys) -> Sequence[_T | None]:
    return [None] * len(keys) if items is None else items
