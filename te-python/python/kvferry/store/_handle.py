"""Values that are the caller's own memory."""

from kvferry import _native


class BufferHandle(_native.Exporter):
    """A copy of a value, which is a writable buffer and stays at its address while it exists."""

    __slots__ = ("_value",)

    def __init__(self, value: _native.Value) -> None:
        self._value = value

    def ptr(self) -> int:
        """The address of the first byte."""
        return self._value.addr

    def size(self) -> int:
        """The length in bytes."""
        return len(self._value)

    def __len__(self) -> int:
        return len(self._value)
