//! Nodes, descriptors and a view of the raw keys.

use std::{
    future::{Ready, ready},
    sync::Arc,
    time::Duration,
};

use metadata::{Claim, Condition, Config, Directory, Lease, Location, MetadataStore};
use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{BufferDescriptor, PeerAddress, Protocol, SegmentDescriptor};

pub(crate) const NAME: &str = "node";
pub(crate) const ADDRESS_KEY: &str = "mooncake/rpc_meta/node";
pub(crate) const DESCRIPTOR_KEY: &str = "mooncake/ram/node";
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(50);
pub(crate) const HOUR: Duration = Duration::from_secs(3600);

/// Beats often, and is patient enough for a loaded machine.
pub(crate) fn config() -> Config {
    let mut config = Config::default();
    config.heartbeat = HEARTBEAT;
    config.lease_ttl = 2 * HOUR;
    config.timeout = TIMEOUT;
    config.refresh_timeout = TIMEOUT;
    config
}

/// Never beats during a test.
pub(crate) fn no_heartbeat() -> Config {
    let mut config = config();
    config.heartbeat = HOUR;
    config
}

/// Only ever written into records; nothing connects to it.
pub(crate) fn address(port: u16) -> PeerAddress {
    PeerAddress::new("127.0.0.1", port)
}

pub(crate) fn descriptor(version: u16) -> SegmentDescriptor {
    let mut descriptor = SegmentDescriptor::default();
    descriptor.name = NAME.into();
    descriptor.announce(Protocol::Tcp);
    descriptor.tcp_data_port = version;
    descriptor
}

pub(crate) fn descriptor_with_buffers(count: u64) -> SegmentDescriptor {
    let mut descriptor = descriptor(1);
    descriptor.buffers.extend((0..count).map(|index| {
        let mut buffer = BufferDescriptor::default();
        buffer.name = "cpu:0".into();
        (buffer.addr, buffer.length) = (u64::MAX - 4096 * (index + 1), 4096);
        buffer
    }));
    descriptor
}

pub(crate) fn alive(_: PeerAddress) -> Ready<bool> {
    ready(true)
}

pub(crate) fn dead(_: PeerAddress) -> Ready<bool> {
    ready(false)
}

/// One store, as the nodes of a test share it.
pub(crate) struct Cluster {
    pub(crate) location: Location,
    pub(crate) store: Arc<dyn MetadataStore>,
}

impl Cluster {
    pub(crate) fn at(url: &str) -> Self {
        Self::new(url.parse().unwrap())
    }

    pub(crate) fn new(location: Location) -> Self {
        let store = location.open(TIMEOUT).unwrap();
        Self { location, store }
    }

    pub(crate) async fn directory(&self, config: Config) -> Directory {
        Directory::connect(&self.location, config).await.unwrap()
    }

    /// Takes [`NAME`] from whoever has it for `address(port)`, and publishes `descriptor(port)`.
    pub(crate) async fn node(&self, port: u16, config: Config) -> Claim {
        let directory = self.directory(config).await;
        let claim = directory.claim(NAME, address(port), dead).await.unwrap();
        claim.publish(&descriptor(port)).await.unwrap();
        claim
    }

    pub(crate) async fn read(&self, key: &str) -> Option<String> {
        let value = self.store.get(key).await.unwrap()?;
        Some(String::from_utf8(value).unwrap())
    }

    pub(crate) async fn write(&self, key: &str, value: &str) {
        let put = self
            .store
            .put(key, value.as_bytes(), Lease::new(HOUR), always());
        assert!(put.await.unwrap().is_some());
    }

    pub(crate) async fn erase(&self, key: &str) {
        assert!(self.store.delete(key, always()).await.unwrap());
    }

    /// Whether a node with an empty cache finds this address and this version of the descriptor.
    pub(crate) async fn shows(&self, port: u16, version: u16) -> bool {
        let Ok(newcomer) = Directory::connect(&self.location, config()).await else {
            return false;
        };
        newcomer.locate(NAME).await == Ok(address(port))
            && newcomer.descriptor(NAME).await == Ok(descriptor(version).into())
    }

    pub(crate) async fn comes_to_show(&self, port: u16, version: u16) {
        eventually_async(TIMEOUT, async || self.shows(port, version).await).await;
    }

    pub(crate) async fn is_empty(&self) -> bool {
        self.read(ADDRESS_KEY).await.is_none() && self.read(DESCRIPTOR_KEY).await.is_none()
    }
}

pub(crate) fn always() -> Condition<'static> {
    Condition::absent("mooncake/never-written")
}
