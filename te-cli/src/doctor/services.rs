//! Whether the metadata store and the master answer.

use std::{
    fmt,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use metadata::Directory;
use serde::Serialize;
use store_client::{Client, Config};
use te_net::text::escaped;
use transfer_engine::{Engine, EngineConfig};

use super::findings::Findings;
use crate::latency::microseconds;

#[derive(Debug, Serialize)]
pub(super) struct Metadata {
    /// Without its password.
    location: String,
    pub(super) answers: bool,
}

impl Metadata {
    /// `None` with `P2PHANDSHAKE`, which has no store.
    pub(super) async fn examine(config: &EngineConfig, findings: &mut Findings) -> Option<Self> {
        if config.metadata.is_peer_to_peer() {
            return None;
        }
        let directory = Directory::connect(&config.metadata, config.directory.clone()).await;
        if let Err(error) = &directory {
            findings.problem(
                error,
                "Check that the store runs, and its address, password and certificates in --metadata_server.",
            );
        }
        Some(Self {
            location: config.metadata.to_string(),
            answers: directory.is_ok(),
        })
    }
}

impl fmt::Display for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.answers { "answers" } else { "fails" };
        write!(f, "{} {verdict}", escaped(&self.location))
    }
}

/// A master that has answered.
#[derive(Debug, Serialize)]
pub(super) struct Master {
    latency_us: f64,
    donors: u64,
    capacity_bytes: u64,
    used_bytes: u64,
    objects: u64,
}

impl Master {
    pub(super) async fn examine(
        engine: &Engine,
        address: &str,
        timeout: Duration,
        findings: &mut Findings,
    ) -> Option<Self> {
        let master = Self::ask(engine, address, timeout).await;
        match &master {
            Ok(Self { donors: 0, .. }) => findings.warning(
                "the master has no donor, so every put fails",
                "Lend it memory with `kvferry node --master ADDRESS`.",
            ),
            Ok(_) => {}
            Err(error) => findings.problem(
                error,
                "Check that `kvferry master` runs there, with the same secret if any. \
                 Without --rpc_address it listens only on loopback.",
            ),
        }
        master.ok()
    }

    async fn ask(engine: &Engine, address: &str, timeout: Duration) -> store_client::Result<Self> {
        let mut config = Config::default();
        config.timeout = timeout;
        let client = Client::connect(engine.clone(), address, config).await?;
        let asked = Instant::now();
        let usage = client.usage().await?;
        Ok(Self {
            latency_us: microseconds(asked.elapsed()),
            donors: usage.donors,
            capacity_bytes: usage.capacity_bytes,
            used_bytes: usage.used_bytes,
            objects: usage.objects,
        })
    }
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "answers in {:.1} µs; donors: {}, objects: {}, {} of {} used",
            self.latency_us,
            self.donors,
            self.objects,
            ByteSize(self.used_bytes),
            ByteSize(self.capacity_bytes),
        )
    }
}
