//! A master's HTTP port: metrics, health, service discovery, a status page, and Mooncake's routes
//! for keys, segments and quotas. It needs the cargo feature `admin`.
//!
//! ```no_run
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use std::sync::Arc;
//!
//! use store_master::{Config, Master, admin};
//!
//! let master = Arc::new(Master::start("127.0.0.1:0", Config::default()).await?);
//! let admin = admin::AdminServer::start(master.clone(), admin::Config::default()).await?;
//! println!("the status page is at http://{}/", admin.address());
//! # Ok(()) }
//! ```
//!
//! The first scrape of `/metrics` installs kvferry's recorder. In a program that has its own, that
//! route answers 500 and the others work.

mod discovery;
mod error;
// For `kvferry replay`. Not a stable interface.
#[doc(hidden)]
pub mod hits;
mod page;
pub(crate) mod quotas;
mod reply;
mod role;
mod routes;
mod server;
mod summary;

pub use self::error::{Error, PolicyError};
pub use self::quotas::QuotaPolicy;
pub use self::server::{AdminServer, Config};
pub use self::summary::Summary;
