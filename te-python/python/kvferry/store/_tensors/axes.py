"""How callers name a shard, and the keys under which Mooncake keeps shards.

The classes copy what they are given, as Mooncake's do, so one axis can be reused in a loop.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from typing import Any, Protocol

from kvferry.store._bytes import Key
from kvferry.store._tensors.header import KINDS, Axes, Axis
from kvferry.store._tensors.refusal import Refusal

MODES = ("as_stored", "shard", "full")
_KEY_DETAILS = {"dp": "", "tp": "_sd{dim}", "ep": "_eid{id}", "pp": "_sid{id}"}


@dataclasses.dataclass(slots=True)
class ParallelAxis:
    """A rank of dp, of tp with a `split_dim`, ep with an `expert_id` or pp with a `stage_id`."""

    kind: str = ""
    rank: int = 0
    size: int = 1
    split_dim: int | None = None
    expert_id: int | None = None
    stage_id: int | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "kind":
            value = str.__str__(value)
        elif value is not None or name in ("rank", "size"):
            value = operator.index(value)
        object.__setattr__(self, name, value)


@dataclasses.dataclass(slots=True)
class TensorParallelism:
    """Names a shard, by at most one axis of each kind, in any order."""

    axes: list[ParallelAxis] = dataclasses.field(default_factory=list)

    def __setattr__(self, name: str, value: list[ParallelAxis]) -> None:
        object.__setattr__(self, name, [dataclasses.replace(axis) for axis in value])


@dataclasses.dataclass(slots=True)
class ReadTarget:
    """What to read: the key "as_stored", the "shard" at `parallelism`, or the "full" tensor."""

    mode: str = "as_stored"
    parallelism: TensorParallelism | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and (value := str.lower(value)) not in MODES:
            raise RuntimeError(f"mode must be one of {MODES}, not {value!r}")
        object.__setattr__(self, name, copy.deepcopy(value))


class WriterPartition(Protocol):
    """The part of a whole tensor that one of several writers stores."""

    rank: int
    size: int
    split_dim: int


def axes_of(parallelism: TensorParallelism) -> Axes:
    (given,) = fields(parallelism, "axes")
    if not given:
        raise Refusal("the parallelism has no axes")
    return tuple(map(_axis, given))


def _axis(given: ParallelAxis) -> Axis:
    axis = ParallelAxis(*fields(given, *(it.name for it in dataclasses.fields(ParallelAxis))))
    kind = axis.kind.lower()
    if kind not in KINDS:
        raise Refusal(f"an axis is one of {KINDS}, not {axis.kind!r}")
    expert_or_stage = {"ep": axis.expert_id, "pp": axis.stage_id}.get(kind, 0)
    if expert_or_stage is None:
        raise Refusal("an ep axis needs an expert_id, and a pp axis a stage_id")
    dim = -1 if axis.split_dim is None else axis.split_dim
    return Axis(kind, axis.rank, axis.size, dim, expert_or_stage)


def axis_of(partition: WriterPartition) -> Axis:
    return Axis("tp", *map(operator.index, fields(partition, "rank", "size", "split_dim")))


def fields(given: object, *names: str) -> list[Any]:
    """Any object with these attributes will do, as in Mooncake."""
    if not all(hasattr(given, name) for name in names):
        raise Refusal(f"a {type(given).__name__} lacks one of the attributes {names}")
    return [getattr(given, name) for name in names]


def with_tp(axes: Axes, **changes: Any) -> Axes:
    return tuple(dataclasses.replace(it, **changes) if it.kind == "tp" else it for it in axes)


def is_only_tp(axes: Axes) -> bool:
    return [axis.kind for axis in axes] == ["tp"]


def tp_key(key: Key, rank: int) -> Key:
    return _extended(key, f"_tp_{rank}")


def shard_key(key: Key, axes: Axes) -> Key:
    if is_only_tp(axes):
        return tp_key(key, axes[0].rank)
    for axis in sorted(axes, key=lambda axis: KINDS.index(axis.kind)):
        detail = _KEY_DETAILS[axis.kind].format(dim=axis.dim, id=axis.expert_or_stage)
        key = _extended(key, f"__{axis.kind}_{axis.rank}of{axis.size}{detail}")
    return key


def shard_manifest_key(key: Key) -> Key:
    return _extended(key, "__parallelism_manifest")


def writer_key(key: Key, axes: Axes) -> Key:
    (tp,) = axes
    return _extended(key, f"__writer_{tp.rank}of{tp.size}_sd{tp.dim}")


def writer_manifest_key(key: Key) -> Key:
    return _extended(key, "__writer_manifest")


def _extended(key: Key, suffix: str) -> Key:
    return key + suffix.encode() if isinstance(key, bytes) else key + suffix
