"""Reading and writing values in ranges."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from kvferry.store._bytes import ByteStore, Key
from kvferry.store._settings import INVALID_PARAMS, ReplicateConfig, put_options

# A number for each range of each key, and that again for each buffer.
_Pieces = Sequence[Sequence[int]]
_Numbers = Sequence[_Pieces]

_logger = logging.getLogger("kvferry")


class RangeStore(ByteStore):
    def get_into_ranges(
        self,
        buffer_ptrs: Sequence[int],
        all_keys: Sequence[Sequence[Key]],
        all_dst_offsets: _Numbers,
        all_src_offsets: _Numbers,
        all_sizes: _Numbers,
    ) -> list[list[list[int]]]:
        """Copies ranges of values to offsets in registered buffers, as one batch.

        The lists go by buffer, then by key, then by range, and so does the result: each range's
        size or a code. All ranges of a key come from one value.
        """
        if any(isinstance(keys, str | bytes) for keys in all_keys):
            raise TypeError("all_keys takes a list of keys for each buffer")
        results = _refusals(len(buffer_ptrs), all_keys, all_dst_offsets)
        keys, ranges, places = [], [], []
        for addr, rows, *lists in _abreast(
            array("Q", buffer_ptrs), results, all_keys, all_dst_offsets, all_src_offsets, all_sizes
        ):
            room = self._store.registered_bytes(addr)
            for row, key, *numbers in _abreast(rows, *lists):
                for at, (dst, src, size) in enumerate(_abreast(*(array("Q", n) for n in numbers))):
                    if room is not None and dst + size <= room:
                        keys.append(key)
                        ranges.append((addr + dst, size, src))
                        places.append((row, at))

        if refused := sum(len(row) for rows in results for row in rows) - len(places):
            _logger.error(
                "get_into_ranges fails with %d for %d ranges: "
                "their lists differ in length, or they do not lie in a registered buffer",
                INVALID_PARAMS,
                refused,
            )
        for (row, at), result in zip(places, self._store.get_ranges(keys, ranges), strict=True):
            row[at] = result
        return results

    # Sessions of reads.

    def batch_get_session_start(self, keys: Sequence[Key]) -> list[int]:
        """Ties later ranged reads of each key to the value that it has now. Returns 0 or a code."""
        return self._store.begin_reads(keys)

    def batch_get_into_multi_buffer_ranges(
        self,
        keys: Sequence[Key],
        all_buffer_ptrs: _Pieces,
        all_sizes: _Pieces,
        all_src_offsets: _Pieces,
    ) -> list[int]:
        """Fills each buffer from its offset in the value. Returns the bytes read or a code."""
        return self._store.read_ranges(keys, all_buffer_ptrs, all_sizes, all_src_offsets)

    def batch_get_session_end(self, keys: Sequence[Key]) -> int:
        """Ends the keys' ranged reads."""
        return self._store.end_reads(keys)

    # Sessions of writes. A value is put together in this process, and stored at the end.

    def batch_put_session_start(
        self, keys: Sequence[Key], sizes: Sequence[int], config: ReplicateConfig | None = None
    ) -> list[int]:
        """Begins a value of zeros for each key. Returns 0, -705 if it has a value, or a code."""
        return self._store.begin_puts(keys, sizes, put_options(config))

    def batch_put_from_multi_buffer_ranges(
        self,
        keys: Sequence[Key],
        all_buffer_ptrs: _Pieces,
        all_sizes: _Pieces,
        all_dst_offsets: _Pieces,
    ) -> list[int]:
        """Copies each buffer to its offset in the value. Returns the bytes written or a code."""
        return self._store.write_ranges(keys, all_buffer_ptrs, all_sizes, all_dst_offsets)

    def batch_put_session_end(self, keys: Sequence[Key]) -> list[int]:
        """Stores each key's value as `put` does, and ends its session whatever comes of that."""
        return self._store.end_puts(keys)

    def batch_put_session_revoke(self, keys: Sequence[Key]) -> list[int]:
        """Ends each key's session, and stores nothing."""
        return self._store.revoke_puts(keys)


def _refusals(
    buffers: int, all_keys: Sequence[Sequence[Key]], all_dst_offsets: _Numbers
) -> list[list[list[int]]]:
    """A result in which every range has failed. A list that is missing counts as one item."""
    results = []
    for nth in range(buffers):
        keys = len(all_keys[nth]) if nth < len(all_keys) else 1
        counts = [len(it) for it in all_dst_offsets[nth]] if nth < len(all_dst_offsets) else []
        results.append([[INVALID_PARAMS] * count for count in (counts + [1] * keys)[:keys]])
    return results


def _abreast(*lists: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The items of the lists side by side, or nothing if their lengths differ."""
    return zip(*lists, strict=True) if len(set(map(len, lists))) == 1 else iter(())
