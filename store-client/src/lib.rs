//! Put, get and the two-phase batch get of the KV cache store.
