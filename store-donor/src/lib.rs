//! Lends memory to the KV cache store.
