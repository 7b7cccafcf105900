//! The transfer engine's metrics.

use std::time::Duration;

use crate::metric::declare;

declare! {
    /// RDMA queue pairs that this process holds.
    QUEUE_PAIRS: Gauge of Count = "te_total_queue_pairs";
    /// Time that the latest registration or unregistration of memory took.
    LATEST_REGISTRATION: Gauge of Seconds = "te_registration_latency_seconds" by "operation";
    /// Time that registrations and unregistrations of memory took.
    REGISTRATIONS: Histogram of Seconds = "te_registration_duration_seconds" by "operation";
    /// Bytes moved by the successful requests of this process.
    BYTES: Counter of Bytes = "te_transfer_bytes_total" by "transport", "operation";
    /// Requests that have ended, failed ones included.
    REQUESTS: Counter of Count = "te_transfer_requests_total" by "transport", "operation";
    /// Requests that have failed.
    ERRORS: Counter of Count = "te_transfer_errors_total" by "transport", "operation";
    /// Time from the submission of a batch to its last result.
    BATCHES: Histogram of Seconds = "te_transfer_batch_duration_seconds" by "transport", "operation";
}

/// Records a finished batch: its `requests`, the `errors` among them, and the `bytes` of the rest.
///
/// `transport` (such as `"tcp"`) and `operation` (`"read"`, `"write"`) become labels.
pub fn record_batch(
    transport: &'static str,
    operation: &'static str,
    bytes: u64,
    requests: u64,
    errors: u64,
    latency: Duration,
) {
    let labels = [transport, operation];
    BYTES.with(labels).add(bytes);
    REQUESTS.with(labels).add(requests);
    ERRORS.with(labels).add(errors);
    BATCHES.with(labels).record(latency);
}

/// Records `requests` that failed before they reached their transport, and so took no time.
pub fn record_refused(transport: &'static str, operation: &'static str, requests: u64) {
    REQUESTS.with([transport, operation]).add(requests);
    ERRORS.with([transport, operation]).add(requests);
}

/// Records how long one call took to register or unregister memory.
pub fn record_registration(operation: Registration, latency: Duration) {
    let labels = [match operation {
        Registration::Register => "register",
        Registration::Unregister => "unregister",
    }];
    LATEST_REGISTRATION.with(labels).set(latency.as_secs_f64());
    REGISTRATIONS.with(labels).record(latency);
}

/// The operation that [`record_registration`] times.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Registration {
    /// Memory was made available for transfers.
    Register,
    /// Memory was withdrawn.
    Unregister,
}

/// Counts one queue pair for as long as it lives. Keep it beside the queue pair.
#[derive(Debug)]
#[must_use = "the queue pair is counted only until this is dropped"]
pub struct QueuePairGuard(());

impl QueuePairGuard {
    /// Counts a queue pair that was just created.
    #[expect(
        clippy::new_without_default,
        reason = "a default should have no side effect"
    )]
    pub fn new() -> Self {
        QUEUE_PAIRS.with([]).add(1.0);
        Self(())
    }
}

impl Drop for QueuePairGuard {
    fn drop(&mut self) {
        QUEUE_PAIRS.with([]).add(-1.0);
    }
}

/// A node without queue pairs reports zero of them, so that a dashboard shows no gap.
pub(crate) fn start_at_zero() {
    QUEUE_PAIRS.with([]);
}
