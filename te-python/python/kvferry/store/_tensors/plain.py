"""The calls that keep one tensor under one key."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvferry.store._bytes import ByteStore, Config, Ints, Key, Keys
from kvferry.store._tensors import codec
from kvferry.store._tensors.reads import fetch, fetch_into
from kvferry.store._tensors.refusal import INVALID_PARAMS, Refusal, check_counts, refusing
from kvferry.store._tensors.writes import whole, write, write_from

if TYPE_CHECKING:
    from torch import Tensor

_FILE_NOT_FOUND = -1100


class TensorStore(ByteStore):
    # Puts give 0 or a code. A key that has a value keeps it, and counts as stored.

    def put_tensor(self, key: Key, tensor: Tensor) -> int:
        """Stores the tensor's type, shape and elements."""
        return self.pub_tensor(key, tensor)

    def batch_put_tensor(self, keys: Keys, tensors_list: Sequence[Tensor]) -> list[int]:
        """`put_tensor` for each key."""
        return self.batch_pub_tensor(keys, tensors_list)

    def pub_tensor(self, key: Key, tensor: Tensor, config: Config = None) -> int:
        """`put_tensor` with a `ReplicateConfig`."""
        return self.batch_pub_tensor([key], [tensor], config)[0]

    def batch_pub_tensor(
        self, keys: Keys, tensors_list: Sequence[Tensor], config: Config = None
    ) -> list[int]:
        """`pub_tensor` for each key."""
        return write(self, whole, keys, tensors_list, config=config)

    def put_tensor_from(self, key: Key, buffer_ptr: int, size: int) -> int:
        """Stores a header and elements as `get_tensor_into` leaves them, without a copy."""
        return self.batch_put_tensor_from([key], [buffer_ptr], [size])[0]

    def batch_put_tensor_from(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        """`put_tensor_from` for each key. A bad buffer stops the whole batch."""
        return write_from(self, keys, buffer_ptrs, sizes)

    # Upserts.

    def upsert_tensor(self, key: Key, tensor: Tensor) -> int:
        """`put_tensor`, replacing any value that the key has."""
        return self.upsert_pub_tensor(key, tensor)

    def batch_upsert_tensor(self, keys: Keys, tensors_list: Sequence[Tensor]) -> list[int]:
        """`upsert_tensor` for each key."""
        return self.batch_upsert_pub_tensor(keys, tensors_list)

    def upsert_pub_tensor(self, key: Key, tensor: Tensor, config: Config = None) -> int:
        """`upsert_tensor` with a `ReplicateConfig`."""
        return self.batch_upsert_pub_tensor([key], [tensor], config)[0]

    def batch_upsert_pub_tensor(
        self, keys: Keys, tensors_list: Sequence[Tensor], config: Config = None
    ) -> list[int]:
        """`upsert_pub_tensor` for each key."""
        return write(self, whole, keys, tensors_list, config=config, replace=True)

    def upsert_tensor_from(self, key: Key, buffer_ptr: int, size: int) -> int:
        """`put_tensor_from`, replacing any value that the key has."""
        return self.batch_upsert_tensor_from([key], [buffer_ptr], [size])[0]

    def batch_upsert_tensor_from(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        """`upsert_tensor_from` for each key. A bad buffer stops the whole batch."""
        return write_from(self, keys, buffer_ptrs, sizes, replace=True)

    # Gets.

    def get_tensor(self, key: Key) -> Tensor | None:
        """The tensor in host memory of its own, or None on any failure."""
        return self.batch_get_tensor([key])[0]

    def batch_get_tensor(self, keys: Keys) -> list[Tensor | None]:
        """`get_tensor` for each key."""
        return fetch(self, keys)

    def get_tensor_into(self, key: Key, buffer_ptr: int, size: int) -> Tensor | None:
        """Reads the header and the elements into host memory, which the tensor then shares."""
        return self.batch_get_tensor_into([key], [buffer_ptr], [size])[0]

    def batch_get_tensor_into(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints
    ) -> list[Tensor | None]:
        """`get_tensor_into` for each key. Lists that differ in length give -600 for each."""
        return fetch_into(self, keys, buffer_ptrs, sizes)

    def get_tensor_into_cuda(self, key: Key, tensor: Tensor) -> int:
        """Fills a tensor of the stored type and shape, on any device. Returns its bytes or -600."""
        return self.batch_get_tensor_into_cuda([key], [tensor])[0]

    def batch_get_tensor_into_cuda(self, keys: Keys, tensors_list: Sequence[Tensor]) -> list[int]:
        """`get_tensor_into_cuda` for each key."""
        sizes = [INVALID_PARAMS] * len(keys)
        with refusing(keys[:1]):
            check_counts(keys, tensors_list)
            for at, stored in enumerate(self.batch_get_tensor(keys)):
                if stored is not None:
                    with refusing(keys[at]):
                        sizes[at] = _copy(stored, tensors_list[at])
        return sizes

    # Files, which need the package safetensors.

    def save_tensor_to_safetensor(self, key: str, file_name: str | None = None) -> int:
        """Writes a file, by default named as the key, with the one entry `key`."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        if (tensor := self.get_tensor(key)) is None:
            return _FILE_NOT_FOUND if self.get_hostname() else INVALID_PARAMS
        with refusing(key):
            try:
                save_file({key: tensor}, key if file_name is None else file_name)
            except (OSError, SafetensorError) as error:
                raise Refusal(f"cannot write the file: {error}") from None
            return 0
        return INVALID_PARAMS

    def load_tensor_from_safetensor(
        self, key: str | None = None, file_name: str | None = None
    ) -> Tensor | None:
        """Puts and returns the file's entry `key`, or else its only entry. None on any failure.

        With no key, the file's first entry is put under the file's name.
        """
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        if file_name is None:
            raise TypeError("load_tensor_from_safetensor needs a file_name")
        name = os.fspath(file_name) if key is None else key
        with refusing(name):
            try:
                entries = load_file(file_name)
            except (OSError, SafetensorError) as error:
                raise Refusal(f"cannot read {file_name!r}: {error}") from None
            if key is None or len(entries) == 1:
                key = next(iter(entries), None)
            if key not in entries:
                raise Refusal(f"it is not among the {len(entries)} entries of {file_name!r}")
            if self.put_tensor(name, entries[key]) == 0:
                return entries[key]
        return None


def _copy(stored: Tensor, destination: Tensor) -> int:
    if (header := codec.describe(stored)) != (wanted := codec.describe(destination)):
        raise Refusal(f"the key holds {header}, and the destination is {wanted}")
    destination.detach().copy_(stored)
    return header.nbytes
