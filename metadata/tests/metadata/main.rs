//! Discovery against memory, a real redis-server, a real etcd and the HTTP server.
//!
//! Each back end's tests are compiled with its feature: run them all with `--all-features`.

#[macro_use]
mod suite;

#[cfg(any(feature = "etcd", feature = "redis"))]
mod crash;
#[cfg(any(feature = "etcd", feature = "redis"))]
mod election;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(any(feature = "etcd", feature = "redis"))]
mod failover;
#[cfg(feature = "http")]
mod http;
mod location;
mod memory;
#[cfg(feature = "redis")]
mod redis;
mod support;
#[cfg(all(feature = "tls", any(feature = "etcd", feature = "redis")))]
mod tls;
