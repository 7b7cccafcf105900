//! Segment discovery through redis, etcd, HTTP or memory.
