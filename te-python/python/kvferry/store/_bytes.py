"""Setting up, and the calls on bytes and addresses that all others are built on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, overload

from kvferry import _native
from kvferry._native import MooncakeHostMemAllocator
from kvferry.store import _asyncio, _settings
from kvferry.store._config import ReplicateConfig
from kvferry.store._handle import BufferHandle

if TYPE_CHECKING:
    from typing_extensions import Buffer

Key = str | bytes
Keys = Sequence[Key]
Ints = Sequence[int]
Config = ReplicateConfig | None

_DAY = 24 * 60 * 60


class ByteStore(_native.Store):
    def __init__(self) -> None:
        """Makes a store that has yet to be `setup`."""

    @overload
    def setup(self, config: Mapping[str, Any]) -> int: ...

    @overload
    def setup(
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: int,
        local_buffer_size: int,
        protocol: str,
        rdma_devices: str,
        master_server_addr: str,
        engine: object = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 9300,
    ) -> int: ...

    def setup(self, *args: Any, **kwargs: Any) -> int:
        """Connects to the master, and lends it `global_segment_size` bytes. Returns 0 or a code.

        Takes the settings as arguments, or as one dict in which sizes may read like ``"16mb"``.
        Its calls see only the keys of `tenant_id`.
        """
        is_dict = "config" in kwargs or (len(args) == 1 and not kwargs)
        read = _settings.from_dict if is_dict else _settings.from_arguments
        return _settings.setup(self, read(*args, **kwargs))

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Joins the store of the `kvferry node` at `server_address`. Returns 0 or a code.

        It lends nothing, uses the keys of that node's tenant, and puts there first. Gets fill any
        memory of this process, so no pool of `mem_pool_size` bytes is set aside.
        """
        own = _settings.from_arguments(
            "127.0.0.1", "P2PHANDSHAKE", 0, local_buffer_size, "", "", ""
        )
        node = _settings.text(server_address).strip()
        return _settings.setup(self, own | {"mem_pool_size": mem_pool_size}, node)

    def init_all(self, protocol: str, device_name: str, mount_segment_size: int, /) -> int:
        """`setup` as ``localhost:12345``, with 1 GiB of staging and the master of this host."""
        place = ("localhost:12345", "P2PHANDSHAKE")
        return self.setup(
            *place, mount_segment_size, 1 << 30, protocol, device_name, "127.0.0.1:50051"
        )

    def close(self, hand_over_timeout: float | None = None) -> int:
        """Stops the work in flight, waits until it has let go of its memory, and leaves.

        The objects in the memory that it lends go to other donors or to its disk first, for at most
        `hand_over_timeout` seconds: by default 20, or what ``KVFERRY_HAND_OVER_TIMEOUT`` said at
        `setup`. Ctrl-C cuts that short.
        """
        if (seconds := hand_over_timeout) is not None and not seconds >= 0:
            raise ValueError(f"hand_over_timeout must be 0 or more seconds, not {seconds!r}")
        self._close(None if seconds is None else timedelta(seconds=min(seconds, _DAY)))
        return 0

    def _get_pyclient_capsule(self) -> _native.Store | None:
        """Mooncake's modules ask this whether the store can have a `BufferPool`."""
        return None if self._staging_bytes() is None else self

    def alloc_from_mem_pool(self, size: int, /) -> int:
        """What `MooncakeHostMemAllocator.alloc` gives: the address of new host memory, or 0."""
        return MooncakeHostMemAllocator().alloc(size)

    # Puts. A key that has a value keeps it, and counts as stored.

    def put(self, key: Key, value: Buffer, config: Config = None) -> int:
        """Stores a copy of `value`, which must fit the staging buffer."""
        return self._put_values([key], [[value]], (config, False))

    def put_parts(self, key: Key, *parts: Buffer, config: Config = None) -> int:
        """Stores the parts, laid end to end, as one value."""
        return self._put_values([key], [parts], (config, False))

    def put_batch(self, keys: Keys, values: Sequence[Buffer], config: Config = None) -> int:
        """Returns 0 or the first failure's code. An empty key or value stops the whole batch."""
        return self._put_values(keys, [[value] for value in values], (config, False))

    def put_from(self, key: Key, buffer_ptr: int, size: int, config: Config = None) -> int:
        """Stores the `size` bytes at `buffer_ptr`, without a copy."""
        return self._put_from([key], ([buffer_ptr], [size]), (config, False))[0]

    def put_from_with_metadata(
        self,
        key: Key,
        buffer_ptr: int,
        metadata_buffer_ptr: int,
        size: int,
        metadata_size: int,
        config: Config = None,
    ) -> int:
        """Stores the metadata and then the `size` bytes at `buffer_ptr`, as one value."""
        addrs, sizes = [metadata_buffer_ptr, buffer_ptr], [metadata_size, size]
        return self.batch_put_from_multi_buffers([key], [addrs], [sizes], config)[0]

    def batch_put_from(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, config: Config = None
    ) -> list[int]:
        """`put_from` for each key."""
        return self._put_from(keys, (buffer_ptrs, sizes), (config, False))

    def batch_put_from_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Sequence[Ints],
        all_sizes: Sequence[Ints],
        config: Config = None,
    ) -> list[int]:
        """Stores each key's buffers, laid end to end, as its value."""
        return self._put_from_pieces(keys, (all_buffer_ptrs, all_sizes), (config, False))

    # Upserts, which replace a value even under a lease.

    def upsert(self, key: Key, value: Buffer, config: Config = None) -> int:
        """`put`, replacing any value that the key has."""
        return self.upsert_parts(key, value, config=config)

    def upsert_parts(self, key: Key, *parts: Buffer, config: Config = None) -> int:
        """`put_parts`, replacing any value that the key has."""
        return self._put_values([key], [parts], (config, True))

    def upsert_batch(self, keys: Keys, values: Sequence[Buffer], config: Config = None) -> int:
        """`put_batch`, replacing any values that the keys have."""
        return self._put_values(keys, [[value] for value in values], (config, True))

    def upsert_from(self, key: Key, buffer_ptr: int, size: int, config: Config = None) -> int:
        """`put_from`, replacing any value that the key has."""
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self, keys: Keys, buffer_ptrs: Ints, sizes: Ints, config: Config = None
    ) -> list[int]:
        """`batch_put_from`, replacing any values that the keys have."""
        return self._put_from(keys, (buffer_ptrs, sizes), (config, True))

    # Gets. Each takes a lease.

    def get(self, key: Key, /) -> bytes:
        """The value, which must fit the staging buffer, or ``b""`` on any failure."""
        return self.get_batch([key])[0]

    def get_buffer(self, key: Key, /) -> BufferHandle | None:
        """The value as writable memory of the caller's own, or None on any failure."""
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Keys, /) -> list[BufferHandle | None]:
        """`get_buffer` for each key."""
        return [None if it is None else BufferHandle(it) for it in self._get_values(keys)]

    def get_into(self, key: Key, buffer_ptr: int, size: int) -> int:
        """Reads the value into the front of the buffer. Returns its length or a code."""
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    async def batch_get_into_async(self, keys: Keys, buffer_ptrs: Ints, sizes: Ints) -> list[int]:
        """`batch_get_into` for asyncio.

        Its transfers have stopped when it raises CancelledError, or when its loop has been closed.
        """
        return await _asyncio.get_into(self, keys, buffer_ptrs, sizes)

    # Lookups. Each takes a lease.

    def is_exist(self, key: Key, /) -> int:
        """1 if the key has a value, 0 if not, or a code."""
        return self.batch_is_exist([key])[0]

    def get_size(self, key: Key, /) -> int:
        """The value's length, or a code."""
        return self._sizes([key])[0]

    # Removal. A lease keeps an object unless the call is forced.

    def remove(self, key: Key, force: bool = False) -> int:
        """Returns 0 or a code."""
        return self._remove([key], bool(force))[0]

    def batch_remove(self, keys: Keys, force: bool = False) -> list[int]:
        """`remove` for each key."""
        return self._remove(keys, bool(force))

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        """Removes the keys in which the pattern is found. Returns how many, or a code."""
        return self._remove_matching(regex_pattern, bool(force))

    def remove_all(self, force: bool = False) -> int:
        """Returns how many objects were removed, or a code."""
        return self._remove_all(bool(force))
