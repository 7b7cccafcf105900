//! The service around the real core: joining, fencing, fetching, spilling and leaving.

use std::mem;
use std::time::Duration;

use store_donor::simulation::{Core, Effects, PendingSpill};
use store_protocol::{
    Call, Commit, Extent, Fetched, Id, Join, Leave, ManifestPage, Orders, Prepare, Reply, Synced,
    micros,
};

use crate::engine::{BASE, Motion, SEALS_BASE, TransferId, places};
use crate::network::{ConnectionId, Frame};
use crate::scenario::{host_of, pick};
use crate::world::{Input, Node, World, ms};
use crate::{Checked, Safeguard, Seen};

const REDIAL_PAUSE: Duration = ms(100);
const WATCH_PERIOD: Duration = ms(500);
const LEAVE_TIMEOUT: Duration = ms(2000);

const JOIN_CALL: u64 = 1;
const LEAVE_CALL: u64 = 2;

#[derive(Default)]
pub(crate) struct Donor {
    pub(crate) id: u64,
    pub(crate) core: Core,
    connection: Option<ConnectionId>,
    heard_at: Duration,
    joins: u32,
    is_joined: bool,
    /// What is left of orders whose fences take a while. Nothing else is read meanwhile.
    effects: Option<Effects>,
    /// What the core has reported on this connection, and is kept for later pages.
    unreported: Vec<Commit>,
    fetches: Vec<TransferId>,
    /// Until when it may hand its copies over, once it is to leave.
    leaves_at: Option<Duration>,
}

#[derive(Debug)]
pub(crate) enum DonorEvent {
    Dial,
    Watch,
    Resume,
    Written,
    /// A sync that the orders with this sequence number asked for on this connection has ended.
    Synced(Option<ConnectionId>, u64, Vec<Id>),
    Loaded(Id),
    Leave,
    GiveUpLeaving,
}

impl Donor {
    /// Cuts a page short, so that a manifest of a few copies arrives in parts as a large one does.
    fn shorten(&mut self, page: &mut ManifestPage, copies: usize) {
        self.unreported.append(&mut page.copies);
        let copies = copies.min(self.unreported.len());
        page.copies.extend(self.unreported.drain(..copies));
        page.is_last &= self.unreported.is_empty();
    }
}

fn address_of(at: usize) -> String {
    format!("host{}:{at}", host_of(at))
}

impl World {
    pub(crate) fn start_donor(&mut self, at: usize) {
        let contents = self.open_disk(at);
        self.donors[at] = Donor {
            id: contents.donor,
            core: Core::from_disk(contents),
            ..Donor::default()
        };
        let engine = &mut self.engines[at];
        if engine.incarnation == 0 {
            engine.incarnation = self.oracle.step;
        }
        let capacity = self.scenario.capacity as usize;
        engine.memory = vec![None; self.rng.usize(capacity * 2 / 3..=capacity)];
        // So few that each is soon used again, and that some puts get none.
        engine.seals = vec![0; pick(&mut self.rng, [0, 1, 3, 16, 16, 16])];
        self.remind_donor(at, Duration::ZERO, DonorEvent::Dial);
        self.remind_donor(at, WATCH_PERIOD, DonorEvent::Watch);
    }

    pub(crate) fn donor_at(&self, address: &str) -> usize {
        let mut donors = 0..self.donors.len();
        donors
            .find(|&at| address_of(at) == address)
            .expect("a donor's address")
    }

    pub(crate) fn ask_to_leave(&mut self, at: usize) {
        if self.process(Node::Donor(at)).is_up {
            self.remind_donor(at, Duration::ZERO, DonorEvent::Leave);
        }
    }

    /// What a donor's manifest lists, in memory and on disk.
    pub(crate) fn listed_copies(&self, at: usize) -> impl Iterator<Item = Id> {
        let in_memory = self.engines[at].listed.keys();
        in_memory.chain(self.disks[at].listed.keys()).copied()
    }

    /// Stops the fetches and loads of a donor that has died or lost its master.
    pub(crate) fn end_fetches(&mut self, at: usize) {
        self.disks[at].loads.clear();
        for fetch in mem::take(&mut self.donors[at].fetches) {
            self.engines.transfers[fetch].has_ended = true;
        }
    }

    pub(crate) fn donor_takes(&mut self, at: usize, input: Input) -> Checked {
        self.apply_effects(at)?;
        match input {
            Input::Readable(connection) => match self.receive(Node::Donor(at), connection) {
                Some(Frame::Reply(message)) => return self.donor_hears(at, message.reply),
                Some(_) => self.lose_master(at),
                None => {}
            },
            Input::TransferEnded(fetch) => self.end_fetch(at, fetch),
            Input::Donor(DonorEvent::Dial) => {
                self.donors[at].connection = self.dial(Node::Donor(at));
                self.donors[at].heard_at = self.now;
                if self.donors[at].connection.is_none() {
                    self.remind_donor(at, REDIAL_PAUSE, DonorEvent::Dial);
                }
            }
            Input::Donor(DonorEvent::Watch) => self.watch_master(at),
            Input::Donor(DonorEvent::Resume) => {}
            Input::Donor(DonorEvent::Written) => self.end_write(at),
            Input::Donor(DonorEvent::Synced(connection, sequence, forgotten)) => {
                self.end_sync(at, &forgotten);
                if self.donors[at].connection == connection {
                    self.donor_calls(at, 0, Call::Synced(Synced { sequence }));
                }
            }
            Input::Donor(DonorEvent::Loaded(load)) => return self.end_load(at, load),
            Input::Donor(DonorEvent::Leave) => self.leave(at),
            Input::Donor(DonorEvent::GiveUpLeaving) => self.withdraw(at, None),
            other => unreachable!("{other:?} for a donor"),
        }
        Ok(())
    }

    fn donor_hears(&mut self, at: usize, reply: Option<Reply>) -> Checked {
        let donor = &mut self.donors[at];
        donor.heard_at = self.now;
        match reply {
            Some(Reply::Welcome(_)) => self.join(at),
            Some(Reply::Orders(orders)) => return self.obey(at, *orders),
            Some(Reply::Joined(joined)) => {
                donor.core.joined(joined);
                self.coverage[Seen::DonorRejoined] += u64::from(donor.joins > 0);
                (donor.joins, donor.is_joined) = (donor.joins + 1, true);
                self.announce_leave(at);
            }
            Some(Reply::Left(left)) => {
                self.coverage.count(Seen::DonorLeft);
                self.withdraw(at, Some(left.fence_below));
            }
            _ => self.lose_master(at),
        }
        Ok(())
    }

    fn join(&mut self, at: usize) {
        let (donor, engine) = (&mut self.donors[at], &self.engines[at]);
        let offer = Join {
            donor: donor.id,
            address: address_of(at),
            name: at.to_string(),
            incarnation: engine.incarnation,
            memory: Extent {
                addr: BASE,
                len: engine.memory.len() as u64,
            },
            seals: Extent {
                addr: SEALS_BASE,
                len: engine.seals.len() as u64,
            },
            disk_bytes: self.disks[at].bytes(),
            ..Join::default()
        };
        donor.unreported.clear();
        let mut join = donor.core.join(self.now, offer);
        join.seen_epoch = join.seen_epoch.max(engine.floor.epoch);
        join.roster.take_if(|_| !self.has(Safeguard::Witnesses));
        self.donor_calls(at, JOIN_CALL, Call::Join(join));
        self.announce_leave(at);
    }

    fn obey(&mut self, at: usize, orders: Orders) -> Checked {
        if orders.fence_below.is_some() {
            self.fence(at, orders.fence_below, Vec::new());
            self.await_pulls(at)?;
            self.take_seals(at)?;
        }
        let mut prepared = Vec::from_iter(self.prepared_copies(at));
        for copy in orders.prepares.iter().flat_map(Prepare::commits) {
            self.oracle.told_of(&copy)?;
            prepared.push(copy);
        }
        let (wipe, commits, forgets) =
            (orders.wipe, orders.commits.clone(), orders.forgets.clone());
        let guard = self.scenario.config.guard;
        let Ok(effects) = self.donors[at].core.obey(self.now, guard, orders) else {
            self.coverage.count(Seen::OrdersRefused);
            self.lose_master(at);
            return Ok(());
        };

        if wipe {
            let listed: Vec<_> = self.listed_copies(at).collect();
            self.coverage[Seen::DonorWiped] += u64::from(!listed.is_empty());
            listed.into_iter().for_each(|it| self.unlist(at, it));
        }
        prepared.retain(|it| !forgets.contains(&it.placement));
        self.follow_prepared(at, prepared)?;
        commits.iter().try_for_each(|it| self.list(at, it))?;
        forgets.iter().for_each(|&it| self.unlist(at, it));
        for PendingSpill { copy, .. } in &effects.spills {
            if !forgets.contains(&copy.placement) {
                self.disks[at].list(copy)?;
            }
        }
        let usage = self.donors[at].core.usage();
        assert_eq!(usage.copies, self.held_copies(at).count());
        self.donors[at].effects = Some(effects);

        if self.mishap(1) {
            let stall = self.stall(Node::Donor(at));
            self.remind_donor(at, stall, DonorEvent::Resume);
            return Ok(());
        }
        self.apply_effects(at)
    }

    fn unlist(&mut self, at: usize, placement: Id) {
        self.engines[at].listed.remove(&placement);
        self.disks[at].forget(placement);
        self.oracle.unlisted(placement);
    }

    fn apply_effects(&mut self, at: usize) -> Checked {
        let Some(mut effects) = self.donors[at].effects.take() else {
            return Ok(());
        };
        self.disks[at].unwritten.extend(effects.unwritten);
        for spill in effects.spills {
            self.spill(at, spill)?;
        }
        self.fence(at, None, effects.fences);
        self.await_pulls(at)?;
        let seals = &mut self.engines[at].seals;
        if effects.clears_all_seals {
            seals.fill(0);
        }
        for seal in effects.cleared_seals {
            seals[seal as usize] = 0;
        }
        if let Some(page) = &mut effects.ack.page {
            self.donors[at].shorten(page, self.scenario.page_copies);
            self.coverage[Seen::CopyReported] += page.copies.len() as u64;
            self.coverage[Seen::ManifestContinued] += u64::from(!page.is_last);
            if let Some(connection) = self.donors[at].connection
                && self.mishap(6)
            {
                self.coverage.count(Seen::ManifestCutShort);
                self.sever(connection);
            }
        }
        if effects.syncs {
            self.start_sync(at, self.donors[at].connection, effects.ack.sequence);
        }
        self.donor_calls(at, 0, Call::Ack(effects.ack));
        for fetch in effects.fetches {
            let from = places(&fetch.from, fetch.len);
            let motion = Motion::Fetch {
                engine: at,
                into: places(&fetch.into, fetch.len),
            };
            let id = self.launch(
                Node::Donor(at),
                &fetch.source,
                fetch.placement,
                from,
                motion,
            );
            self.donors[at].fetches.push(id);
        }
        for load in effects.loads {
            self.start_load(at, load);
        }
        self.report_unwritten(at);
        // Its buffer has no limit, so there is nothing to wait for.
        if let Some(flush) = effects.flush {
            let fetched = Fetched {
                landed: vec![flush],
                ..Fetched::default()
            };
            self.donor_calls(at, 0, Call::Fetched(fetched));
        }
        Ok(())
    }

    fn fence(&mut self, at: usize, floor: Option<Id>, tokens: Vec<Id>) {
        if self.has(Safeguard::Fence) {
            let engine = &mut self.engines[at];
            engine.floor = engine.floor.max(floor.unwrap_or_default());
            engine.fenced.extend(tokens);
        }
    }

    fn end_fetch(&mut self, at: usize, id: TransferId) {
        let fetch = &mut self.engines.transfers[id];
        if mem::replace(&mut fetch.has_ended, true) {
            return;
        }
        let mut fetched = Fetched::default();
        if fetch.has_landed() {
            self.coverage.count(Seen::CopyFetched);
            fetched.landed.push(fetch.placement);
        } else {
            self.coverage.count(Seen::FetchFailed);
            fetched.failed.push(fetch.placement);
        }
        self.donor_calls(at, 0, Call::Fetched(fetched));
    }

    fn watch_master(&mut self, at: usize) {
        self.remind_donor(at, WATCH_PERIOD, DonorEvent::Watch);
        let donor = &self.donors[at];
        if let Some(connection) = donor.connection
            && (self.now > donor.heard_at + self.scenario.config.guard
                || self.sees_successor(Node::Donor(at), self.network.term_of(connection)))
        {
            self.lose_master(at);
        }
    }

    fn lose_master(&mut self, at: usize) {
        self.trace(format_args!("Donor({at}) gives its master up"));
        if let Some(connection) = self.donors[at].connection.take() {
            self.close(Node::Donor(at), connection);
        }
        self.end_fetches(at);
        let listed: Vec<_> = self.held_copies(at).collect();
        let is_listed = |placement| listed.contains(&placement);
        self.oracle.keep_copies(self.donors[at].id, is_listed);
        self.donors[at].is_joined = false;
        self.remind_donor(at, REDIAL_PAUSE, DonorEvent::Dial);
    }

    fn leave(&mut self, at: usize) {
        if self.donors[at].leaves_at.is_none() {
            let hand_over = ms(pick(&mut self.rng, [0, 10, 3000]));
            self.donors[at].leaves_at = Some(self.now + hand_over);
            self.remind_donor(at, hand_over + LEAVE_TIMEOUT, DonorEvent::GiveUpLeaving);
            self.announce_leave(at);
        }
    }

    /// Once it has joined, or else once there is no time left to hand over.
    fn announce_leave(&mut self, at: usize) {
        let donor = &self.donors[at];
        if let Some(left) = donor.leaves_at.map(|it| it.saturating_sub(self.now))
            && (donor.is_joined || left.is_zero())
        {
            self.donors[at].core.resign();
            let hand_over_micros = micros(left);
            self.donor_calls(
                at,
                LEAVE_CALL,
                Call::Leave(Leave {
                    hand_over_micros,
                    lingers: false,
                }),
            );
        }
    }

    /// A donor that the master let go lends the same addresses of the same engine again.
    fn withdraw(&mut self, at: usize, floor: Option<Id>) {
        self.trace(format_args!("Donor({at}) withdraws"));
        self.end_fetches(at);
        self.close_disk(at);
        self.fence(at, floor, Vec::new());
        let engine = &mut self.engines[at];
        engine.take_memory_back();
        if floor.is_none() {
            engine.crash();
        }
        let guarded_for = self.donors[at].core.guarded_for(self.now);
        self.exit(Node::Donor(at), guarded_for);
    }

    pub(crate) fn donor_calls(&mut self, at: usize, id: u64, call: Call) {
        if let Some(connection) = self.donors[at].connection {
            self.call(connection, id, call);
        }
    }

    pub(crate) fn remind_donor(&mut self, at: usize, delay: Duration, event: DonorEvent) {
        self.tell(Node::Donor(at), delay, Input::Donor(event));
    }
}
