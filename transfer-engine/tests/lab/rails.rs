//! Both cables at once. The paths that cross them are dead in the guest, and may live on a host.

use std::time::{Duration, Instant};

use te_testkit::{TIMEOUT, assert_pattern, eventually, eventually_async, lab, pattern};
use transfer_engine::{
    Access, Buffer, Engine, EngineConfig, Faults, PathState, Peer, Protocol, Request,
};

use crate::common::run;

const LEN: usize = 1 << 20;

struct Pair {
    near: Engine,
    _far: Engine,
    offered: Buffer,
    peer: Peer,
}

impl Pair {
    async fn start(protocols: &str, retry_count: u8) -> Self {
        let start = async |devices| {
            let mut config = EngineConfig::default();
            (config.protocols, config.timeout) = (protocols.parse().unwrap(), TIMEOUT);
            (config.rdma.devices, config.rdma.retry_count) = (devices, retry_count);
            Engine::start(config).await.unwrap()
        };
        let (near, far) = (start(lab::side_a()).await, start(lab::side_b()).await);
        Self {
            offered: far.allocate(LEN, Access::ReadWrite).await.unwrap(),
            peer: near.open(far.name()).await.unwrap(),
            near,
            _far: far,
        }
    }

    /// Writes a pattern and checks it. Returns the transport used, and how long the write took.
    async fn write(&self, seed: u64) -> (Protocol, Duration) {
        let mut local = self.near.allocate(LEN, Access::Local).await.unwrap();
        pattern(seed, 0, local.bytes_mut().unwrap());
        let (regions, started) = ([local.region().clone()], Instant::now());
        let outcome = run(&self.peer, Request::write(local, self.offered.addr())).await;
        let took = started.elapsed();
        outcome.result().unwrap();
        assert_pattern(seed, 0, &self.offered.to_vec().unwrap());
        self.near.unregister(&regions).await.unwrap();
        (outcome.protocol().unwrap(), took)
    }

    /// Whether each rail carries over four fifths of an even share of some writes.
    async fn rails_share(&self) -> bool {
        // A write is four chains, which go to whichever rail's thread runs first. Over eight
        // writes, chance alone takes a rail down to the bound.
        const WRITES: u64 = 32;
        let before = self.near.rails();
        for seed in 1..=WRITES {
            self.write(seed).await;
        }
        let even = WRITES * (LEN / before.len()) as u64;
        let mut rails = self.near.rails().into_iter().zip(before);
        rails.all(|(now, before)| now.bytes - before.bytes > even * 4 / 5)
    }

    fn count(&self, state: PathState) -> usize {
        let paths = self.near.paths();
        paths.iter().filter(|path| path.state == state).count()
    }

    async fn settle(&self) {
        self.write(1).await;
        // An empty batch has every path tried.
        self.peer.submit(Vec::new()).await;
        eventually(TIMEOUT, || {
            self.count(PathState::Idle) + self.count(PathState::Probing) == 0
        });
    }
}

fn gauge(state: PathState) -> usize {
    let (page, label) = (te_metrics::render().unwrap(), format!("state=\"{state}\""));
    let series = page
        .lines()
        .filter(|l| l.starts_with("te_rdma_paths{") && l.contains(&label));
    series
        .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
        .sum()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn both_cables_share_the_load_and_the_dead_paths_show() {
    for retry_count in [6, 7] {
        let pair = Pair::start("rdma", retry_count).await;
        pair.settle().await;
        // The host may starve one rail's thread for a while.
        eventually_async(TIMEOUT, async || pair.rails_share().await).await;
        if lab::is_guest() {
            for state in [PathState::Live, PathState::Down] {
                eventually(TIMEOUT, || (pair.count(state), gauge(state)) == (2, 2));
            }
        }
        for path in pair.near.paths() {
            assert_eq!(path.reason.is_some(), path.state == PathState::Down);
        }
        drop(pair);
        eventually(TIMEOUT, || {
            gauge(PathState::Live) + gauge(PathState::Down) == 0
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_pulled_cable_stalls_briefly_and_gets_its_share_back() {
    let pair = Pair::start("rdma", 6).await;
    pair.settle().await;
    let (_, usual) = pair.write(2).await;
    let pulled = lab::PulledCable::in_guest();
    for seed in 3..7 {
        let (_, took) = pair.write(seed).await;
        println!("a write took {took:?}, against {usual:?} before");
        // Twice the usual time is for the one cable that is left.
        assert!(took < Duration::from_secs(3) + 2 * usual);
    }
    drop(pulled);
    eventually_async(TIMEOUT, async || pair.rails_share().await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn injected_faults_send_requests_over_tcp_until_they_are_cleared() {
    let pair = Pair::start("rdma,tcp", 6).await;
    for fault in ["failed", "silent"] {
        pair.settle().await;
        let entries = lab::side_a()
            .into_iter()
            .map(|nic| format!("{nic}={fault},"));
        let faults = entries.collect::<String>().parse().unwrap();
        let (_, injected) = tokio::join!(pair.write(2), async { pair.near.inject(faults) });
        injected.unwrap();
        assert_eq!(pair.write(3).await.0, Protocol::Tcp);
        pair.near.inject(Faults::default()).unwrap();
        eventually_async(TIMEOUT, async || pair.write(4).await.0 == Protocol::Rdma).await;
    }
}
