//! The metrics of kvferry and their Prometheus exporter.
//!
//! The other crates record through the typed functions here, and never spell a metric's name. The
//! values go to the process's [`metrics`] recorder: the program's own, or the one that `serve`
//! installs (feature `exporter`).

#![forbid(unsafe_code)]

mod dynamic;
mod endpoint;
mod engine;
#[cfg(feature = "exporter")]
mod exporter;
mod metric;
pub mod rdma;
#[cfg(feature = "exporter")]
mod recorder;
#[cfg(feature = "exporter")]
mod routes;
pub mod store;

pub use endpoint::scrape_address;
pub use engine::{QueuePairGuard, Registration, record_batch, record_refused, record_registration};
pub use metric::republish;
#[cfg(feature = "exporter")]
pub use recorder::{Error, render};
#[cfg(feature = "exporter")]
pub use {
    exporter::{Exporter, serve, serve_on, serve_with},
    te_net::Admission,
};
