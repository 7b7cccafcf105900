//! What a donor holds and has promised, with no I/O and no clock.

#![allow(
    missing_docs,
    unreachable_pub,
    reason = "public only to the simulation"
)]

mod changes;
pub(crate) mod manifest;
mod prepared;
mod witness;

use std::collections::BTreeMap;
use std::time::Duration;

use store_protocol::{Ack, Commit, Extent, Fetch, Id, Join, Joined, Load, Orders, Spill, micros};

pub(crate) use self::changes::Changes;
use self::manifest::{DonorUsage, Manifest};
use self::prepared::Prepared;
use self::witness::Witness;

/// A donor's manifest, and its place in the master's stream of orders.
#[derive(Debug, Default)]
pub struct Core {
    manifest: Manifest,
    /// By the position of their seals.
    prepared: BTreeMap<u32, Prepared>,
    start_count: u64,
    is_migrated: bool,
    witness: Witness,
    joins: u64,
    /// The last copy reported on this connection.
    reported: Option<Id>,
    /// The last orders obeyed on this connection; zero before the first.
    sequence: u64,
    seen_epoch: u64,
    /// Until then, readers may trust guards that rest on this donor's answers.
    guarded_until: Duration,
    /// The engine that it was taken over from, or zero.
    predecessor: u64,
}

/// What a donor finds on its disk.
#[derive(Debug, Default)]
pub struct DiskContents {
    pub donor: u64,
    /// How often the disk has been opened, this time included.
    pub start_count: u64,
    pub manifest: Manifest,
    /// Whether its copies come from a closed folder of format 1, and no master has accepted them yet.
    pub is_migrated: bool,
}

/// The I/O that some orders take, in the order of the fields.
#[derive(Debug)]
pub struct Effects {
    pub wipes_disk: bool,
    pub spills: Vec<PendingSpill>,
    /// The spills whose source it does not have.
    pub unwritten: Vec<Commit>,
    pub forgotten_on_disk: Vec<Id>,
    pub fences: Vec<Id>,
    pub clears_all_seals: bool,
    pub cleared_seals: Vec<u32>,
    pub ack: Ack,
    /// Whether to sync the disk, and then to say so with the sequence number of that.
    pub syncs: bool,
    pub fetches: Vec<Fetch>,
    pub loads: Vec<Load>,
    pub flush: Option<Id>,
}

/// A copy that is to go to disk, and the memory that has its bytes until the next [`Ack`].
#[derive(Debug)]
pub struct PendingSpill {
    pub copy: Commit,
    pub from: Vec<Extent>,
}

/// Orders that must not be obeyed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadOrders {
    #[error("the master's orders are out of sequence")]
    OutOfSequence,
    #[error("the master has not fenced the writers of its predecessors")]
    Unfenced,
    #[error("a later master has given orders here")]
    Deposed,
}

impl Core {
    pub fn from_disk(contents: DiskContents) -> Self {
        let (mut put_epoch, mut seen_epoch) = (0, 0);
        for copy in contents.manifest.copies() {
            put_epoch = copy.version.epoch.max(put_epoch);
            seen_epoch = copy.placement.epoch.max(seen_epoch);
        }
        Self {
            manifest: contents.manifest,
            start_count: contents.start_count,
            is_migrated: contents.is_migrated,
            // A master may order a spill before it has saved a roster, but takes no put.
            witness: Witness::knowing(Id {
                epoch: put_epoch,
                serial: 0,
            }),
            seen_epoch,
            ..Self::default()
        }
    }

    /// Notes that a master has found the manifest to agree with its index.
    pub fn joined(&mut self, Joined { revision }: Joined) {
        self.is_migrated = false;
        self.witness.admit(revision);
    }

    /// Notes that the donor is about to ask to leave.
    pub fn resign(&mut self) {
        self.witness.resign();
    }

    /// Empties the manifest of a donor that is to go on under a new id. Its promises stand.
    pub fn disown_copies(&mut self) {
        (self.manifest, self.is_migrated) = (Manifest::default(), false);
        self.prepared.clear();
    }

    /// Starts a connection, and completes the `offer` to send on it. Every fetch of the connection
    /// before must have ended.
    pub fn join(&mut self, now: Duration, offer: Join) -> Join {
        self.sequence = 0;
        self.reported = None;
        self.joins += 1;
        let join = Join {
            seen_epoch: self.seen_epoch,
            guarded_micros: micros(self.guarded_for(now)),
            attempt: self.joins,
            start_count: self.start_count,
            predecessor: self.predecessor,
            has_copies: self.usage().copies > 0,
            is_migrated: self.is_migrated,
            ..offer
        };
        self.witness.testify(now, join)
    }

    /// Takes orders from a master whose guards last for `guard`. If they have a `fence_below`, the
    /// caller must have carried that out, and then [taken the seals](Self::take_seals).
    pub fn obey(
        &mut self,
        now: Duration,
        guard: Duration,
        orders: Orders,
    ) -> Result<Effects, BadOrders> {
        if orders.sequence != self.sequence + 1 {
            return Err(BadOrders::OutOfSequence);
        }
        match orders.fence_below {
            None if self.sequence == 0 => return Err(BadOrders::Unfenced),
            Some(floor) if floor.epoch < self.seen_epoch => return Err(BadOrders::Deposed),
            Some(floor) => self.seen_epoch = floor.epoch,
            None => {}
        }
        (self.witness).note_orders(now, Duration::from_micros(orders.sent_at_micros));
        let round = orders.amendment.as_ref().map_or(0, |it| it.revision.serial);
        if orders.amendment.is_some_and(|it| !self.witness.keep(*it)) {
            return Err(BadOrders::OutOfSequence);
        }
        self.sequence = orders.sequence;
        self.guarded_until = self.guarded_until.max(now + guard);

        for put in orders.prepares {
            self.prepare(now, put);
        }
        orders.confirms.into_iter().for_each(|it| self.confirm(it));
        if orders.fence_below.is_some() {
            self.prepared.clear();
        }
        for seal in &orders.clears {
            self.prepared.remove(seal);
        }
        if orders.wipe {
            self.manifest = Manifest::default();
        }
        for commit in orders.commits {
            self.manifest.commit(commit, now);
        }
        let (spills, unwritten) = self.list_spills(orders.spills, now);
        let forgotten = orders
            .forgets
            .into_iter()
            .filter_map(|it| self.manifest.forget(it));
        let forgotten_on_disk = forgotten
            .filter(|it| it.is_on_disk)
            .map(|it| it.placement)
            .collect();
        let page = orders
            .report
            .then(|| self.manifest.page_after(self.reported, now));
        if let Some(last) = page.as_ref().and_then(|page| page.copies.last()) {
            self.reported = Some(last.placement);
        }
        Ok(Effects {
            wipes_disk: orders.wipe,
            spills,
            unwritten,
            forgotten_on_disk,
            fences: orders.fences,
            clears_all_seals: orders.fence_below.is_some(),
            cleared_seals: orders.clears,
            ack: Ack {
                sequence: orders.sequence,
                sent_at_micros: orders.sent_at_micros,
                page,
                disk: None,
                round,
            },
            syncs: orders.sync,
            fetches: orders.fetches,
            loads: orders.loads,
            flush: orders.flush,
        })
    }

    /// Orders come again after a lost answer, when the source's memory may hold something else.
    fn list_spills(
        &mut self,
        ordered: Vec<Spill>,
        now: Duration,
    ) -> (Vec<PendingSpill>, Vec<Commit>) {
        let (mut spills, mut unwritten) = (Vec::new(), Vec::new());
        for Spill { source, copy } in ordered {
            let is_fit =
                |it: &Commit| !it.is_on_disk && (it.version, it.len) == (copy.version, copy.len);
            match self.manifest.get(source).filter(is_fit) {
                _ if self.manifest.get(copy.placement).is_some() => {}
                None => unwritten.push(copy),
                Some(source) => {
                    let from = source.extents;
                    self.manifest.commit(copy.clone(), now);
                    spills.push(PendingSpill { copy, from });
                }
            }
        }
        (spills, unwritten)
    }

    /// The highest epoch that it has obeyed, or zero.
    pub fn seen_epoch(&self) -> u64 {
        self.seen_epoch
    }

    /// The fence that shuts out every writer of that epoch, for when no master names one.
    pub(crate) fn fence_of_epoch(&self) -> Id {
        Id {
            epoch: self.seen_epoch.saturating_add(1),
            serial: 0,
        }
    }

    /// How much longer some reader may trust that its bytes here stay as they are.
    pub fn guarded_for(&self, now: Duration) -> Duration {
        self.guarded_until.saturating_sub(now)
    }

    /// Oldest first.
    pub(crate) fn copies(&self) -> impl Iterator<Item = Commit> {
        self.manifest.copies()
    }

    #[cfg(any(test, feature = "simulation"))]
    pub fn lists(&self, placement: Id) -> bool {
        self.manifest.get(placement).is_some()
    }

    /// Prepared copies count, since the master confirms them only with its next orders.
    pub fn usage(&self) -> DonorUsage {
        let mut usage = self.manifest.usage();
        for object in self.prepared().flat_map(|it| &it.objects) {
            usage.copies += 1;
            usage.bytes = usage.bytes.wrapping_add(object.len);
        }
        usage
    }
}

#[cfg(test)]
mod tests {
    use store_protocol::{Object, Placement, Prepare, SEAL, Status};

    use super::*;

    const GUARD: Duration = Duration::from_secs(2);
    const START: Duration = Duration::ZERO;

    fn id(epoch: u64, serial: u64) -> Id {
        Id { epoch, serial }
    }

    fn heartbeat(sequence: u64) -> Orders {
        Orders {
            sequence,
            ..Orders::default()
        }
    }

    fn first_orders(epoch: u64) -> Orders {
        Orders {
            fence_below: Some(id(epoch, 1)),
            ..heartbeat(1)
        }
    }

    fn joined(epoch: u64) -> Core {
        let mut core = Core::default();
        core.obey(START, GUARD, first_orders(epoch)).unwrap();
        core
    }

    #[test]
    fn the_manifest_follows_commits_and_forgets() {
        let mut core = joined(7);
        let commit = |serial, len| Commit {
            placement: id(7, serial),
            len,
            ..Commit::default()
        };
        let orders = Orders {
            commits: vec![commit(2, 10), commit(3, 200)],
            forgets: vec![id(7, 2), id(7, 99)],
            ..heartbeat(2)
        };
        assert_eq!(core.obey(START, GUARD, orders).unwrap().ack.sequence, 2);
        let DonorUsage { copies, bytes } = core.usage();
        assert_eq!((copies, bytes), (1, 200));

        core.join(START, Join::default());
        core.obey(START, GUARD, first_orders(8)).unwrap();
        assert_eq!(core.usage().copies, 1);

        let wipe = Orders {
            wipe: true,
            ..heartbeat(2)
        };
        core.obey(START, GUARD, wipe).unwrap();
        assert_eq!(core.usage(), DonorUsage::default());
    }

    #[test]
    fn a_prepared_put_outlives_its_master_only_if_it_is_sealed_or_confirmed() {
        let prepare = |seal: u32| {
            let placement = Placement {
                id: id(7, seal.into()),
                site: 0,
                extents: [Extent { addr: 0, len: 1 }].into(),
            };
            let object = Object {
                placements: [placement].into(),
                ..Status::Done.into()
            };
            Prepare {
                seal,
                keys: ["key"].into_iter().collect(),
                objects: [object].into_iter().collect(),
                ..Prepare::default()
            }
        };
        let listed = |core: &Core| Vec::from_iter((0..5).filter(|&it| core.lists(id(7, it))));
        let mut core = joined(7);
        let orders = Orders {
            prepares: (0..5).map(prepare).collect(),
            ..heartbeat(2)
        };
        core.obey(START, GUARD, orders).unwrap();
        let orders = Orders {
            confirms: vec![0],
            clears: vec![0, 1],
            ..heartbeat(3)
        };
        core.obey(START, GUARD, orders).unwrap();
        assert_eq!((listed(&core), core.usage().copies), (vec![0], 4));

        core.join(START, Join::default());
        core.take_seals(&[0, SEAL, SEAL, 0, 0]);
        let orders = Orders {
            confirms: vec![4],
            ..first_orders(7)
        };
        assert!(core.obey(START, GUARD, orders).unwrap().clears_all_seals);
        assert_eq!((listed(&core), core.usage().copies), (vec![0, 2, 4], 3));
    }

    #[test]
    fn a_disk_knows_only_of_the_masters_that_took_its_puts() {
        let spilled_by_a_later_master = Commit {
            version: id(7, 1),
            placement: id(8, 1),
            ..Commit::default()
        };
        let mut core = Core::from_disk(DiskContents {
            manifest: Manifest::from_iter([spilled_by_a_later_master]),
            ..DiskContents::default()
        });
        let join = core.join(START, Join::default());
        assert_eq!((join.revision, join.seen_epoch), (id(7, 0), 8));
    }

    #[test]
    fn a_promise_outlives_the_master_that_it_was_given_to() {
        assert_eq!(Core::default().guarded_for(START), Duration::ZERO);
        let mut core = joined(7);
        core.obey(GUARD * 5, GUARD, heartbeat(2)).unwrap();
        core.join(START, Join::default());
        assert_eq!(core.guarded_for(GUARD * 5 + GUARD / 4), GUARD * 3 / 4);
        assert_eq!(core.seen_epoch(), 7);
    }

    #[test]
    fn orders_out_of_turn_or_from_an_earlier_master_are_not_obeyed() {
        let mut core = joined(7);
        let refusal = |core: &mut Core, orders| core.obey(START, GUARD, orders).unwrap_err();
        assert_eq!(refusal(&mut core, heartbeat(1)), BadOrders::OutOfSequence);
        assert_eq!(refusal(&mut core, heartbeat(3)), BadOrders::OutOfSequence);
        core.join(START, Join::default());
        assert_eq!(refusal(&mut core, heartbeat(1)), BadOrders::Unfenced);
        assert_eq!(refusal(&mut core, first_orders(6)), BadOrders::Deposed);
    }
}
