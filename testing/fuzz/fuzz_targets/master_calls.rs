//! Calls of clients and donors, sensible or not, into the master's core.

#![cfg_attr(fuzzing, no_main)]

use std::{collections::BTreeMap, time::Duration};

use arbitrary::Arbitrary;
use kvferry_fuzz::{Number, fuzz_target};
use prost::Message;
use store_master::{
    Config,
    simulation::{Core, Event, Output, SessionId, StoredRoster},
};
use store_protocol::*;

const EPOCH: u64 = 100;
const PEERS: u8 = 4;

type Params = (bool, u8, Option<Number>, Option<Vec<u8>>);

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Call {
        peer: u8,
        id: u8,
        ask: Ask,
    },
    Frame {
        peer: u8,
        bytes: &'a [u8],
    },
    /// Acknowledges the orders that the peer has been sent, and reports these copies if asked.
    Obey {
        peer: u8,
        copies: Vec<Held>,
        /// Whether it also reports all that was ever spilled to this peer.
        keeps_disk: bool,
        /// The bytes and objects that its disk now takes.
        resize: Option<(Number, Option<u8>)>,
    },
    /// Ends the loads that the peer has begun, and may say that one of its spills has failed.
    EndLoads {
        peer: u8,
        have_landed: bool,
        unwritten: Option<u8>,
    },
    Close {
        peer: u8,
    },
    Wait {
        tenths: u8,
    },
    Background,
    RosterSaved,
}

/// Keys and names are single bytes, so that calls meet each other's objects.
#[derive(Arbitrary, Debug)]
enum Ask {
    Join {
        donor: u8,
        memory: (Number, Number),
        seen_epoch: Number,
        guarded_micros: Number,
        attempt: Number,
        disk: Option<(Number, Number, bool)>,
    },
    Leave(Number),
    PutStart {
        values: Vec<(u8, Number)>,
        replicas: u8,
        params: Option<Params>,
    },
    PutEnd(u8, Vec<Number>),
    Exists(Vec<u8>),
    LeadingHits(Vec<u8>),
    Lookup(Vec<u8>),
    AwaitLookup(Vec<u8>),
    Remove(Vec<u8>, bool),
    Renew(u8),
    Release(u8),
    Sweep(Number, bool, bool, bool),
    Fetched(Vec<Number>, Vec<Number>, Vec<Held>),
    Usage,
    ClearReplicas(Vec<u8>, u8),
    StartTask {
        key: u8,
        targets: Vec<u8>,
        source: Option<u8>,
    },
    QueryTask(Number),
    WithdrawDisk,
    Publish(u8),
    Sealed(u8),
}

/// An entry of a donor's manifest.
#[derive(Arbitrary, Debug)]
struct Held {
    key: u8,
    placement: (Number, Number),
    version: (Number, Number),
    len: Number,
    extents: Vec<(Number, Number)>,
    replicas: Number,
    pin_and_group: Option<(u8, Number, Option<u8>)>,
    is_on_disk: bool,
}

fuzz_target!(|input: (bool, Vec<Step<'_>>)| {
    let (has_roster, steps) = input;
    let stored = if has_roster {
        StoredRoster::Blank
    } else {
        StoredRoster::None
    };
    let mut master = Master {
        core: Core::new(Config::default(), EPOCH, stored, Duration::MAX),
        now: Duration::ZERO,
        sessions: std::array::from_fn(|peer| SessionId(peer as u64)),
        orders: BTreeMap::new(),
        disks: Default::default(),
        is_saving: false,
    };
    steps.into_iter().for_each(|step| master.take(step));
});

/// A core, with what its server would keep.
struct Master {
    core: Core,
    now: Duration,
    sessions: [SessionId; PEERS as usize],
    orders: BTreeMap<SessionId, Vec<Orders>>,
    disks: [Disk; PEERS as usize],
    is_saving: bool,
}

/// What a peer has been ordered to do with its disk, on any of its connections.
#[derive(Default)]
struct Disk {
    spilled: Vec<Commit>,
    loads: Vec<Id>,
}

impl Master {
    fn take(&mut self, step: Step<'_>) {
        let sessions = self.sessions;
        let session = |peer: u8| sessions[usize::from(peer % PEERS)];
        match step {
            Step::Call { peer, id, ask } => {
                self.receive(session(peer), ToMaster::new(id.into(), ask.into()));
            }
            Step::Frame { peer, bytes } => match ToMaster::decode(bytes) {
                Ok(message) => self.receive(session(peer), message),
                Err(_) => self.close(session(peer)),
            },
            Step::Obey {
                peer,
                copies,
                keeps_disk,
                resize,
            } => {
                let mut copies: Vec<_> = copies.iter().map(Commit::from).collect();
                if keeps_disk {
                    copies.extend_from_slice(&self.disk(session(peer)).spilled);
                }
                let disk = resize.map(|(bytes, objects)| DiskOffer {
                    bytes: bytes.get(),
                    objects: objects.map(u64::from),
                });
                self.obey(session(peer), &copies, disk);
            }
            Step::EndLoads {
                peer,
                have_landed,
                unwritten,
            } => {
                let disk = self.disk(session(peer));
                let mut fetched = Fetched::default();
                match have_landed {
                    true => fetched.landed.append(&mut disk.loads),
                    false => fetched.failed.append(&mut disk.loads),
                }
                let unwritten = unwritten.and_then(|nth| disk.spilled.get(usize::from(nth)));
                fetched.unwritten.extend(unwritten.cloned());
                self.receive(session(peer), ToMaster::one_way(Call::Fetched(fetched)));
            }
            Step::Close { peer } => self.close(session(peer)),
            Step::Wait { tenths } => {
                self.now += Duration::from_millis(100) * u32::from(tenths);
                self.handle(Event::Tick);
            }
            Step::Background => self.handle(Event::Background),
            Step::RosterSaved if std::mem::take(&mut self.is_saving) => {
                self.handle(Event::RosterSaved);
            }
            Step::RosterSaved => {}
        }
    }

    fn disk(&mut self, session: SessionId) -> &mut Disk {
        &mut self.disks[session.0 as usize % usize::from(PEERS)]
    }

    fn obey(&mut self, session: SessionId, copies: &[Commit], disk: Option<DiskOffer>) {
        for orders in self.orders.remove(&session).unwrap_or_default() {
            let Disk { spilled, loads } = self.disk(session);
            let synced = orders.sync.then_some(Synced {
                sequence: orders.sequence,
            });
            spilled.extend(orders.spills.into_iter().map(|it| it.copy));
            loads.extend(orders.loads.iter().map(|it| it.placement));
            let ack = Ack {
                round: orders.amendment.as_ref().map_or(0, |it| it.revision.serial),
                sequence: orders.sequence,
                sent_at_micros: orders.sent_at_micros,
                page: orders.report.then(|| ManifestPage {
                    copies: copies.to_vec(),
                    is_last: true,
                }),
                disk,
            };
            self.receive(session, ToMaster::one_way(Call::Ack(ack)));
            if let Some(synced) = synced {
                self.receive(session, ToMaster::one_way(Call::Synced(synced)));
            }
        }
    }

    fn receive(&mut self, session: SessionId, message: ToMaster) {
        if self.sessions.contains(&session) {
            self.handle(Event::Received(session, message));
        }
    }

    fn close(&mut self, session: SessionId) {
        if let Some(open) = self.sessions.iter_mut().find(|open| **open == session) {
            open.0 += u64::from(PEERS);
            self.handle(Event::Closed(session));
        }
    }

    fn handle(&mut self, event: Event) {
        let outputs: Vec<_> = self.core.handle(self.now, event).collect();
        for output in outputs {
            match output {
                Output::Send(session, message) => match message.reply {
                    Some(Reply::Orders(it)) => self.orders.entry(session).or_default().push(*it),
                    Some(Reply::Usage(it)) => {
                        assert!(it.used_bytes <= it.capacity_bytes);
                        assert!(it.disk_used_bytes <= it.disk_capacity_bytes);
                    }
                    _ => {}
                },
                Output::Close(session) => self.close(session),
                Output::Save(_) => self.is_saving = true,
                Output::Evicted { .. } | Output::Probe(_) | Output::Deposed => {}
            }
        }
    }
}

impl From<Ask> for Call {
    fn from(ask: Ask) -> Self {
        let keys = |names: Vec<u8>| names.chunks(1).collect::<Keys>();
        let ids = |serials: Vec<Number>| {
            let epoch = Number::Any(EPOCH);
            serials.into_iter().map(|it| id((epoch, it))).collect()
        };
        match ask {
            Ask::Join {
                donor,
                memory,
                seen_epoch,
                guarded_micros,
                attempt,
                disk,
            } => Self::Join(Join {
                may_testify: true,
                donor: donor.into(),
                address: segment(donor),
                incarnation: donor.into(),
                memory: extent(memory),
                seen_epoch: seen_epoch.get(),
                guarded_micros: guarded_micros.get(),
                name: String::new(),
                attempt: attempt.get(),
                disk_bytes: disk.map_or(0, |(bytes, ..)| bytes.get()),
                start_count: disk.map_or(0, |(_, start_count, _)| start_count.get()),
                is_migrated: disk.is_some_and(|(.., is_migrated)| is_migrated),
                has_copies: true,
                seals: Extent {
                    addr: 0,
                    len: u64::from(donor % 3),
                },
                ..Join::default()
            }),
            Ask::Leave(micros) => Self::Leave(Leave {
                lingers: micros.get() % 2 == 1,
                hand_over_micros: micros.get(),
            }),
            Ask::PutStart {
                values,
                replicas,
                params,
            } => Self::PutStart(PutStart {
                keys: values.iter().map(|&(key, _)| [key]).collect(),
                lens: values.iter().map(|(_, len)| len.get()).collect(),
                replicas: replicas.into(),
                avoid: Vec::new(),
                params: params.map(|(replace, pinning, micros, groups)| {
                    Box::new(PutParams {
                        replace,
                        pinning: pinning.into(),
                        soft_pin_micros: micros.map(Number::get),
                        prefer: Vec::new(),
                        groups: groups.map(keys),
                        inherited: Vec::new(),
                    })
                }),
            }),
            Ask::PutEnd(put, failed) => Self::PutEnd(PutEnd {
                put: put.into(),
                failed: ids(failed),
            }),
            Ask::Exists(names) => Self::Exists(Exists { keys: keys(names) }),
            Ask::LeadingHits(names) => Self::LeadingHits(Exists { keys: keys(names) }),
            Ask::Lookup(names) => Self::Lookup(Lookup::of(keys(names))),
            Ask::AwaitLookup(names) => Self::AwaitLookup(Lookup::of(keys(names))),
            Ask::Remove(names, force) => Self::Remove(Remove {
                keys: keys(names),
                force,
            }),
            Ask::Publish(call) => Self::Publish(CallRef { call: call.into() }),
            Ask::Sealed(call) => Self::Sealed(CallRef { call: call.into() }),
            Ask::Renew(call) => Self::Renew(CallRef { call: call.into() }),
            Ask::Release(call) => Self::Release(CallRef { call: call.into() }),
            Ask::Sweep(from, remove, force, prepares_removal) => Self::Sweep(Sweep {
                from: from.get() as u32,
                remove,
                force,
                prepares_removal,
                pattern: String::new(),
            }),
            Ask::Fetched(landed, failed, unwritten) => Self::Fetched(Fetched {
                landed: ids(landed),
                failed: ids(failed),
                unwritten: unwritten.iter().map(Into::into).collect(),
            }),
            Ask::Usage => Self::Usage(UsageQuery {}),
            Ask::ClearReplicas(names, donor) => Self::ClearReplicas(ClearReplicas {
                keys: keys(names),
                segment: segment(donor),
            }),
            Ask::StartTask {
                key,
                targets,
                source,
            } => Self::StartTask(StartTask {
                key: vec![key],
                targets: targets.into_iter().map(segment).collect(),
                source: source.map(segment),
            }),
            Ask::QueryTask(serial) => Self::QueryTask(TaskQuery {
                id: id((Number::Any(EPOCH), serial)),
            }),
            Ask::WithdrawDisk => Self::WithdrawDisk(WithdrawDisk {}),
        }
    }
}

impl From<&Held> for Commit {
    fn from(held: &Held) -> Self {
        Self {
            placement: id(held.placement),
            key: vec![held.key].into(),
            tenant_key: None,
            version: id(held.version),
            len: held.len.get(),
            extents: held.extents.iter().copied().map(extent).collect(),
            replicas: held.replicas.get() as u32,
            is_on_disk: held.is_on_disk,
            pin_and_group: held.pin_and_group.map(|(pinning, micros, group)| {
                Box::new(PinAndGroup {
                    pinning: pinning.into(),
                    soft_pin_micros: micros.get(),
                    group: group.into_iter().collect(),
                })
            }),
        }
    }
}

fn segment(donor: u8) -> String {
    format!("donor:{}", donor % PEERS)
}

fn id((epoch, serial): (Number, Number)) -> Id {
    let (epoch, serial) = (epoch.get(), serial.get());
    Id { epoch, serial }
}

fn extent((addr, len): (Number, Number)) -> Extent {
    let (addr, len) = (addr.get(), len.get());
    Extent { addr, len }
}
