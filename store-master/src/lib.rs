//! The index, placement, leases and eviction of the KV cache store.
