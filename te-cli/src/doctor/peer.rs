//! Whether each transport reaches a peer. Nothing here changes a byte of the peer's memory.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use te_net::text::escaped;
use tokio::time;
use transfer_engine::{
    Access, Engine, EngineConfig, Error, Peer, Protocol, Request, TransferError,
};

use super::{findings::Findings, paths::PathMatrix};
use crate::latency::microseconds;

/// Many packets of the largest size, since a path with too small an MTU passes its probes.
const LARGE_READ_BYTES: u64 = 64 << 10;
const TIMED_READS: usize = 16;

#[derive(Debug, Serialize)]
pub(super) struct PeerCheck {
    name: String,
    transports: Vec<TransportCheck>,
    paths: PathMatrix,
}

#[derive(Debug, Serialize)]
struct TransportCheck {
    transport: &'static str,
    state: State,
    /// The shortest read of one byte. There is none if the peer offers no memory.
    latency_us: Option<f64>,
    reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Live,
    Down,
    /// The peer does not run the transport.
    Absent,
}

impl PeerCheck {
    /// Each transport gets an engine of its own, so that no other can stand in for it.
    pub(super) async fn examine(
        config: &EngineConfig,
        protocols: &[Protocol],
        name: &str,
        findings: &mut Findings,
    ) -> Self {
        let mut check = Self {
            name: name.to_owned(),
            transports: Vec::new(),
            paths: PathMatrix::default(),
        };
        // The same-host transport cannot run alone, and no peer depends on it.
        for &protocol in protocols.iter().filter(|&&it| it != Protocol::Local) {
            let mut config = config.clone();
            config.protocols = protocol.into();
            match check.try_alone(protocol, config).await {
                Ok(trial) => check.transports.push(trial),
                Err(error) => {
                    let advice = match error {
                        Error::Transfer(TransferError::Denied { .. }) => {
                            "Give this command the --secret_file that the peer has, or else do as the peer says."
                        }
                        _ => {
                            "Check that it runs, with this metadata store, and that its port is open."
                        }
                    };
                    findings.problem(format!("cannot open {name}: {error}"), advice);
                    return check;
                }
            }
        }
        check.judge(findings);
        check
    }

    async fn try_alone(
        &mut self,
        protocol: Protocol,
        config: EngineConfig,
    ) -> Result<TransportCheck, Error> {
        let timeout = config.timeout;
        let engine = Engine::start(config).await?;
        let trial = |state, latency: Option<Duration>, reason| TransportCheck {
            transport: protocol.as_str(),
            state,
            latency_us: latency.map(microseconds),
            reason,
        };
        let trial = match engine.open(&self.name).await {
            Ok(peer) => Ok(match self.exercise(&engine, &peer, timeout).await {
                Ok(latency) => trial(State::Live, latency, None),
                Err(error) => trial(State::Down, None, Some(format!("{error:#}"))),
            }),
            Err(Error::Transfer(TransferError::Unsupported { reason, .. })) => {
                Ok(trial(State::Absent, None, Some(reason)))
            }
            Err(error) => Err(error),
        };
        engine.shutdown().await;
        trial
    }

    async fn exercise(
        &mut self,
        engine: &Engine,
        peer: &Peer,
        timeout: Duration,
    ) -> Result<Option<Duration>> {
        let descriptor = peer.descriptor();
        if peer.protocol() == Protocol::Rdma {
            self.paths = PathMatrix::probe(engine, peer, timeout).await;
            ensure!(self.paths.has_live_path(), "no path answers");
        } else if descriptor.buffers.is_empty() {
            let (host, port) = (&*descriptor.tcp_data_host, descriptor.tcp_data_port);
            let connect = async { time::timeout(timeout, te_net::connect((host, port))).await? };
            (connect.await).with_context(|| format!("cannot connect to port {port} of {host}"))?;
        }
        match descriptor.buffers.iter().find(|buffer| buffer.length > 0) {
            Some(buffer) => Ok(Some(
                time_reads(engine, peer, buffer.addr, buffer.length).await?,
            )),
            None => Ok(None),
        }
    }

    fn judge(&self, findings: &mut Findings) {
        let name = &self.name;
        for trial in &self.transports {
            let (transport, reason) =
                (trial.transport, trial.reason.as_deref().unwrap_or_default());
            let what = format!("{transport} does not reach {name}: {reason}");
            let advice = match trial.state {
                State::Live => continue,
                State::Absent => "Run `kvferry doctor` there, and check its --protocol.",
                State::Down if transport == Protocol::Tcp.as_str() => {
                    "Open its data port to this host. By default that is one of 15000 to 17000."
                }
                State::Down if self.paths.has_live_path() => {
                    "Probes pass but data does not. Check the locked-memory limit, \
                     and the switches' MTU by trying MC_MTU=1024."
                }
                State::Down => {
                    "Check that the two hosts' chosen GIDs reach each other, \
                     on RoCE through UDP port 4791."
                }
            };
            let has_other = self.transports.iter().any(|it| it.state == State::Live);
            match trial.state == State::Absent && has_other {
                true => findings.warning(what, advice),
                false => findings.problem(what, advice),
            }
        }
        if self.paths.has_live_path() {
            self.paths.judge(findings);
        }
    }
}

/// Reads from the start of the `len` bytes at `addr`, and returns the shortest time for one byte.
async fn time_reads(engine: &Engine, peer: &Peer, addr: u64, len: u64) -> Result<Duration> {
    let read = async |buffer| {
        let mut outcomes = peer.submit(vec![Request::read(buffer, addr)]).await;
        outcomes.remove(0).into_result()
    };
    let large = engine.allocate(len.min(LARGE_READ_BYTES) as usize, Access::Local);
    let mut byte = read(large.await?).await?.split_to(1);
    let mut shortest = Duration::MAX;
    for _ in 0..TIMED_READS {
        let started = Instant::now();
        byte = read(byte).await?;
        shortest = shortest.min(started.elapsed());
    }
    Ok(shortest)
}

impl fmt::Display for PeerCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Peer {}", escaped(&self.name))?;
        if self.transports.is_empty() {
            writeln!(f, "  cannot be opened")?;
        }
        for trial in &self.transports {
            write!(f, "  {}: ", trial.transport)?;
            match (trial.state, trial.latency_us) {
                (State::Live, Some(latency)) => writeln!(f, "live, a read takes {latency:.1} µs")?,
                (State::Live, None) => writeln!(f, "live, with no memory to read")?,
                (State::Down, _) => writeln!(f, "down")?,
                (State::Absent, _) => writeln!(f, "not offered")?,
            }
            if trial.transport == Protocol::Rdma.as_str() {
                write!(f, "{}", self.paths)?;
            }
        }
        Ok(())
    }
}
