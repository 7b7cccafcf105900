"""Reading ranges of values into registered buffers."""

from __future__ import annotations

import logging
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from kvferry.store._bytes import ByteStore, Ints, Keys
from kvferry.store._settings import INVALID_PARAMS

# A number for each range of each key of each buffer.
_Numbers = Sequence[Sequence[Ints]]

_logger = logging.getLogger("kvferry")


class RangeStore(ByteStore):
    def get_into_ranges(
        self,
        buffer_ptrs: Ints,
        all_keys: Sequence[Keys],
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
            room = self._registered_bytes(addr)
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
        for (row, at), result in zip(places, self._get_ranges(keys, ranges), strict=True):
            row[at] = result
        return results


def _refusals(
    buffers: int, all_keys: Sequence[Keys], all_dst_offsets: _Numbers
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
