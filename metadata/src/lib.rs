//! Segment discovery through redis, etcd, HTTP or memory.
//!
//! A node claims a name in a [`Directory`] and publishes its segment's descriptor under it. Its
//! peers look the name up. The keys and values are Mooncake's, so both kinds of node can share a
//! store.
//!
//! ```
//! use metadata::{Config, Directory};
//! use transport_core::PeerAddress;
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let directory = Directory::connect(&"memory://demo".parse()?, Config::default()).await?;
//!
//! let address: PeerAddress = "127.0.0.1:12001".parse()?;
//! let claim = directory.claim("prefill-0", address.clone(), |_holder| async { true }).await?;
//! assert_eq!(directory.locate("prefill-0").await?, address);
//!
//! claim.withdraw().await?;
//! # Ok(())
//! # }
//! ```
//!
//! The masters of a KV cache store choose their leader in an [`Election`], and clients follow it
//! through a [`MasterAddress`].
//!
//! | Cargo feature | Default | Adds |
//! |---|---|---|
//! | `redis` | yes | `redis://` |
//! | `http` | yes | `http://` |
//! | `etcd` | no, as it needs `protoc` to build | `etcd://` |
//! | `tls` | no, as it needs a C compiler to build | `rediss://`, and `https://` members of etcd |
//! | `http-server` | no | `HttpServer`, which `http://` talks to |

#![forbid(unsafe_code)]

mod cache;
mod claim;
mod config;
mod directory;
mod election;
mod error;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod location;
mod master_address;
mod records;
mod register;
#[cfg(feature = "http-server")]
mod server;
mod store;

pub use claim::Claim;
pub use config::Config;
pub use directory::Directory;
pub use election::{Election, Term};
pub use error::{Error, Result};
pub use location::Location;
pub use master_address::MasterAddress;
pub use register::Register;
#[cfg(feature = "http-server")]
pub use server::{HttpServer, HttpServerLimits};
pub use store::{Condition, Lease, MemoryStore, MetadataStore, Version};
pub use te_net::Admission;
pub use te_net::auth::{Secret, Token};
