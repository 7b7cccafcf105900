//! The master's decisions, with no I/O and no clock.
//!
//! [`Core::handle`] takes an [`Event`] and gives [`Output`]s. The same events at the same times give
//! the same outputs, so nothing here may depend on the order of a hash table. No state lies outside
//! a [`Core`], so several can each serve a range of the keys.
//!
//! | To follow | Start in `handlers/` | It goes on in |
//! |---|---|---|
//! | A put | `put`, `reserve`, `waiting`, `confirm` | `catalog/placement/` |
//! | An exists or a get | `lookup` | `catalog/mod.rs` |
//! | A remove | `remove`, `confirm` | `catalog/mod.rs` |
//! | Eviction | `reserve`, `background` | `catalog/eviction.rs`, `policy/` |
//! | A donor that joins, fails or leaves | `membership`, `handover`, `repair` | `donors/` |
//! | The disk tier | `load`, `offload` | `catalog/spill.rs`, `space/disk.rs` |
//! | A master's restart | `recovery`, `roster/` | `catalog/manifest.rs`, `roster/` |
//!
//! The modules are layers. Each imports only those before it, and only the last knows the `Core`:
//!
//! 1. `ids`, `tables`, `space` and `objects`: names, collections, allocators, and the index.
//! 2. `policy`: what each object is worth. `prompts`: which keys belong together.
//! 3. `donors`: each donor's state and its stream of orders.
//! 4. `catalog`: keeps all those in step as it places, evicts and spills.
//! 5. `inflight`, `roster`, `clients` and `meter`: work under way, and the master's records.
//! 6. `handlers`: a file for each kind of call or of background work.

#![allow(unreachable_pub, reason = "public only to the simulation")]

mod catalog;
mod clients;
mod donors;
mod handlers;
mod ids;
mod inflight;
mod meter;
mod objects;
mod policy;
mod prompts;
mod roster;
mod space;
mod tables;
#[cfg(test)]
mod tests;

use std::time::Duration;

use hashbrown::HashMap;
use store_protocol::{Amendment, DonorIdentity, FromMaster, Id, ToMaster};
use te_metrics::store::MasterCounters;

use self::catalog::Catalog;
use self::clients::{ClientState, Heartbeats};
pub(crate) use self::handlers::{ChangePage, Cursor};
pub use self::handlers::{Segment, Stat};
pub use self::ids::SessionId;
use self::ids::{Ids, Slot};
use self::inflight::{
    Barriers, Expiring, Fetches, Handovers, Loads, Puts, Recovery, Repairs, Tasks,
};
use self::meter::Meter;
use self::objects::TenantId;
pub(crate) use self::objects::{Change, Medium};
use self::prompts::Prompts;
use self::roster::RosterState;
pub use self::roster::StoredRoster;
use crate::{Config, Quotas};

/// The whole state of a master.
pub struct Core {
    config: Config,
    /// The time of the event in hand, since the master started.
    now: Duration,
    catalog: Catalog,
    clients: HashMap<SessionId, ClientState>,
    prompts: Prompts,
    guards: Expiring<Vec<Slot>>,
    puts: Puts,
    loads: Loads,
    barriers: Barriers,
    heartbeats: Heartbeats,
    counters: MasterCounters,
    meter: Meter,
    /// When the master started or last lost a donor, after which donors are likely to join.
    lost_donor_at: Duration,
    leads_until: Duration,
    is_deposed: bool,
    /// Present until the index is as whole as it is going to get.
    recovery: Option<Recovery>,
    roster: RosterState,
    /// The latest era in which a donor went away that has since begun to report.
    latest_return: Id,
    fetches: Fetches,
    repairs: Repairs,
    handovers: Handovers,
    tasks: Tasks,
    /// How far the index has been cleared of expelled donors, if there are any.
    purged_to: Option<u32>,
    /// Whether it is evicting down from the watermark, and the tenants that it is bringing down to
    /// their quotas.
    is_trimming: bool,
    overdrawn: Vec<TenantId>,
    outputs: Vec<Output>,
}

/// Something that happened.
#[derive(Debug)]
pub enum Event {
    /// A frame has arrived.
    Received(SessionId, ToMaster),
    /// A connection has ended.
    Closed(SessionId),
    /// [`Core::tick`] has passed.
    Tick,
    /// There is time for a step of its [background work](Core::has_background_work).
    Background,
    /// The leader's lease was renewed.
    Leads {
        /// No other master can serve before then.
        until: Duration,
    },
    /// The last [`Output::Save`] is durable.
    RosterSaved,
    /// An [`Output::Probe`] has found that nothing listens at this donor's address.
    Refused(DonorIdentity),
    /// These replace the quotas of a master that has quotas.
    Quotas(Quotas),
}

/// Something to do, in the order given.
#[derive(Debug, PartialEq, Eq)]
pub enum Output {
    /// Send a frame.
    Send(SessionId, FromMaster),
    /// Close a connection.
    Close(SessionId),
    /// Count evictions.
    Evicted {
        /// How many objects have gone. None, if only further copies have.
        objects: u64,
        /// The sum of their lengths.
        bytes: u64,
    },
    /// Make this durable, unless another master has taken over, and then say so.
    Save(Box<Amendment>),
    /// Connect to this donor's address, and say so if that is refused.
    Probe(DonorIdentity),
    /// The leader's lease has run out, and this core does nothing any more.
    Deposed,
}

impl Core {
    /// A master with an empty index. `clock_micros` should be above every earlier master's, and
    /// `leads_until` is [`Duration::MAX`] where there is no election.
    pub fn new(
        config: Config,
        clock_micros: u64,
        stored: StoredRoster,
        leads_until: Duration,
    ) -> Self {
        let predecessor = match &stored {
            StoredRoster::Kept(roster) => Some(roster.revision.epoch),
            StoredRoster::None | StoredRoster::Blank => None,
        };
        let ids = Ids::new(clock_micros, predecessor);
        let epoch = ids.epoch();
        Self {
            now: Duration::ZERO,
            catalog: Catalog::new(&config, clock_micros, ids),
            clients: HashMap::new(),
            prompts: Prompts::default(),
            guards: Expiring::new(config.guard),
            puts: Puts::new(config.reservation),
            loads: Loads::default(),
            barriers: Barriers::default(),
            heartbeats: Heartbeats::default(),
            counters: MasterCounters::default(),
            meter: Meter::new(),
            lost_donor_at: Duration::ZERO,
            leads_until,
            is_deposed: false,
            recovery: Some(Recovery::default()),
            roster: RosterState::new(stored, epoch),
            latest_return: Id::default(),
            fetches: Fetches::default(),
            repairs: Repairs::default(),
            handovers: Handovers::default(),
            tasks: Tasks::new(config.tasks, clock_micros),
            purged_to: None,
            is_trimming: false,
            overdrawn: Vec::new(),
            outputs: Vec::new(),
            config,
        }
    }

    /// How often it needs an [`Event::Tick`].
    pub fn tick(&self) -> Duration {
        self.config.tick()
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Core")
            .field("usage", &self.usage())
            .finish_non_exhaustive()
    }
}
