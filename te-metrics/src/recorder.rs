//! The process's Prometheus recorder, installed on first use.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use parking_lot::Mutex;

/// Upper bounds in seconds: from one small RDMA read to registering hundreds of gigabytes.
const BUCKETS: [f64; 22] = [
    10e-6, 25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 10e-3, 25e-3, 50e-3, 0.1,
    0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0,
];

/// The recorder keeps every sample until upkeep sorts it into its bucket.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the page that [`serve`](crate::serve) serves, installing the recorder as it does.
pub fn render() -> Result<String, Error> {
    Ok(page(&install()?))
}

pub(crate) fn page(metrics: &PrometheusHandle) -> String {
    let mut page = metrics.render();
    crate::store::render_unrecorded_series(&mut page);
    page
}

/// Why metrics cannot be exported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The address is taken, or is not one of this machine's.
    #[error("cannot serve metrics on {address}; choose another address or port")]
    #[non_exhaustive]
    Listen {
        /// The address that was asked for.
        address: SocketAddr,
        /// The operating system's reason.
        source: io::Error,
    },
    /// The program has installed a `metrics` recorder of its own.
    #[error(
        "this process has its own `metrics` recorder, which receives kvferry's metrics too; export them from there"
    )]
    ForeignRecorder,
    /// The operating system refused a thread or a descriptor.
    #[error("cannot start the metrics exporter")]
    Start(#[source] io::Error),
}

pub(crate) fn install() -> Result<PrometheusHandle, Error> {
    static INSTALLED: Mutex<Option<PrometheusHandle>> = Mutex::new(None);
    let mut installed = INSTALLED.lock();
    if let Some(handle) = &*installed {
        return Ok(handle.clone());
    }

    let builder = PrometheusBuilder::new()
        .set_buckets(&BUCKETS)
        .expect("there are buckets");
    let handle = builder
        .install_recorder()
        .map_err(|_| Error::ForeignRecorder)?;
    crate::republish();
    *installed = Some(handle.clone());

    // A recorder cannot be removed, so its upkeep outlives every exporter.
    let upkept = handle.clone();
    let upkeep = move || loop {
        std::thread::sleep(UPKEEP_INTERVAL);
        upkept.run_upkeep();
    };
    let thread = std::thread::Builder::new().name("metrics-upkeep".into());
    thread.spawn(upkeep).map_err(Error::Start)?;
    Ok(handle)
}
