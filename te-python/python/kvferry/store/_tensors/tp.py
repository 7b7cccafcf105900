"""The calls that cut a tensor into `tp_size` shards, each under a key of its own.

A put stores every shard, whatever `tp_rank` is. A get takes its shard as it was cut, whatever
`split_dim` is. With a `tp_size` of 1 or less, the tensor lies whole under its own key.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvferry.store._bytes import Config, Ints, Key, Keys
from kvferry.store._tensors.axes import tp_key
from kvferry.store._tensors.codec import tensor_at
from kvferry.store._tensors.header import Axis
from kvferry.store._tensors.plain import TensorStore
from kvferry.store._tensors.reads import fetch, fetch_into
from kvferry.store._tensors.writes import Value, every_shard, write

if TYPE_CHECKING:
    from torch import Tensor


class TpStore(TensorStore):
    def put_tensor_with_tp(
        self, key: Key, tensor: Tensor, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> int:
        """Stores all `tp_size` equal shards of a whole tensor."""
        return self.pub_tensor_with_tp(key, tensor, None, tp_rank, tp_size, split_dim)

    def batch_put_tensor_with_tp(
        self,
        base_keys: Keys,
        tensors_list: Sequence[Tensor],
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        """`put_tensor_with_tp` for each key."""
        tp = (tp_rank, tp_size, split_dim)
        return self.batch_pub_tensor_with_tp(base_keys, tensors_list, None, *tp)

    def pub_tensor_with_tp(
        self,
        key: Key,
        tensor: Tensor,
        config: Config = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> int:
        """`put_tensor_with_tp` with a `ReplicateConfig`."""
        tp = (tp_rank, tp_size, split_dim)
        return self.batch_pub_tensor_with_tp([key], [tensor], config, *tp)[0]

    def batch_pub_tensor_with_tp(
        self,
        base_keys: Keys,
        tensors_list: Sequence[Tensor],
        config: Config = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        """`pub_tensor_with_tp` for each key."""
        if tp_size <= 1:
            return self.batch_pub_tensor(base_keys, tensors_list, config)

        def values(key: Key, tensor: Tensor) -> list[Value]:
            return _shards(key, tensor, tp_size, split_dim)

        return write(self, values, base_keys, tensors_list, config=config)

    def put_tensor_with_tp_from(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> int:
        """`put_tensor_with_tp` of a whole tensor as `get_tensor_into` leaves it."""
        tp = (tp_rank, tp_size, split_dim)
        return self.batch_put_tensor_with_tp_from([key], [buffer_ptr], [size], *tp)[0]

    def batch_put_tensor_with_tp_from(
        self,
        base_keys: Keys,
        buffer_ptrs: Ints,
        sizes: Ints,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> list[int]:
        """`put_tensor_with_tp_from` for each key."""
        if tp_size <= 1:
            return self.batch_put_tensor_from(base_keys, buffer_ptrs, sizes)

        def values(key: Key, addr: int, size: int) -> list[Value]:
            return _shards(key, tensor_at(addr, size), tp_size, split_dim)

        return write(self, values, base_keys, buffer_ptrs, sizes)

    def get_tensor_with_tp(
        self, key: Key, tp_rank: int = 0, tp_size: int = 1, split_dim: int = 0
    ) -> Tensor | None:
        """`get_tensor` of the shard of `tp_rank`."""
        return self.batch_get_tensor_with_tp([key], tp_rank, tp_size)[0]

    def batch_get_tensor_with_tp(
        self, base_keys: Keys, tp_rank: int = 0, tp_size: int = 1
    ) -> list[Tensor | None]:
        """`get_tensor_with_tp` for each key."""
        return fetch(self, _keys(base_keys, tp_rank, tp_size), max(tp_size, 1))

    def get_tensor_with_tp_into(
        self,
        key: Key,
        buffer_ptr: int,
        size: int,
        tp_rank: int = 0,
        tp_size: int = 1,
        split_dim: int = 0,
    ) -> Tensor | None:
        """`get_tensor_into` of the shard of `tp_rank`."""
        return self.batch_get_tensor_with_tp_into([key], [buffer_ptr], [size], tp_rank, tp_size)[0]

    def batch_get_tensor_with_tp_into(
        self, base_keys: Keys, buffer_ptrs: Ints, sizes: Ints, tp_rank: int = 0, tp_size: int = 1
    ) -> list[Tensor | None]:
        """`get_tensor_with_tp_into` for each key."""
        keys = _keys(base_keys, tp_rank, tp_size)
        return fetch_into(self, keys, buffer_ptrs, sizes, max(tp_size, 1))


def _shards(key: Key, tensor: Tensor, count: int, dim: int) -> list[Value]:
    tp = Axis("tp", 0, count, dim)
    return every_shard(key, tensor, (tp,), tp)


def _keys(keys: Keys, rank: int, count: int) -> Keys:
    return keys if count <= 1 else [tp_key(key, rank) for key in keys]
