"""Setting up, and the calls on bytes and addresses that all others are built on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from kvferry import _native
from kvferry._native import AsyncGetContext, MooncakeHostMemAllocator
from kvferry.store import _asyncio, _settings
from kvferry.store._handle import BufferHandle
from kvferry.store._settings import ReplicateConfig, put_options

if TYPE_CHECKING:
    from typing_extensions import Buffer

Key = str | bytes
_Keys = Sequence[Key]
_Ints = Sequence[int]
_Config = ReplicateConfig | None


class ByteStore:
    def __init__(self) -> None:
        self._store = _native.Store()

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
        return _settings.setup(self._store, args, kwargs)

    def setup_dummy(self, mem_pool_size: int, local_buffer_size: int, server_address: str) -> int:
        """Joins the store of the `kvferry node` at `server_address`. Returns 0 or a code.

        It lends nothing, uses the keys of that node's tenant, and puts there first. Gets fill any
        memory of this process, so no pool of `mem_pool_size` bytes is set aside.
        """
        return _settings.setup_dummy(self._store, mem_pool_size, local_buffer_size, server_address)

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
        if hand_over_timeout is None:
            self._store.close(None)
        else:
            self._store.close(_settings.hand_over_time(hand_over_timeout))
        return 0

    def health_check(self) -> int:
        """0 if the master answers, 1 before `setup` or after `close`, and otherwise 2."""
        return self._store.health()

    def get_hostname(self) -> str:
        """The name of this client's segment, for `ReplicateConfig.preferred_segment`."""
        return self._store.name()

    def get_total_qp_num(self) -> int:
        """How many RDMA queue pairs this client's engine holds."""
        return self._store.queue_pairs()

    def get_offload_rpc_read_count(self) -> int:
        """How many values its gets have had loaded from a donor's disk since `setup`."""
        return self._store.disk_reads()

    def _get_pyclient_capsule(self) -> _native.Store | None:
        """Mooncake's modules ask this whether the store can have a `BufferPool`."""
        return None if self._store.staging_bytes() is None else self._store

    def alloc_from_mem_pool(self, size: int, /) -> int:
        """What `MooncakeHostMemAllocator.alloc` gives: the address of new host memory, or 0."""
        return MooncakeHostMemAllocator().alloc(size)

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Lets RDMA reach host or GPU memory. Peers get no access to it."""
        return self._store.register(buffer_ptr, size)

    def unregister_buffer(self, buffer_ptr: int) -> int:
        """Undoes the `register_buffer` that was given this address."""
        return self._store.unregister(buffer_ptr)

    # Puts. A key that has a value keeps it, and counts as stored.

    def put(self, key: Key, value: Buffer, config: _Config = None) -> int:
        """Stores a copy of `value`, which must fit the staging buffer."""
        return self._store.put_values([key], [[value]], put_options(config))

    def put_parts(self, key: Key, *parts: Buffer, config: _Config = None) -> int:
        """Stores the parts, laid end to end, as one value."""
        return self._store.put_values([key], [parts], put_options(config))

    def put_batch(self, keys: _Keys, values: Sequence[Buffer], config: _Config = None) -> int:
        """Returns 0 or the first failure's code. An empty key or value stops the whole batch."""
        return self._store.put_values(keys, [[value] for value in values], put_options(config))

    def put_from(self, key: Key, buffer_ptr: int, size: int, config: _Config = None) -> int:
        """Stores the `size` bytes at `buffer_ptr`, without a copy."""
        return self._store.put_from([key], [buffer_ptr], [size], put_options(config))[0]

    def put_from_with_metadata(
        self,
        key: Key,
        buffer_ptr: int,
        metadata_buffer_ptr: int,
        size: int,
        metadata_size: int,
        config: _Config = None,
    ) -> int:
        """Stores the metadata and then the `size` bytes at `buffer_ptr`, as one value."""
        addrs, sizes = [metadata_buffer_ptr, buffer_ptr], [metadata_size, size]
        return self.batch_put_from_multi_buffers([key], [addrs], [sizes], config)[0]

    def batch_put_from(
        self, keys: _Keys, buffer_ptrs: _Ints, sizes: _Ints, config: _Config = None
    ) -> list[int]:
        """`put_from` for each key."""
        return self._store.put_from(keys, buffer_ptrs, sizes, put_options(config))

    def batch_put_from_multi_buffers(
        self,
        keys: _Keys,
        all_buffer_ptrs: Sequence[_Ints],
        all_sizes: Sequence[_Ints],
        config: _Config = None,
    ) -> list[int]:
        """Stores each key's buffers, laid end to end, as its value."""
        return self._store.put_from_pieces(keys, all_buffer_ptrs, all_sizes, put_options(config))

    # Upserts, which replace a value even under a lease.

    def upsert(self, key: Key, value: Buffer, config: _Config = None) -> int:
        """`put`, replacing any value that the key has."""
        return self.upsert_parts(key, value, config=config)

    def upsert_parts(self, key: Key, *parts: Buffer, config: _Config = None) -> int:
        """`put_parts`, replacing any value that the key has."""
        return self._store.put_values([key], [parts], put_options(config, replace=True))

    def upsert_batch(self, keys: _Keys, values: Sequence[Buffer], config: _Config = None) -> int:
        """`put_batch`, replacing any values that the keys have."""
        parts = [[value] for value in values]
        return self._store.put_values(keys, parts, put_options(config, replace=True))

    def upsert_from(self, key: Key, buffer_ptr: int, size: int, config: _Config = None) -> int:
        """`put_from`, replacing any value that the key has."""
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self, keys: _Keys, buffer_ptrs: _Ints, sizes: _Ints, config: _Config = None
    ) -> list[int]:
        """`batch_put_from`, replacing any values that the keys have."""
        return self._store.put_from(keys, buffer_ptrs, sizes, put_options(config, replace=True))

    # Gets. Each takes a lease.

    def get(self, key: Key, /) -> bytes:
        """The value, which must fit the staging buffer, or ``b""`` on any failure."""
        return self._store.get_bytes([key])[0]

    def get_batch(self, keys: _Keys, /) -> list[bytes]:
        """`get` for each key."""
        return self._store.get_bytes(keys)

    def get_buffer(self, key: Key, /) -> BufferHandle | None:
        """The value as writable memory of the caller's own, or None on any failure."""
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: _Keys, /) -> list[BufferHandle | None]:
        """`get_buffer` for each key."""
        values = self._store.get_handles(keys)
        return [None if value is None else BufferHandle(value) for value in values]

    def get_into(self, key: Key, buffer_ptr: int, size: int) -> int:
        """Reads the value into the front of the buffer. Returns its length or a code."""
        return self._store.get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(self, keys: _Keys, buffer_ptrs: _Ints, sizes: _Ints) -> list[int]:
        """`get_into` for each key."""
        return self._store.get_into(keys, buffer_ptrs, sizes)

    def batch_get_into_multi_buffers(
        self,
        keys: _Keys,
        all_buffer_ptrs: Sequence[_Ints],
        all_sizes: Sequence[_Ints],
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """Spreads each value over its key's buffers. The nearest copy is always preferred."""
        return self._store.get_into_pieces(keys, all_buffer_ptrs, all_sizes)

    async def batch_get_into_async(
        self, keys: _Keys, buffer_ptrs: _Ints, sizes: _Ints
    ) -> list[int]:
        """`batch_get_into` for asyncio.

        Its transfers have stopped when it raises CancelledError, or when its loop has been closed.
        """
        return await _asyncio.get_into(self._store, keys, buffer_ptrs, sizes)

    def create_async_context(self, max_concurrency: int) -> AsyncGetContext:
        """A context that runs up to `max_concurrency` batch gets in the background.

        Raises RuntimeError before `setup` or after `close`.
        """
        return AsyncGetContext(self._store, max_concurrency)

    # Lookups. All but the probe take a lease.

    def is_exist(self, key: Key, /) -> int:
        """1 if the key has a value, 0 if not, or a code."""
        return self._store.exists([key])[0]

    def batch_is_exist(self, keys: _Keys) -> list[int]:
        """`is_exist` for each key."""
        return self._store.exists(keys)

    def batch_probe_key(self, keys: _Keys) -> list[int]:
        """`batch_is_exist` without the leases."""
        return self._store.probe(keys)

    def count_leading_hits(self, keys: _Keys) -> int:
        """How many keys come before the first that has no value, or a code. Leases only those."""
        return self._store.leading_hits(keys)

    def get_size(self, key: Key, /) -> int:
        """The value's length, or a code."""
        return self._store.sizes([key])[0]

    # Removal. A lease keeps an object unless the call is forced.

    def remove(self, key: Key, force: bool = False) -> int:
        """Returns 0 or a code."""
        return self._store.remove([key], bool(force))[0]

    def batch_remove(self, keys: _Keys, force: bool = False) -> list[int]:
        """`remove` for each key."""
        return self._store.remove(keys, bool(force))

    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        """Removes the keys in which the pattern is found. Returns how many, or a code."""
        return self._store.remove_matching(regex_pattern, bool(force))

    def remove_all(self, force: bool = False) -> int:
        """Returns how many objects were removed, or a code."""
        return self._store.remove_all(bool(force))
