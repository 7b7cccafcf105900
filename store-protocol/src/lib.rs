//! The messages of the KV cache store and their RPC.
