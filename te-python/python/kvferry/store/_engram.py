"""Embedding tables in the store, of which a lookup reads only the rows that it names."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvferry.store._bytes import ByteStore
from kvferry.store._registration import registered

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import ArrayLike, NDArray

_NOT_FOUND = -704


@dataclasses.dataclass(slots=True)
class EngramStoreConfig:
    """The number of rows of each head's table, and the length of a row."""

    table_vocab_sizes: list[int] = dataclasses.field(default_factory=lambda: [1024])
    embedding_dim: int = 64


class EngramStore:
    """One layer's float32 tables, a key for each head. Needs numpy, and raises RuntimeError."""

    def __init__(
        self, layer_id: int, config: EngramStoreConfig, store: ByteStore | None = None
    ) -> None:
        self._rows, self._dim = list(config.table_vocab_sizes), config.embedding_dim
        if min(self._rows, default=0) <= 0 or self._dim <= 0:
            raise ValueError(f"{config} must have a table, and only sizes from 1")
        if not isinstance(store, ByteStore | None):
            raise RuntimeError(f"store is a {type(store)}, not a MooncakeDistributedStore")
        self._keys = [f"engram:l{layer_id:d}:h{head}" for head in range(len(self._rows))]
        # With no store, calls fail as they do before `setup`.
        self._store = ByteStore() if store is None else store

    def get_table_vocab_sizes(self) -> list[int]:
        return list(self._rows)

    def get_store_keys(self) -> list[str]:
        return list(self._keys)

    def get_num_heads(self) -> int:
        return len(self._keys)

    def get_embedding_dim(self) -> int:
        return self._dim

    def populate(self, embedding_buffers: Sequence[ArrayLike]) -> None:
        """Stores a table for each head: all, or none. The layer must have none yet."""
        import numpy as np

        tables = [np.ascontiguousarray(table, dtype=np.float32) for table in embedding_buffers]
        shapes = [(rows, self._dim) for rows in self._rows]
        if [table.shape for table in tables] != shapes:
            raise RuntimeError(f"the tables must have the shapes {shapes}")
        if any(_checked("populate", self._store.batch_probe_key(self._keys))):
            raise RuntimeError("the layer has tables already; call remove_from_store first")

        addrs, sizes = [it.ctypes.data for it in tables], [it.nbytes for it in tables]
        with registered(self._store, zip(addrs, sizes, strict=True)):
            codes = self._store.batch_put_from(self._keys, addrs, sizes)
        if any(codes):
            stored = [key for key, code in zip(self._keys, codes, strict=True) if code == 0]
            self._store.batch_remove(stored, True)
        _checked("populate", codes)

    def lookup(self, row_ids: ArrayLike) -> NDArray[float32]:
        """The rows for ids of shape (batch, length, heads), as (batch, length, heads, dim)."""
        import numpy as np

        try:
            ids = np.asarray(row_ids, dtype=np.int64)
        except ValueError as error:
            raise RuntimeError(f"row_ids is not an array of numbers: {error}") from None
        if ids.ndim != 3 or ids.shape[2] != len(self._keys) or not ids.size:
            raise RuntimeError(f"row_ids must have a shape (1.., 1.., {len(self._keys)})")
        if ((ids < 0) | (ids >= self._rows)).any():
            raise RuntimeError(f"a row id lies outside its table, of {self._rows} rows")

        rows = np.empty((*ids.shape, self._dim), dtype=np.float32)
        addr, size = rows.ctypes.data, self._dim * rows.itemsize
        ranges = [
            (addr + at * size, size, row * size) for at, row in enumerate(ids.ravel().tolist())
        ]
        keys = self._keys * (ids.size // len(self._keys))
        with registered(self._store, [(addr, rows.nbytes)]):
            _checked("lookup", self._store._get_ranges(keys, ranges))
        return rows

    def remove_from_store(self, force: bool = False) -> int:
        """Removes the layer's tables, and returns how many there were."""
        codes = [it for it in self._store.batch_remove(self._keys, force) if it != _NOT_FOUND]
        return len(_checked("remove_from_store", codes))


def _checked(call: str, results: list[int]) -> list[int]:
    if (code := min(results, default=0)) < 0:
        raise RuntimeError(f"{call} fails with {code}; the logger kvferry has the cause")
    return results
