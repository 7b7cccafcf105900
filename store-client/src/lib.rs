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
//! For values in ordinary memory there is [`Staging`]. With the feature `embedded`, the module of that
//! name starts an engine, a client and a donor in one call.
//!
//! # A way through the source
//!
//! `client.rs` has the plain calls, and `context.rs`, `ranges.rs`, `put_session.rs`, `replicas.rs`
//! and `sweep.rs` each add a family of them. Below those, `core/` decides and does no I/O, `driver/`
//! carries its decisions out, `master/` makes the calls, and `donors/` moves the bytes.
//!
//! | Step | A get | A put |
//! |---|---|---|
//! | The loop over the core's actions | `driver/get.rs` | `driver/put.rs` |
//! | The next action | `core/get/mod.rs` | `core/put/mod.rs` |
//! | A call, through `master/connector.rs` | `Lookup` gives copies and a guard | `PutStart` reserves space |
//! | The copies to use | `core/get/key.rs` picks one | All, one after another |
//! | A batch for each donor, in `donors/transfers.rs` | Reads | Writes |
//! | The end | The guard is released | `PutEnd` commits |

#![forbid(unsafe_code)]

mod attach;
mod batch;
mod client;
mod completions;
mod config;
mod context;
mod core;
mod donors;
mod driver;
#[cfg(feature = "embedded")]
pub mod embedded;
mod error;
mod hot_cache;
mod master;
mod options;
mod outcome;
mod put_session;
mod put_sessions;
mod ranges;
mod registration;
mod replicas;
mod session_budget;
mod shared;
mod staging;
mod sweep;

pub use attach::AttachInfo;
pub use client::Client;
pub use completions::{Completions, Token, WaitError};
pub use config::Config;
pub use context::{AsyncGetContext, Completed, ContextFull};
pub use driver::get::BatchGetState;
pub use error::{Error, Result};
pub use options::{Pin, PutOptions, RemoveOptions};
pub use outcome::{Found, Outcome, Replica, Source, Stat, Stored, Tier};
pub use put_session::PutSession;
pub use put_sessions::PutSessions;
pub use ranges::ReadSession;
pub use replicas::{Task, TaskId, TaskStatus};
pub use staging::Staging;
pub use store_protocol::{
    Blocks, ClientReport, DonorReport, Estimate, InvalidTenant, Miss, Report, Tenant, TenantReport,
    Traffic, Usage,
};
pub use sweep::Listing;
/// The engine that a [`Client`] runs on, for programs that depend on this crate alone.
pub use transfer_engine;
pub use transport_core::{BufferPool, Buffers};

/// The client's decisions without its I/O, for the project's simulation. Not a stable interface.
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub mod simulation {
    pub use crate::core::replies::accepted;
    pub use crate::core::{
        Action, CallKind, CallTimer, DetectorAction, Distance, Expiry, FailureDetector, Get,
        HoldTiming, Put, ReadTarget, Seal, Transfer, Unhealthy, UnhealthyDonors,
    };
}
