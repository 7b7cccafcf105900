"""Mooncake's formats: the header before a tensor's elements, and the manifest of its shards."""

from __future__ import annotations

import dataclasses
import math
import struct
from collections.abc import Iterable, Sequence

from kvferry.store._tensors.refusal import Refusal

# Torch's name and the size of each element type, in the order of their numbers.
DTYPES = {
    "float32": 4,
    "float64": 8,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "bool": 1,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
KINDS = ("dp", "tp", "ep", "pp")
MAX_DIMS = 8
MAX_SHARDS = 1 << 16

_DTYPE_NAMES = tuple(DTYPES)
_INT32 = range(-(1 << 31), 1 << 31)

# Magic, version, length, dtype, dimensions, whether a shard, the elements' offset and length,
# the global and the local shape, and the number of axes.
_FRONT = struct.Struct("<4sHHIII4xQQ64s64sI4x")
# Kind, position, rank, size, split_dim or -1, expert or stage, and the length along split_dim.
_AXIS = struct.Struct("<Iiiiiiq")
# Four bytes of those that Mooncake writes as zeros and never reads.
_MARK = slice(_FRONT.size - 4, _FRONT.size)
_SHAPE = struct.Struct(f"<{MAX_DIMS}q")
# Magic, version, length, dtype, dimensions, split_dim, the number of shards, the global shape.
_MANIFEST = struct.Struct("<4sHHIIii8x64s")

HEADER_SIZE = _FRONT.size + len(KINDS) * _AXIS.size
MANIFEST_SIZE = _MANIFEST.size
_HEADER_START = (b"NOOM", 1, HEADER_SIZE)
_MANIFEST_START = (b"NAMW", 1, MANIFEST_SIZE)


@dataclasses.dataclass(frozen=True)
class Axis:
    """A place along one kind of parallelism. Only "tp" cuts a tensor, along `dim`."""

    kind: str
    rank: int
    size: int
    dim: int = -1
    expert_or_stage: int = 0

    def __post_init__(self) -> None:
        most = MAX_SHARDS if self.kind == "tp" else _INT32[-1]
        if not 0 <= self.rank < self.size <= most:
            raise Refusal(f"{self} must have 0 <= rank < size <= {most}")
        if not (self.dim >= 0 if self.kind == "tp" else self.dim == -1):
            raise Refusal(f"{self} must have a split_dim from 0 if it is tp, and otherwise none")
        if self.expert_or_stage not in _INT32:
            raise Refusal(f"the expert_id or stage_id of {self} must fit 32 bits")


Axes = tuple[Axis, ...]


def tp_axis(axes: Axes) -> Axis | None:
    return next((axis for axis in axes if axis.kind == "tp"), None)


@dataclasses.dataclass(frozen=True)
class Header:
    """Describes a tensor of `global_shape`, or its shard at `axes`."""

    dtype: str
    global_shape: tuple[int, ...]
    axes: Axes = ()

    def __post_init__(self) -> None:
        shape, tp = self.global_shape, self.tp
        if self.dtype not in DTYPES:
            raise Refusal(f"{self.dtype} cannot be stored; view it as a type of the same size")
        if len(shape) > MAX_DIMS or min(shape, default=0) < 0:
            raise Refusal(f"{shape} is not a shape of up to {MAX_DIMS} dimensions")
        if len({axis.kind for axis in self.axes}) < len(self.axes):
            raise Refusal("two axes are of one kind")
        if tp and (tp.dim >= len(shape) or shape[tp.dim] % tp.size):
            raise Refusal(f"{shape} has no dimension {tp.dim} that {tp.size} shards divide evenly")

    @property
    def tp(self) -> Axis | None:
        return tp_axis(self.axes)

    @property
    def box(self) -> tuple[range, ...]:
        """The indices of the whole tensor that it holds, for each dimension."""
        box = [range(length) for length in self.global_shape]
        if tp := self.tp:
            length = self.global_shape[tp.dim] // tp.size
            box[tp.dim] = range(tp.rank * length, (tp.rank + 1) * length)
        return tuple(box)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))

    @property
    def nbytes(self) -> int:
        """The length of the elements."""
        return math.prod(self.shape) * DTYPES[self.dtype]

    def encode(self) -> bytes:
        shape = self.shape
        encoded = _FRONT.pack(
            *_HEADER_START,
            _DTYPE_NAMES.index(self.dtype),
            len(shape),
            bool(self.axes),
            HEADER_SIZE,
            self.nbytes,
            _encode_shape(self.global_shape),
            _encode_shape(shape),
            len(self.axes),
        )
        for at, axis in enumerate(self.axes):
            place = (axis.rank, axis.size, axis.dim, axis.expert_or_stage)
            length = shape[axis.dim] if axis.kind == "tp" else 0
            encoded += _AXIS.pack(KINDS.index(axis.kind), at, *place, length)
        return encoded.ljust(HEADER_SIZE, b"\0")

    @staticmethod
    def decode(front: bytes, value_size: int | None = None) -> Header:
        """Reads the header at the front of a value, which must be as long as that says."""
        if len(front) < HEADER_SIZE:
            raise Refusal("the value is too short for a tensor's header")
        *start, dtype, dims, _, offset, nbytes, whole, shape, count = _FRONT.unpack_from(front)
        entries = list(_AXIS.iter_unpack(front[_FRONT.size : HEADER_SIZE]))[:count]
        if (
            tuple(start) != _HEADER_START
            or dtype >= len(DTYPES)
            or dims > MAX_DIMS
            or count > len(KINDS)
            or any(kind >= len(KINDS) for kind, *_ in entries)
        ):
            raise Refusal("the value does not start with a tensor's header")
        axes = tuple(Axis(KINDS[kind], *place) for kind, _, *place, _ in entries)
        header = Header(_DTYPE_NAMES[dtype], _SHAPE.unpack(whole)[:dims], axes)
        if (offset, nbytes, shape) != (HEADER_SIZE, header.nbytes, _encode_shape(header.shape)):
            raise Refusal("the fields of the tensor's header disagree")
        if value_size not in (None, HEADER_SIZE + nbytes):
            raise Refusal(f"the header states {HEADER_SIZE + nbytes} bytes, not {value_size}")
        return header


def marked(front: bytes, checksum: int) -> bytes:
    """A shard's header, with the mark that all shards of its tensor share."""
    return front[: _MARK.start] + struct.pack("<I", checksum or 1) + front[_MARK.stop :]


def marks_agree(fronts: Iterable[bytes]) -> bool:
    """A shard that was stored on its own has no mark, and goes with any others."""
    return len({front[_MARK] for front in fronts if any(front[_MARK])}) <= 1


def encode_manifest(shard: Header, tp: Axis) -> bytes:
    dtype, shape = _DTYPE_NAMES.index(shard.dtype), shard.global_shape
    return _MANIFEST.pack(
        *_MANIFEST_START, dtype, len(shape), tp.dim, tp.size, _encode_shape(shape)
    )


def decode_manifest(manifest: bytes) -> Axis:
    """The axis of the first shard. For the rest, the shards' own headers count."""
    *start, _, _, dim, size, _ = _MANIFEST.unpack(manifest)
    if tuple(start) != _MANIFEST_START:
        raise Refusal("the manifest's key holds something else")
    return Axis("tp", 0, size, dim)


def _encode_shape(shape: Sequence[int]) -> bytes:
    return _SHAPE.pack(*shape, *[-1] * (MAX_DIMS - len(shape)))
