//! Put, get and the two-phase batch get of the KV cache store.
//!
//! A [`Client`] asks the master where objects lie, once for a whole batch, and moves their bytes
//! one-sidedly between the donors' memory and the caller's own buffers. Every call takes its
//! buffers and gives them back in an [`Outcome`] for each key, on failure too. A get returns the
//! bytes that were put under its key, or an error.
//!
//! ```no_run
//! # async fn run(engine: transfer_engine::Engine) -> Result<(), Box<dyn std::error::Error>> {
//! use store_client::{Client, Config};
//! use transfer_engine::Access;
//!
//! let mut page = engine.allocate(4096, Access::Local).await?;
//! page.copy_in(0, b"keys and values")?;
//! let client = Client::connect(engine, "127.0.0.1:50051", Config::default()).await?;
//!
//! let put = client.put("page-0", page).await;
//! put.result?;
//! let get = client.get("page-0", put.buffers).await;
//! assert_eq!(get.result?.len, 4096);
//! # Ok(()) }
//! ```
//!
//! To overlap gets with other work, use [`Client::batch_get_submit`] or an [`AsyncGetContext`].

#![forbid(unsafe_code)]

mod client;
mod config;
mod context;
mod core;
mod driver;
mod error;
mod get;
mod hot_cache;
mod intake;
mod invitation;
mod line;
mod local_copies;
mod master;
mod options;
mod outcome;
mod put;
mod put_session;
mod ranges;
mod registration;
mod replicas;
mod routes;
mod session;
mod sweep;
mod transfers;

pub use client::Client;
pub use config::Config;
pub use context::{AsyncGetContext, Completed, ContextFull, Token, WaitError};
pub use error::{Error, Result};
pub use get::BatchGetState;
pub use invitation::Invitation;
pub use options::{Pin, PutOptions, RemoveOptions};
pub use outcome::{Found, Outcome, Replica, Source, Stat, Stored, Tier, Usage};
pub use put_session::PutSession;
pub use ranges::ReadSession;
pub use replicas::{Task, TaskId, TaskStatus};
pub use store_protocol::{
    Blocks, ClientReport, DonorReport, Estimate, InvalidTenant, Miss, Report, Tenant, TenantReport,
    Traffic,
};
pub use sweep::Listing;
/// The engine that a [`Client`] runs on, for programs that depend on this crate alone.
pub use transfer_engine;
pub use transport_core::Buffers;

/// The client's decisions without its I/O, for the project's simulation. Not a stable interface.
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::core::answers::accepted;
    pub use crate::core::{
        Action, Distance, Duty, Expiry, Get, Hold, Link, Need, Put, Suspects, Suspicion, Target,
        Transfer, Wait,
    };
}
