//! The whole transport on devices that need no hardware. `tests/lab` has it on real verbs.

mod devices;
mod faults;
mod handshake;
mod memory;
mod pauses;
mod rails;
mod scale;
mod simulation;
mod slicing;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::{sync::Arc, time::Duration};

use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{Access, Buffer, Identity, Link, PathState, Request, conformance::Side};

use self::support::Peer;
use crate::{
    RdmaConfig, RdmaTransport,
    device::{
        Device,
        null::NullDevice,
        sim::{Condition, Fabric},
    },
    plan::CHAIN_SLICES,
};

const MIB: usize = 1 << 20;

fn transport(
    identity: &Identity,
    config: RdmaConfig,
    devices: impl IntoIterator<Item = Arc<dyn Device>>,
) -> RdmaTransport {
    let devices = devices.into_iter().map(|d| (d.name().to_owned(), Ok(d)));
    RdmaTransport::on_devices(identity.clone(), config, devices).unwrap()
}

/// A node whose devices are named after it: `a0`, `a1` and so on.
fn peer(fabric: &Fabric, name: &str, devices: usize, config: RdmaConfig) -> Peer {
    let identity = Identity::new(name);
    let devices = (0..devices).map(|index| fabric.add_device(&format!("{name}{index}"), 4096));
    Peer::new(identity.clone(), transport(&identity, config, devices))
}

/// The nodes `a` and `b` with two devices each, and a link to a buffer of `b`.
struct Cluster {
    fabric: Fabric,
    a: Peer,
    b: Peer,
    offered: Buffer,
    link: Arc<dyn Link>,
}

impl Cluster {
    /// The cables join `a0` to `b0` and `a1` to `b1`. The two other paths are `crossed`.
    async fn new(crossed: Condition, config: RdmaConfig) -> Self {
        let fabric = Fabric::default();
        let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 2, config.clone()));
        fabric.set("a0", "b1", crossed);
        fabric.set("a1", "b0", crossed);
        let offered = b.buffer(0, 2 * MIB, Access::ReadWrite).await;
        let link = a.link_to(&b);
        Self {
            fabric,
            a,
            b,
            offered,
            link,
        }
    }

    /// A cluster that has had data on both cables.
    async fn warm(config: RdmaConfig) -> Self {
        let cluster = Self::new(Condition::Cut, config).await;
        cluster.use_until_it_carries("a0").await;
        cluster.use_until_it_carries("a1").await;
        cluster
    }

    async fn round_trip(&self, seed: u64) {
        self.a.round_trip(&*self.link, seed, &self.offered).await;
    }

    async fn use_until_it_carries(&self, device: &str) {
        let before = self.fabric.carried(device);
        let carries = async || {
            self.round_trip(1).await;
            self.fabric.carried(device) > before
        };
        eventually_async(TIMEOUT, carries).await;
    }

    fn set_cables(&self, condition: Condition) {
        self.fabric.set("a0", "b0", condition);
        self.fabric.set("a1", "b1", condition);
    }
}

/// Connects every path of the only link of `node`, and waits until `live` of them answer.
async fn survey(node: &Peer, link: &dyn Link, live: usize) {
    link.transfer(Vec::new()).await;
    eventually_async(TIMEOUT, async || {
        rails::count(node, PathState::Live) == live
    })
    .await;
}

/// For tests that wait for a silent path to be noticed.
fn short_path_timeout() -> RdmaConfig {
    RdmaConfig {
        path_timeout: Duration::from_millis(200),
        ..RdmaConfig::default()
    }
}

mod conformance {
    use super::*;

    thread_local! {
        static FABRIC: Fabric = Fabric::default();
    }

    /// Two devices a side, unequal MTUs, one path cut and one silent, and regions in chunks.
    async fn start(identity: Identity, side: Side) -> Peer {
        let fabric = FABRIC.with(Fabric::clone);
        let (names, mtu) = match side {
            Side::Initiator => (["a0", "a1"], 4096),
            Side::Target => (["b0", "b1"], 1024),
        };
        let devices = names.map(|name| fabric.add_device(name, mtu));
        if side == Side::Target {
            fabric.set("a0", "b1", Condition::Cut);
            fabric.set("a1", "b0", Condition::Silent);
        }
        let config = RdmaConfig {
            max_region_bytes: 700_001,
            ..RdmaConfig::default()
        };
        Peer::new(identity.clone(), transport(&identity, config, devices))
    }

    transport_core::conformance_tests!(start);
}

#[tokio::test]
async fn a_hundred_thousand_requests_go_in_full_chains() {
    const REQUESTS: usize = 100_000;
    let (device, identity) = (Arc::<NullDevice>::default(), Identity::new("node"));
    let transport = transport(&identity, RdmaConfig::default(), [device.clone() as _]);
    let node = Peer::new(identity, transport);
    let offered = node.buffer(0, 8, Access::ReadOnly).await;
    let pieces = node.buffer(0, 8 * REQUESTS, Access::Local).await;

    let reads = (pieces.into_chunks(8)).map(|piece| Request::read(piece, offered.addr()));
    let outcomes = node.link_to(&node).transfer(reads.collect()).await;
    let succeeded = outcomes.iter().filter(|outcome| outcome.result().is_ok());
    assert_eq!(succeeded.count(), REQUESTS);
    let probe = 1;
    assert_eq!(device.doorbells(), probe + REQUESTS.div_ceil(CHAIN_SLICES));
}

#[test]
fn a_bad_setting_is_named() {
    let config = RdmaConfig {
        max_mtu: 1500,
        ..RdmaConfig::default()
    };
    let error = RdmaTransport::new(Identity::new("node"), config).unwrap_err();
    assert!(error.to_string().contains("max_mtu must be"), "{error}");
}

#[test]
fn a_missing_device_makes_rdma_unsupported() {
    let config = RdmaConfig {
        devices: vec!["no_such_nic".into()],
        ..RdmaConfig::default()
    };
    let error = RdmaTransport::new(Identity::new("node"), config).unwrap_err();
    let expected = "rdma is not available: this host has no ";
    assert!(error.to_string().starts_with(expected), "{error}");
}
