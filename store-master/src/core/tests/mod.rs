//! The core on a clock that the tests move, with donors that they can stall.

mod disks;
mod donors;
mod events;
mod groups;
mod handover;
mod hits;
mod keeping;
mod pins;
mod placement;
mod policy;
mod puts;
mod random;
mod reads;
mod recovery;
mod repair;
mod replicas;
mod roster;
mod roster_recovery;
mod seals;
mod servers;
mod steps;
mod sweeps;
mod takeover;
mod tenants;
mod upserts;
mod workloads;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use store_protocol::{
    Ack, Call, CallRef, Commit, DonorIdentity, Exists, Extent, Id, Join, Located, Lookup,
    ManifestPage, Orders, Pinning, PutEnd, PutParams, PutStart, Remove, Reply, Roster, Status,
    Synced, ToMaster,
};

use super::ids::CallId;
use super::{Core, Event, Output, SessionId, StoredRoster};
use crate::Config;

const EPOCH: u64 = 1000;
const PAGE: u64 = 4096;
const CLIENT: SessionId = SessionId(1);
const OTHER_CLIENT: SessionId = SessionId(2);
const DONOR: SessionId = SessionId(10);
const OTHER_DONOR: SessionId = SessionId(11);
const THIRD_DONOR: SessionId = SessionId(12);

/// A donor's later connections are this far apart.
const REDIAL: u64 = 100;

struct Rig {
    core: Core,
    now: Duration,
    last_call: u64,
    replies: BTreeMap<u64, Reply>,
    closed: Vec<SessionId>,
    /// Donors that leave their orders unanswered.
    stalled: BTreeSet<SessionId>,
    unanswered: VecDeque<(SessionId, Orders)>,
    obeyed: Vec<(SessionId, Orders)>,
    /// By the donor's first connection.
    manifests: BTreeMap<SessionId, BTreeMap<Id, Commit>>,
    /// The witnesses' copies of the roster, by the same.
    copies: BTreeMap<SessionId, Roster>,
    /// What the master has saved.
    roster: Option<Roster>,
    probed: Vec<DonorIdentity>,
    /// Whether disks sync only when the test says so.
    are_disks_slow: bool,
    /// Whether a save of the roster takes until the test ends it.
    is_roster_slow: bool,
    disk_offer: Option<store_protocol::DiskOffer>,
    is_deposed: bool,
}

fn no_lease() -> Config {
    Config {
        lease: Duration::ZERO,
        ..Config::default()
    }
}

fn offer(donor: SessionId, bytes: u64) -> Join {
    Join {
        donor: donor.0,
        may_testify: true,
        memory: Extent {
            addr: donor.0 << 40,
            len: bytes,
        },
        ..Join::default()
    }
}

fn donors_of(located: &Located) -> Vec<SessionId> {
    located.sites.iter().map(|it| SessionId(it.donor)).collect()
}

fn twice(keys: &[impl AsRef<[u8]>]) -> PutStart {
    PutStart {
        replicas: 2,
        ..put_of(keys, PAGE)
    }
}

fn put_of(keys: &[impl AsRef<[u8]>], len: u64) -> PutStart {
    PutStart {
        keys: keys.iter().collect(),
        lens: vec![len; keys.len()],
        replicas: 1,
        ..PutStart::default()
    }
}

/// A put of a page under each key, with the parameters that `set` makes.
fn put_on(keys: &[impl AsRef<[u8]>], set: impl FnOnce(&mut PutParams)) -> PutStart {
    let mut params = Box::default();
    set(&mut params);
    PutStart {
        params: Some(params),
        ..put_of(keys, PAGE)
    }
}

fn upsert_of(keys: &[&str]) -> PutStart {
    put_on(keys, |params| params.replace = true)
}

fn pinned(keys: &[&str], pinning: Pinning) -> PutStart {
    put_on(keys, |params| params.set_pinning(pinning))
}

fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}{n}")).collect()
}

fn statuses_of(located: &Located) -> Vec<Status> {
    located.objects.iter().map(|it| it.status).collect()
}

impl Rig {
    /// A master that expects no earlier one's donors.
    fn without_donors(mut config: Config) -> Self {
        config.recovery_wait = Duration::ZERO;
        let mut rig = Self::around(Core::new(config, EPOCH, StoredRoster::None, Duration::MAX));
        rig.event(Event::Tick);
        rig
    }

    fn around(core: Core) -> Self {
        Self {
            core,
            now: Duration::ZERO,
            last_call: 0,
            replies: BTreeMap::new(),
            closed: Vec::new(),
            stalled: BTreeSet::new(),
            unanswered: VecDeque::new(),
            obeyed: Vec::new(),
            manifests: BTreeMap::new(),
            copies: BTreeMap::new(),
            roster: None,
            probed: Vec::new(),
            are_disks_slow: false,
            is_roster_slow: false,
            disk_offer: None,
            is_deposed: false,
        }
    }

    fn new(config: Config, pages: u64) -> Self {
        let mut rig = Self::without_donors(config);
        rig.join(offer(DONOR, pages * PAGE));
        rig
    }

    fn join(&mut self, join: Join) {
        let call = self.send(SessionId(join.donor), Call::Join(join));
        self.wait(self.core.config.recovery_wait.saturating_sub(self.now));
        assert!(matches!(self.answer(call), Some(Reply::Joined(_))));
    }

    /// Kills the master and starts another, which no donor has joined yet.
    fn restart(&mut self) {
        let stored = self.roster.clone().map(Box::new);
        let stored = stored.map_or(StoredRoster::None, StoredRoster::Kept);
        let clock = self.core.catalog.ids.epoch() + 1;
        let core = Core::new(no_lease(), clock, stored, Duration::MAX);
        *self = Self {
            manifests: std::mem::take(&mut self.manifests),
            copies: std::mem::take(&mut self.copies),
            roster: self.roster.take(),
            last_call: self.last_call,
            ..Self::around(core)
        };
    }

    /// Has a donor that last obeyed the first master join on a new connection.
    fn rejoin(&mut self, donor: SessionId, pages: u64) -> SessionId {
        self.rejoin_with(offer(donor, pages * PAGE))
    }

    fn rejoin_with(&mut self, offer: Join) -> SessionId {
        let (donor, attempt) = (SessionId(offer.donor), self.last_call + 1);
        let session = SessionId(donor.0 + attempt * REDIAL);
        let copy = self.copies.get(&donor);
        let join = Join {
            seen_epoch: offer.seen_epoch.max(EPOCH),
            attempt,
            revision: copy.map_or(offer.revision, |it| it.revision),
            roster: copy.map(|it| Box::new(it.whole())),
            has_copies: self.manifests.get(&donor).is_some_and(|it| !it.is_empty()),
            ..offer
        };
        self.send(session, Call::Join(join));
        session
    }

    fn event(&mut self, event: Event) {
        let mut is_saving = false;
        for output in self.core.handle(self.now, event) {
            match output {
                Output::Send(session, message) => match message.reply.unwrap() {
                    Reply::Orders(orders) => self.unanswered.push_back((session, *orders)),
                    reply => assert_eq!(self.replies.insert(message.id, reply), None),
                },
                Output::Close(session) => self.closed.push(session),
                Output::Evicted { .. } => {}
                Output::Save(amendment) => {
                    self.roster.get_or_insert_default().apply(*amendment);
                    is_saving = true;
                }
                Output::Probe(donor) => self.probed.push(donor),
                Output::Deposed => self.is_deposed = true,
            }
        }
        if is_saving && !self.is_roster_slow {
            self.event(Event::RosterSaved);
        }
        self.answer_orders();
        if self.core.has_background_work() {
            self.event(Event::Background);
        }
    }

    fn answer_orders(&mut self) {
        let is_awake = |(donor, _): &(SessionId, _)| !self.stalled.contains(donor);
        let next = self.unanswered.iter().position(is_awake);
        if let Some((donor, orders)) = next.and_then(|at| self.unanswered.remove(at)) {
            let first = SessionId(donor.0 % REDIAL);
            let manifest = self.manifests.entry(first).or_default();
            manifest.extend(orders.commits.iter().map(|it| (it.placement, it.clone())));
            let spilled = orders.spills.iter().map(|it| &it.copy);
            manifest.extend(spilled.map(|it| (it.placement, it.clone())));
            manifest.retain(|id, _| !orders.wipe && !orders.forgets.contains(id));
            let ack = Ack {
                page: orders.report.then(|| ManifestPage {
                    copies: manifest.values().cloned().collect(),
                    is_last: true,
                }),
                round: orders.amendment.as_ref().map_or(0, |it| it.revision.serial),
                sequence: orders.sequence,
                sent_at_micros: orders.sent_at_micros,
                disk: self.disk_offer,
            };
            if let Some(amendment) = orders.amendment.clone() {
                let copy = self.copies.entry(first).or_default();
                assert!(copy.is_followed_by(&amendment));
                copy.apply(*amendment);
            }
            let syncs = (orders.sync && !self.are_disks_slow).then_some(orders.sequence);
            self.obeyed.push((donor, orders));
            self.event(Event::Received(donor, ToMaster::one_way(Call::Ack(ack))));
            syncs.into_iter().for_each(|it| self.tell_synced(donor, it));
        }
    }

    fn tell_synced(&mut self, donor: SessionId, sequence: u64) {
        let synced = ToMaster::one_way(Call::Synced(Synced { sequence }));
        self.event(Event::Received(donor, synced));
    }

    fn thaw(&mut self, donor: SessionId) {
        self.stalled.remove(&donor);
        self.answer_orders();
    }

    fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.now += self.core.config.tick();
            self.event(Event::Tick);
        }
    }

    fn send(&mut self, session: SessionId, call: Call) -> CallId {
        self.last_call += 1;
        let id = self.last_call;
        self.event(Event::Received(session, ToMaster::new(id, call)));
        CallId { session, id }
    }

    fn tell(&mut self, verb: fn(CallRef) -> Call, CallId { session, id }: CallId) {
        let message = ToMaster::one_way(verb(CallRef { call: id }));
        self.event(Event::Received(session, message));
    }

    fn answer(&mut self, call: CallId) -> Option<Reply> {
        self.replies.remove(&call.id)
    }

    #[track_caller]
    fn located(&mut self, call: CallId) -> Located {
        match self.answer(call) {
            Some(Reply::Located(located)) => located,
            other => panic!("expected locations, got {other:?}"),
        }
    }

    #[track_caller]
    fn statuses(&mut self, call: CallId) -> Vec<Status> {
        match self.answer(call) {
            Some(Reply::Statuses(it)) => it.statuses().collect(),
            other => panic!("expected statuses, got {other:?}"),
        }
    }

    fn start_put(&mut self, session: SessionId, keys: &[impl AsRef<[u8]>], len: u64) -> CallId {
        self.send(session, Call::PutStart(put_of(keys, len)))
    }

    fn end_put(&mut self, put: CallId, failed: Vec<Id>) -> CallId {
        let end = PutEnd {
            put: put.id,
            failed,
        };
        self.send(put.session, Call::PutEnd(end))
    }

    /// Starts a put, and starts it again as a client does if it is told what it inherits.
    fn send_put(&mut self, session: SessionId, mut start: PutStart) -> CallId {
        let put = self.send(session, Call::PutStart(start.clone()));
        match self.replies.get(&put.id) {
            Some(Reply::Located(it)) if !it.inherited.is_empty() => {
                start.params.as_mut().unwrap().inherited = self.located(put).inherited;
                self.send(session, Call::PutStart(start))
            }
            _ => put,
        }
    }

    #[track_caller]
    fn store_as(&mut self, start: PutStart) -> Located {
        let put = self.send_put(CLIENT, start);
        let located = self.located(put);
        let end = self.end_put(put, Vec::new());
        assert!(self.statuses(end).iter().all(|&it| it == Status::Done));
        located
    }

    /// Stores a page under each key.
    #[track_caller]
    fn store(&mut self, keys: &[impl AsRef<[u8]>]) -> Located {
        self.store_as(put_of(keys, PAGE))
    }

    fn lookup(&mut self, keys: &[impl AsRef<[u8]>]) -> (Located, CallId) {
        let keys = keys.iter().collect();
        let guard = self.send(CLIENT, Call::Lookup(Lookup::of(keys)));
        (self.located(guard), guard)
    }

    fn exists(&mut self, keys: &[&str]) -> Vec<bool> {
        self.ask(Call::Exists, keys)
    }

    fn probe(&mut self, keys: &[&str]) -> Vec<bool> {
        self.ask(Call::Probe, keys)
    }

    fn ask(&mut self, verb: fn(Exists) -> Call, keys: &[&str]) -> Vec<bool> {
        let keys = keys.iter().collect();
        let call = self.send(CLIENT, verb(Exists { keys }));
        let statuses = self.statuses(call);
        statuses.iter().map(|&it| it == Status::Done).collect()
    }

    fn remove(&mut self, keys: &[impl AsRef<[u8]>], force: bool) -> CallId {
        let keys = keys.iter().collect();
        self.send(CLIENT, Call::Remove(Remove { keys, force }))
    }

    /// Starts a put that is answered at once, and gives its statuses.
    #[track_caller]
    fn try_put(&mut self, start: PutStart) -> Vec<Status> {
        let put = self.send(CLIENT, Call::PutStart(start));
        statuses_of(&self.located(put))
    }

    #[track_caller]
    fn try_remove(&mut self, keys: &[&str]) -> Vec<Status> {
        let remove = self.remove(keys, false);
        self.statuses(remove)
    }

    fn version_of(&mut self, key: &str) -> Id {
        let keys = [key].iter().collect();
        let stat = self.send(CLIENT, Call::Stat(Lookup::of(keys)));
        self.located(stat).objects[0].version
    }

    fn is_fenced(&self, donor: SessionId, token: Id) -> bool {
        let mut orders = self.obeyed.iter().filter(|(to, _)| *to == donor);
        orders.any(|(_, it)| it.fences.contains(&token) || it.fence_below > Some(token))
    }
}
