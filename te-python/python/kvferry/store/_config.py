"""Mooncake's settings of a put."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Callable
from typing import Any


class ObjectDataType(enum.IntEnum):
    """What an object holds. The store treats all alike."""

    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


class SoftPinAction(enum.IntEnum):
    """Whether an object is evicted last. PRESERVE keeps the pin of a value that is replaced."""

    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


@dataclasses.dataclass(slots=True, kw_only=True)
class ReplicateConfig:
    """How a put places and keeps its objects. A value of the wrong type raises TypeError."""

    replica_num: int = 1
    preferred_segment: str = ""
    preferred_segments: list[str] = dataclasses.field(default_factory=list)
    group_ids: list[str] | None = None
    with_hard_pin: bool = False
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    prefer_alloc_in_same_node: bool = False
    dfs_replica_num: int = 0
    nof_replica_num: int = 0
    preferred_nof_segments: list[str] = dataclasses.field(default_factory=list)

    def __setattr__(self, name: str, value: object) -> None:
        try:
            object.__setattr__(self, name, _FIELDS[name](value) if name in _FIELDS else value)
        except TypeError as error:
            raise TypeError(f"{name} cannot be {value!r}: {error}") from None


def whole_number(value: Any) -> int:
    if (number := operator.index(value)) < 0:
        raise TypeError(f"{number} is negative")
    return number


def _flag(value: object) -> bool:
    if not hasattr(value, "__bool__"):
        raise TypeError("it takes True or False")
    return bool(value)


def _instance(*kinds: type) -> Callable[[object], object]:
    def check(value: object) -> object:
        if not isinstance(value, kinds):
            raise TypeError(f"it takes a {kinds[0].__name__}")
        return value

    return check


def _names(value: Any) -> list[object]:
    if isinstance(value, str | bytes):
        raise TypeError("it takes a list")
    return list(map(_instance(str, bytes), value))


_FIELDS: dict[str, Callable[[Any], object]] = {
    "replica_num": whole_number,
    "preferred_segment": _instance(str),
    "preferred_segments": _names,
    "group_ids": lambda ids: None if ids is None else _names(ids),
    "with_hard_pin": _flag,
    "soft_pin_action": _instance(SoftPinAction),
    "soft_pin_ttl_ms": lambda ms: None if ms is None else whole_number(ms),
    "data_type": _instance(ObjectDataType),
    "prefer_alloc_in_same_node": _flag,
    "dfs_replica_num": whole_number,
    "nof_replica_num": whole_number,
    "preferred_nof_segments": _names,
}
