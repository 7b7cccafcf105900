//! A store on loopback, and values whose every byte can be checked.

use std::ops::Range;
use std::time::Duration;

use store_client::{Buffers, Client, Found, Outcome, PutOptions, Stored};
use store_donor::Donor;
use store_master::Master;
use te_testkit::{Port, Process, TIMEOUT, assert_pattern, eventually_async, pattern};
use transfer_engine::{Access, Buffer, Engine, EngineConfig, LinkToken, Protocol};

use crate::relay::Relay;

pub(crate) const PAGE: usize = 4096;

/// Short enough to wait out. Nothing relies on a guard this short being kept.
pub(crate) const SHORT: Duration = Duration::from_millis(200);

pub(crate) struct Cluster {
    pub(crate) master: Master,
    pub(crate) address: String,
    pub(crate) donors: Vec<Donor>,
    pub(crate) client: Client,
    pub(crate) _port: Port,
}

/// No lease, no wait for an earlier master's donors, and none expelled because the machine is busy.
pub(crate) fn master_config() -> store_master::Config {
    let mut config = store_master::Config::default();
    (config.lease, config.recovery_wait) = (Duration::ZERO, Duration::ZERO);
    config.donor_timeout = TIMEOUT;
    config
}

/// Neither master nor client gives up on a frozen donor while the test lasts.
pub(crate) fn long_timeouts_config() -> store_master::Config {
    let mut config = master_config();
    config.guard = TIMEOUT;
    config
}

/// A lease that outlasts the test.
pub(crate) fn leasing_config() -> store_master::Config {
    let mut config = master_config();
    config.lease = 10 * TIMEOUT;
    config
}

pub(crate) fn client_config() -> store_client::Config {
    let mut config = store_client::Config::default();
    (config.timeout, config.exists_timeout) = (TIMEOUT, TIMEOUT);
    config
}

pub(crate) async fn engine() -> Engine {
    let mut config = EngineConfig::default();
    (config.protocols, config.timeout) = (Protocol::Tcp.into(), TIMEOUT);
    Engine::start(config).await.unwrap()
}

pub(crate) async fn connect(address: &str, config: store_client::Config) -> Client {
    Client::connect(engine().await, address, config)
        .await
        .unwrap()
}

pub(crate) async fn lend(engine: Engine, master: &str, bytes: usize) -> Donor {
    let mut config = store_donor::Config::new(bytes);
    config.join_timeout = TIMEOUT;
    Donor::start(engine, master, config).await.unwrap()
}

/// A donor that answers its master but turns every writer away.
pub(crate) async fn lend_shut(master: &str, bytes: usize) -> Donor {
    let (engine, epoch, serial) = (engine().await, u64::MAX, 0);
    let donor = lend(engine.clone(), master, bytes).await;
    engine
        .fence_below(LinkToken { epoch, serial })
        .await
        .unwrap();
    donor
}

impl Relay {
    /// A client whose one connection to `master` goes through a relay.
    pub(crate) async fn client(master: &str, config: store_client::Config) -> (Self, Client) {
        let (relay, address) = Self::start(master).await;
        (relay, connect(&address, config).await)
    }
}

impl Cluster {
    /// A donor in this process for each of `pages`.
    pub(crate) async fn start(config: store_master::Config, pages: &[usize]) -> Self {
        let port = Port::reserve();
        let address = port.address().to_string();
        let mut cluster = Self {
            master: Master::start(&address, config).await.unwrap(),
            client: connect(&address, client_config()).await,
            donors: Vec::new(),
            address,
            _port: port,
        };
        for &pages in pages {
            cluster.add_donor(pages).await;
        }
        cluster
    }

    /// Another client, of the tenant `name`.
    pub(crate) async fn tenant(&self, name: &str) -> Client {
        let mut config = client_config();
        config.tenant = name.parse().unwrap();
        connect(&self.address, config).await
    }

    pub(crate) async fn add_donor(&mut self, pages: usize) {
        let donor = lend(engine().await, &self.address, pages * PAGE).await;
        self.donors.push(donor);
    }

    /// A donor in a process of its own, to be frozen or killed.
    pub(crate) async fn spawn_donor(&self, pages: usize) -> Process {
        spawn_donor(&self.address, pages)
    }

    pub(crate) async fn wait_for_donors(&self, donors: u64) {
        let has_them = async || self.client.usage().await.unwrap().donors == donors;
        eventually_async(TIMEOUT, has_them).await;
    }
}

pub(crate) fn spawn_donor(master: &str, pages: usize) -> Process {
    let mut process = Process::role(donor, [master.to_owned(), pages.to_string()]);
    tokio::task::block_in_place(|| process.wait_for_line("joined"));
    process
}

te_testkit::role!(donor);
fn donor(args: &[String]) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let bytes = args[1].parse::<usize>().unwrap() * PAGE;
    let _donor = runtime.block_on(async { lend(engine().await, &args[0], bytes).await });
    println!("joined");
    std::io::stdin().lines().count();
}

/// The key whose value is the pattern of `seed`, unless a test replaces it.
pub(crate) fn key(seed: u64) -> String {
    format!("key-{seed}")
}

pub(crate) fn keys(seeds: impl IntoIterator<Item = u64>) -> Vec<String> {
    seeds.into_iter().map(key).collect()
}

pub(crate) async fn blank(client: &Client, len: usize) -> Buffer {
    client.engine().allocate(len, Access::Local).await.unwrap()
}

pub(crate) async fn blank_pages(client: &Client, pages: usize) -> Vec<Buffer> {
    blank(client, pages * PAGE)
        .await
        .into_chunks(PAGE)
        .collect()
}

pub(crate) async fn value(client: &Client, seed: u64, len: usize) -> Buffer {
    let mut buffer = blank(client, len).await;
    pattern(seed, 0, buffer.bytes_mut().unwrap());
    buffer
}

/// Puts a page under the key of each seed.
pub(crate) async fn store(client: &Client, seeds: impl IntoIterator<Item = u64>, replicas: u32) {
    store_with(client, seeds, replicas, PutOptions::default()).await;
}

pub(crate) async fn store_with(
    client: &Client,
    seeds: impl IntoIterator<Item = u64>,
    replicas: u32,
    options: PutOptions,
) {
    let seeds: Vec<_> = seeds.into_iter().collect();
    let mut pages = blank_pages(client, seeds.len()).await;
    for (page, &seed) in pages.iter_mut().zip(&seeds) {
        pattern(seed, 0, page.bytes_mut().unwrap());
    }
    let options = options.replicas(replicas);
    for outcome in client.batch_put(&keys(seeds), pages, &options).await {
        let stored = outcome.result.unwrap();
        let is_whole = matches!(stored, Stored::Written { replicas: made, .. } if made == replicas);
        assert!(is_whole, "{stored:?}");
    }
}

/// Gives `key` the first `len` bytes of the pattern of `seed`.
pub(crate) async fn upsert(client: &Client, key: &str, seed: u64, len: usize) {
    let (value, options) = (
        value(client, seed, len).await,
        PutOptions::default().replace(true),
    );
    let outcome = client.batch_put(&[key], [value], &options).await.remove(0);
    assert!(matches!(outcome.result.unwrap(), Stored::Written { .. }));
}

pub(crate) async fn get_page(client: &Client, seed: u64) -> Outcome<Found> {
    client.get(key(seed), blank(client, PAGE).await).await
}

/// Gets the page of each seed in one batch, and checks every byte.
pub(crate) async fn check_pages(client: &Client, seeds: Range<u64>) {
    let targets = blank_pages(client, seeds.clone().count()).await;
    assert_pages(
        &client.batch_get(&keys(seeds.clone()), targets).await,
        seeds,
    );
}

pub(crate) fn bytes_of(buffers: &Buffers) -> Vec<u8> {
    let pieces: Vec<_> = buffers.iter().map(|it| it.bytes().unwrap()).collect();
    pieces.concat()
}

#[track_caller]
pub(crate) fn assert_found(outcome: &Outcome<Found>, seed: u64, len: usize) {
    assert_eq!(outcome.result.as_ref().unwrap().len, len);
    assert_pattern(seed, 0, &bytes_of(&outcome.buffers)[..len]);
}

#[track_caller]
pub(crate) fn assert_pages(outcomes: &[Outcome<Found>], seeds: impl IntoIterator<Item = u64>) {
    let seeds: Vec<_> = seeds.into_iter().collect();
    assert_eq!(outcomes.len(), seeds.len());
    for (outcome, seed) in outcomes.iter().zip(seeds) {
        assert_found(outcome, seed, PAGE);
    }
}

/// Panics unless a result is an error that matches the pattern.
macro_rules! assert_fails {
    ($result:expr, $error:pat) => {
        match &$result {
            Err($error) => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}
pub(crate) use assert_fails;
