//! The master's decisions, with no I/O and no clock.
//!
//! The same events at the same times give the same outputs, so nothing here may depend on the
//! order of a hash table.

#![allow(unreachable_pub, reason = "public only to the simulation")]

mod allocator;
mod barriers;
mod catalog;
mod census;
mod changes;
mod chores;
mod clients;
mod contests;
mod disk;
mod donor;
mod donors;
mod eviction;
mod fetches;
mod groups;
mod handover;
mod hashes;
mod holds;
mod hosts;
mod ids;
mod index;
mod inheritance;
mod list;
mod loads;
mod membership;
mod meter;
mod movable;
mod offload;
mod pins;
mod placement;
mod policy;
mod pool;
mod puts;
mod quotas;
mod ranks;
mod reads;
mod recovery;
mod removes;
mod repair;
mod replicas;
mod reports;
mod requests;
mod resize;
mod roster;
mod spills;
mod stream;
mod subscription;
mod successors;
mod tasks;
mod tenants;
#[cfg(test)]
mod tests;
mod writes;

use std::time::Duration;

use hashbrown::HashMap;
use store_protocol::{
    Amendment, Call, DonorIdentity, FromMaster, Id, Keys, Reason, Reply, ToMaster,
};
use te_metrics::store::{MasterCall, MasterCounters};

use self::barriers::{Barriers, Continuation};
use self::catalog::Catalog;
use self::census::Census;
pub(crate) use self::changes::{Change, Medium};
use self::clients::Client;
use self::donors::DonorId;
use self::fetches::Fetches;
use self::handover::Handovers;
use self::holds::Holds;
use self::ids::Ids;
use self::index::Slot;
use self::loads::Loads;
use self::meter::Meter;
use self::puts::Puts;
use self::reads::Patience;
use self::recovery::Recovery;
use self::repair::Repairs;
use self::requests::Prompts;
use self::roster::Registrar;
pub use self::roster::StoredRoster;
pub(crate) use self::subscription::{ChangePage, Cursor};
use self::tasks::Tasks;
use self::tenants::TenantId;
use crate::{Config, Quotas};

/// The whole state of a master.
pub struct Core {
    config: Config,
    /// The time of the event in hand, since the master started.
    now: Duration,
    ids: Ids,
    catalog: Catalog,
    clients: HashMap<SessionId, Client>,
    prompts: Prompts,
    guards: Holds<Vec<Slot>>,
    puts: Puts,
    loads: Loads,
    barriers: Barriers,
    census: Census,
    tally: MasterCounters,
    meter: Meter,
    /// When the master started or last lost a donor, after which donors are likely to join.
    lost_donor_at: Duration,
    leads_until: Duration,
    is_deposed: bool,
    /// Present until the index is as whole as it is going to get.
    recovery: Option<Recovery>,
    registrar: Registrar,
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

/// Names a connection. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// Something that happened.
#[derive(Debug)]
pub enum Event {
    /// A frame has arrived.
    Received(SessionId, ToMaster),
    /// A connection has ended.
    Closed(SessionId),
    /// [`Core::tick`] has passed.
    Tick,
    /// There is time for one of its [chores](Core::has_chores).
    Chore,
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

/// Names a call, and the guard or reservation that it took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CallId {
    session: SessionId,
    id: u64,
}

impl CallId {
    /// Another call of the same connection.
    fn sibling(self, id: u64) -> Self {
        Self { id, ..self }
    }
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
        Self {
            now: Duration::ZERO,
            catalog: Catalog::new(&config, clock_micros),
            clients: HashMap::new(),
            prompts: Prompts::default(),
            guards: Holds::new(config.guard),
            puts: Puts::new(config.reservation),
            loads: Loads::default(),
            barriers: Barriers::default(),
            census: Census::default(),
            tally: MasterCounters::default(),
            meter: Meter::new(),
            lost_donor_at: Duration::ZERO,
            leads_until,
            is_deposed: false,
            recovery: Some(Recovery::default()),
            registrar: Registrar::new(stored, ids.epoch()),
            latest_return: Id::default(),
            ids,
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

    /// Takes an event. `now` counts from the master's start and never goes back.
    pub fn handle(&mut self, now: Duration, event: Event) -> impl Iterator<Item = Output> {
        self.now = now;
        if let Event::Leads { until } = event {
            self.leads_until = self.leads_until.max(until);
        }
        if !self.is_deposed {
            self.is_deposed = now >= self.leads_until;
            match self.is_deposed {
                true => self.outputs.push(Output::Deposed),
                false => self.lead(event),
            }
        }
        self.outputs.drain(..)
    }

    fn lead(&mut self, event: Event) {
        let evicted_before = self.catalog.evicted;
        match event {
            Event::Received(session, message) => {
                if let Some(ToMaster { id, call }) = self.hold(session, message) {
                    self.dispatch(CallId { session, id }, call);
                }
            }
            Event::Closed(session) => self.close(session),
            Event::Tick => self.run_timers(),
            Event::Chore => {
                self.do_chore();
                self.resume_puts();
            }
            Event::Leads { .. } => {}
            Event::Quotas(quotas) => self.catalog.tenants.set_quotas(&quotas),
            Event::RosterSaved => self.end_save(),
            Event::Refused(donor) => self.note_death(&donor),
        }
        self.end_recovery_if_due();
        self.end_handovers_if_due();
        self.advance_roster();
        self.catalog.announce();

        self.catalog
            .donors
            .take_orders(self.now, |session, orders| {
                let message = FromMaster::new(0, Reply::Orders(orders));
                self.outputs.push(Output::Send(session, message));
            });
        self.tally
            .count_spills(std::mem::take(&mut self.catalog.spilled_bytes));
        let evicted = self.catalog.evicted;
        if evicted != evicted_before {
            self.tally
                .count_shortages(evicted.rooms - evicted_before.rooms, 0);
            self.outputs.push(Output::Evicted {
                objects: evicted.objects - evicted_before.objects,
                bytes: evicted.bytes - evicted_before.bytes,
            });
        }
    }

    fn close(&mut self, session: SessionId) {
        if let Some(recovery) = &mut self.recovery {
            recovery.forget(session);
        }
        // Its guards stay: a reader that lost the master may still be reading.
        self.revoke_puts_of(session);
        self.loads.forget(session);
        self.census.forget(session);
        self.forget_client(session);
        if let Some(donor) = self.catalog.donors.of_session(session) {
            self.disconnect(donor, "its connection closed");
        }
        self.resume_puts();
    }

    fn run_timers(&mut self) {
        self.catalog.expire_leases_and_pins(self.now);
        self.expire_guards();
        self.expire_reservations();
        self.catalog.donors.retry_moves();
        self.call_the_roll();
        self.run_roster_timers();
        self.earn_repair_credit();
        self.tasks.tick(self.now);
        self.watch_the_limits();
        let oldest = self.now.saturating_sub(self.config.donor_timeout);
        self.census.forget_older_than(oldest);
        self.catalog.measure();
        self.meter
            .sample_if_due(self.now, self.catalog.policy.shadow_misses());
        self.dismiss_waiters();
        self.resume_all_puts();
    }

    fn dispatch(&mut self, call: CallId, body: Option<Call>) {
        if body
            .as_ref()
            .and_then(keys_of)
            .is_some_and(|keys| !keys.fit_one_call())
        {
            return self.refuse(
                call,
                Reason::OverLimit,
                "too many keys; use smaller batches",
            );
        }
        // The arms that return cannot have made room for a waiting put.
        match body {
            Some(Call::Exists(exists)) => return self.exists(call, &exists.keys),
            Some(Call::Lookup(lookup)) => return self.lookup(call, &lookup, Patience::None),
            Some(Call::AwaitLookup(lookup)) => {
                return self.lookup(call, &lookup, Patience::Since(self.now));
            }
            Some(Call::Probe(probe)) => return self.probe(call, &probe.keys),
            Some(Call::LeadingHits(run)) => return self.leading_hits(call, &run.keys),
            Some(Call::Stat(stat)) => return self.stat(call, &stat.keys),
            Some(Call::PutStart(start)) => return self.start_put(call, start, false),
            Some(Call::Usage(_)) => return self.reply(call, Reply::Usage(self.usage())),
            Some(Call::Ping(_)) => return self.pong(call),
            Some(Call::Report(_)) => return self.reply(call, Reply::Report(self.report().into())),
            Some(Call::Heartbeat(it)) => {
                self.tally.count(MasterCall::Heartbeat, 1, 0);
                return self.census.hear(call.session, it, self.now);
            }
            Some(Call::Renew(hold)) => {
                self.guards.renew(call.sibling(hold.call), self.now);
                return self.puts.renew(call.sibling(hold.call), self.now);
            }
            Some(Call::StartTask(start)) => return self.start_task(call, start),
            Some(Call::QueryTask(query)) => return self.report_task(call, query.id),
            Some(Call::WithdrawDisk(_)) => return self.withdraw_disk(call),
            Some(Call::Release(hold)) => {
                self.release_guard(call.sibling(hold.call));
                self.loads.stop_waiting(call.sibling(hold.call));
                self.revoke_put(call.sibling(hold.call));
            }
            Some(Call::PutEnd(end)) => self.end_put(call, end),
            Some(Call::Remove(remove)) => self.remove(call, &remove),
            Some(Call::ClearReplicas(clear)) => self.clear_replicas(call, &clear),
            Some(Call::Sweep(sweep)) => self.sweep(call, sweep),
            Some(Call::Join(join)) => self.join(call, join),
            Some(Call::Ack(ack)) => self.acknowledge(call.session, ack),
            Some(Call::Synced(synced)) => return self.synced(call.session, synced),
            Some(Call::Fetched(fetched)) => self.fetched(call.session, fetched),
            Some(Call::Leave(leave)) => self.leave(call, leave),
            Some(Call::Hello(_)) => self.refuse(call, Reason::Malformed, "a second hello"),
            None => {
                let detail = "the master does not know this call; upgrade the master";
                self.refuse(call, Reason::UnknownCall, detail);
            }
        }
        self.resume_lookups();
        self.resume_puts();
    }

    /// Runs `sequel` once `donors` have carried out every order given to them so far, or are gone.
    fn after_orders(&mut self, donors: impl IntoIterator<Item = DonorId>, sequel: Continuation) {
        self.after_syncs(donors, [], sequel);
    }

    /// The same, where `syncing` must have made the forgets on their disks durable too.
    fn after_syncs(
        &mut self,
        donors: impl IntoIterator<Item = DonorId>,
        syncing: impl IntoIterator<Item = DonorId>,
        sequel: Continuation,
    ) {
        let known = &mut self.catalog.donors;
        if let Some(sequel) = self.barriers.raise(known, donors, syncing, sequel) {
            self.run(sequel);
        }
    }

    /// Tells barriers that one of their donors has answered or is gone.
    fn pass(&mut self, barriers: Vec<barriers::BarrierId>) {
        for barrier in barriers {
            if let Some(sequel) = self.barriers.pass(barrier) {
                self.run(sequel);
            }
        }
    }

    fn run(&mut self, sequel: Continuation) {
        match sequel {
            Continuation::Reply(call, reply) => self.reply(call, reply),
            Continuation::Announce(put) => self.announce_put(put),
            Continuation::Confirm(write, round) => self.acknowledge_write(*write, round),
            Continuation::Publish(call, items, replaces) => {
                self.publish_put(call, &items, replaces)
            }
            Continuation::Enrol(join) => self.enrol(join),
            Continuation::Introduce(join, round) => self.introduce(join, round),
            Continuation::Admit(join, round) => self.admit(join, round),
            Continuation::Offload(slot, origin) => self.end_offload(slot, origin),
            Continuation::Listed(task, target) => self.confirm_target(task, target),
            Continuation::HandedOver(leave) => self.confirm_handover(leave),
        }
    }

    fn reply(&mut self, call: CallId, reply: Reply) {
        if call.id != 0 {
            let message = FromMaster::new(call.id, reply);
            self.outputs.push(Output::Send(call.session, message));
        }
    }

    fn refuse(&mut self, call: CallId, reason: Reason, detail: &str) {
        self.reply(call, Reply::refusal(reason, detail));
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Core")
            .field("usage", &self.usage())
            .finish_non_exhaustive()
    }
}

fn keys_of(call: &Call) -> Option<&Keys> {
    match call {
        Call::Exists(it) | Call::Probe(it) | Call::LeadingHits(it) => Some(&it.keys),
        Call::Lookup(it) | Call::AwaitLookup(it) | Call::Stat(it) => Some(&it.keys),
        Call::PutStart(start) => Some(&start.keys),
        Call::Remove(remove) => Some(&remove.keys),
        Call::ClearReplicas(clear) => Some(&clear.keys),
        _ => None,
    }
}
