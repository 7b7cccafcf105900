//! A node in a process of its own.
//!
//! Its memory is at the same address in every incarnation, so a write that should have been refused as
//! stale would find a valid range.

use std::{collections::HashMap, ops::Range, ptr, ptr::NonNull};

use serde::{Deserialize, Serialize};
use te_testkit::{Port, Process, check_pattern, pattern, role};
use transfer_engine::{Access, Buffer, Engine, LinkToken, Memory, Region, Request};

use super::Setup;

pub(crate) type Pages = Range<usize>;

pub(super) const BASE: u64 = 0x20_0000_0000;
const ALL: Pages = 0..24;
/// Registered for reads and writes from the start. The pages around it are not registered.
pub(crate) const POOL: Pages = 1..17;
/// The seed that all pages are filled from at the start.
pub(crate) const UNTOUCHED: u64 = 0;

#[derive(Debug)]
pub(crate) struct Target {
    pub(crate) process: Process,
    pub(crate) name: String,
    setup: Setup,
    /// Every port that it has had, so that no stranger answers on one.
    ports: Vec<Port>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Register(Pages, Offer),
    /// Fills the pages from this seed as soon as they are unregistered.
    Unregister(Pages, u64),
    /// Fills the pool from this seed as soon as the token is fenced.
    Fence(LinkToken, u64),
    Check(Pages, u64),
    /// Waits for a notify, and checks the pages against the seed in it.
    CheckNotified(Pages),
    ServeMetrics(u16),
    /// Reads one page from each of these addresses of the node named.
    Read(String, Vec<u64>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Offer {
    Local,
    ReadOnly,
    ReadWrite,
}

impl Target {
    pub(crate) fn start(setup: &Setup) -> Self {
        let (mut setup, ports) = (setup.clone(), vec![Port::reserve(), Port::reserve()]);
        (setup.peer_port, setup.data_port) = (ports[0].number(), ports[1].number());
        let (process, name) = launch(&setup);
        Self {
            process,
            name,
            setup,
            ports,
        }
    }

    /// Kills the node, and starts another with the same settings.
    pub(crate) fn restart(&mut self) {
        self.process.kill();
        (self.process, self.name) = launch(&self.setup);
    }

    /// Takes effect at the next restart.
    pub(crate) fn move_peer_port(&mut self) {
        self.setup.peer_port = self.reserve();
    }

    /// Takes effect at the next restart.
    pub(crate) fn move_data_port(&mut self) {
        self.setup.data_port = self.reserve();
    }

    pub(crate) fn tell(&mut self, order: &Order) {
        self.process
            .send_line(&serde_json::to_string(order).unwrap());
    }

    /// The answer to the oldest order that has not been heard back from.
    pub(crate) fn hear(&mut self) -> String {
        self.process
            .wait_for_line("answer: ")
            .replace("answer: ", "")
    }

    pub(crate) fn ask(&mut self, order: &Order) -> String {
        self.tell(order);
        self.hear()
    }

    #[track_caller]
    pub(crate) fn order(&mut self, order: Order) {
        assert_eq!(self.ask(&order), "ok", "{order:?}");
    }

    /// Asserts that `pages` are filled from `seed`, and that no other page has changed.
    #[track_caller]
    pub(crate) fn assert_only(&mut self, pages: Pages, seed: u64) {
        self.order(Order::Check(ALL.start..pages.start, UNTOUCHED));
        self.order(Order::Check(pages.end..ALL.end, UNTOUCHED));
        self.order(Order::Check(pages, seed));
    }

    fn reserve(&mut self) -> u16 {
        self.ports.push(Port::reserve());
        self.ports[self.ports.len() - 1].number()
    }
}

fn launch(setup: &Setup) -> (Process, String) {
    let mut process = Process::role(serve, [serde_json::to_string(setup).unwrap()]);
    let name = process.wait_for_line("ready as ").replace("ready as ", "");
    (process, name)
}

role!(serve);
fn serve(args: &[String]) {
    let setup: Setup = serde_json::from_str(&args[0]).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut node = Node::start(&setup).await;
        println!("ready as {}", node.engine.name());
        for line in std::io::stdin().lines() {
            let order = serde_json::from_str(&line.unwrap()).unwrap();
            println!("answer: {}", node.obey(order).await);
        }
    });
}

/// The inside of a [`Target`].
struct Node {
    engine: Engine,
    page: usize,
    regions: HashMap<Pages, Region>,
    exporter: Option<te_metrics::Exporter>,
}

impl Node {
    async fn start(setup: &Setup) -> Self {
        let (base, len) = (
            ptr::without_provenance_mut(BASE as usize),
            ALL.len() * setup.page,
        );
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: with these flags the call replaces no mapping.
        let mapped =
            unsafe { libc::mmap(base, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        assert_eq!(mapped.expose_provenance() as u64, BASE);

        let mut node = Self {
            engine: Engine::start(setup.config()).await.unwrap(),
            page: setup.page,
            regions: HashMap::new(),
            exporter: None,
        };
        node.fill(ALL, UNTOUCHED);
        node.obey(Order::Register(POOL, Offer::ReadWrite)).await;
        node
    }

    async fn obey(&mut self, order: Order) -> String {
        match order {
            Order::Register(pages, offer) => {
                let access = match offer {
                    Offer::Local => Access::Local,
                    Offer::ReadOnly => Access::ReadOnly,
                    Offer::ReadWrite => Access::ReadWrite,
                };
                let region = self.buffer(&pages, access).region().clone();
                self.regions.insert(pages, region.clone());
                self.engine.register(&[region]).await.unwrap();
            }
            Order::Unregister(pages, seed) => {
                let region = self.regions.remove(&pages).unwrap();
                self.engine.unregister(&[region]).await.unwrap();
                self.fill(pages, seed);
            }
            Order::Fence(token, seed) => {
                self.engine.fence(token).await.unwrap();
                self.fill(POOL, seed);
            }
            Order::Check(pages, seed) => return self.check(pages, seed),
            Order::CheckNotified(pages) => {
                let notify = self.engine.next_notify().await.unwrap();
                return self.check(pages, notify.message.parse().unwrap());
            }
            Order::ServeMetrics(port) => {
                self.exporter = Some(te_metrics::serve(([127, 0, 0, 1], port)).unwrap());
            }
            Order::Read(name, addrs) => {
                let peer = self.engine.open(&name).await.unwrap();
                let buffer = self.engine.allocate(addrs.len() * self.page, Access::Local);
                let pages = buffer.await.unwrap().into_chunks(self.page).zip(addrs);
                let reads = pages.map(|(page, addr)| Request::read(page, addr));
                peer.submit(reads.collect()).await;
            }
        }
        "ok".to_owned()
    }

    fn fill(&self, pages: Pages, seed: u64) {
        let mut buffer = self.buffer(&pages, Access::Local);
        let mut bytes = vec![0; buffer.len()];
        pattern(seed, buffer.addr(), &mut bytes);
        buffer.copy_in(0, &bytes).unwrap();
    }

    fn check(&self, pages: Pages, seed: u64) -> String {
        let buffer = self.buffer(&pages, Access::Local);
        match check_pattern(seed, buffer.addr(), &buffer.to_vec().unwrap()) {
            Ok(()) => "ok".to_owned(),
            Err(mismatch) => mismatch.to_string(),
        }
    }

    fn buffer(&self, pages: &Pages, access: Access) -> Buffer {
        assert!(pages.end <= ALL.end);
        let start = ptr::with_exposed_provenance_mut(BASE as usize + pages.start * self.page);
        // SAFETY: the pages are in a mapping that is never removed, and never referred to.
        let memory =
            unsafe { Memory::from_raw(NonNull::new(start).unwrap(), pages.len() * self.page) };
        Buffer::new(memory.unwrap(), access)
    }
}
