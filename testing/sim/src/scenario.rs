//! What a seed decides before its first step.

use std::time::Duration;

use fastrand::Rng;
use store_master::{Config, Tenant, Watermark};
use store_protocol::ClientInfo;

use crate::world::{Node, ms};

/// A disk of this many blocks never fills.
pub(crate) const AMPLE_BLOCKS: u64 = 256;

pub(crate) const LONGEST_VALUE: u64 = 12;

/// The hosts that have donors. The fourth donor shares the first one's.
const HOSTS: usize = 3;

#[derive(Debug)]
pub(crate) struct Scenario {
    pub(crate) config: Config,
    /// That of all the clients.
    pub(crate) tenant: Tenant,
    pub(crate) keeping: Keeping,
    /// Whether masters now and then start with that lost.
    pub(crate) loses_state: bool,
    pub(crate) weather: Weather,
    pub(crate) donors: usize,
    /// The host of each client. Half of them are on one that has no donor.
    client_hosts: Vec<usize>,
    /// The most that one donor lends.
    pub(crate) capacity: u64,
    /// The size of each donor's disk. A value takes one block.
    pub(crate) disk_blocks: Vec<u64>,
    /// How many times as long as a frame a disk takes.
    pub(crate) disk_slowness: u32,
    /// The copies in one page of a manifest.
    pub(crate) page_copies: usize,
    /// The longest pause between two calls of a task, and between two faults.
    pub(crate) call_gap: Duration,
    pub(crate) fault_gap: Duration,
    /// One in this many frames, transfers and sends has a mishap.
    pub(crate) mishap_odds: u32,
}

/// What outlives a master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keeping {
    /// Only the donors' copies of the roster.
    Nothing,
    RosterFile,
    /// A roster too, and a standby.
    Election,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weather {
    /// Masters are killed and nothing else goes wrong, so no miss has an excuse.
    MasterKills,
    Everything,
}

impl Scenario {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let mut config = Config::default();
        config.lease = ms(pick(rng, [0, 0, 200, 2000]));
        config.reservation = ms(pick(rng, [1000, 2000, 5000]));
        config.donor_timeout = ms(pick(rng, [3000, 5000, 10_000]));
        config.soft_pin_ttl = ms(2000);
        config.evict_soft_pinned = rng.bool();
        config.watermark = (rng.u8(..5) == 0).then(|| Watermark::new(0.8, 0.2));
        config.repair_bytes_per_second = pick(rng, [20_000, 1 << 28]);
        config.disk_grace = config.donor_timeout * pick(rng, [1, 100, 100]);
        config.evict_from_memory = rng.u8(..5) > 0;
        config.evict_from_disk = rng.u8(..5) > 0;
        config.local_first = rng.u8(..5) == 0;
        let tenant: Tenant = pick(rng, ["", "red"]).parse().expect("a valid name");
        config.quotas =
            (rng.u8(..5) == 0).then(|| [(tenant.clone(), pick(rng, [30, 1000]))].into());
        // Now and then so many that not all are witnesses of the roster.
        let most_donors = if rng.u8(..12) == 0 { 11 } else { 4 };
        let (donors, has_disks) = (rng.usize(2..=most_donors), rng.bool());
        let blocks = |_| u64::from(has_disks) * pick(rng, [0, 1, 2, 4, AMPLE_BLOCKS]);
        let disk_blocks = (0..donors).map(blocks).collect();
        let clients = rng.usize(2..=3);
        let host = |_| {
            if rng.bool() {
                host_of(rng.usize(..donors))
            } else {
                HOSTS
            }
        };
        let client_hosts = (0..clients).map(host).collect();
        Self {
            config,
            tenant,
            keeping: match rng.u8(..4) {
                0 => Keeping::Nothing,
                1 => Keeping::RosterFile,
                _ => Keeping::Election,
            },
            loses_state: rng.bool(),
            weather: match rng.u8(..6) {
                0 => Weather::MasterKills,
                _ => Weather::Everything,
            },
            donors,
            client_hosts,
            capacity: pick(rng, [20, 32, if has_disks { 20 } else { 80 }]),
            disk_blocks,
            disk_slowness: pick(rng, [1, 1, 50]),
            page_copies: pick(rng, [1, 2, usize::MAX]),
            call_gap: ms(pick(rng, [300, 800, 2000])),
            fault_gap: ms(pick(rng, [1500, 3000, 6000])),
            mishap_odds: pick(rng, [100, 400, 2000]),
        }
    }

    pub(crate) fn masters(&self) -> usize {
        1 + usize::from(self.keeping == Keeping::Election)
    }

    pub(crate) fn clients(&self) -> usize {
        self.client_hosts.len()
    }

    /// Who `node` says that it is. A client lends nothing.
    pub(crate) fn caller(&self, node: Node) -> ClientInfo {
        match node {
            Node::Client(at) => {
                ClientInfo::new(&self.tenant, format!("host{}:99", self.client_hosts[at]))
            }
            _ => ClientInfo::default(),
        }
    }

    pub(crate) fn shares_host(&self, node: Node, donor: usize) -> bool {
        match node {
            Node::Client(at) => self.client_hosts[at] == host_of(donor),
            Node::Donor(at) => host_of(at) == host_of(donor),
            Node::Master(_) | Node::Registry => false,
        }
    }
}

pub(crate) fn host_of(donor: usize) -> usize {
    donor % HOSTS
}

pub(crate) fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
