//! The ordered stream to one donor, and what the donor still owes of it.

use std::collections::VecDeque;

use hashbrown::HashSet;
use smallvec::SmallVec;
use store_protocol::{Amendment, Commit, Extent, Id, Orders, Prepare, Spill};

use super::key_sets::KeyCounts;
use super::seals::Seals;
use crate::core::ids::BarrierId;
use crate::core::space::Extents;
use crate::core::tables::Queue;

/// Orders go into a further message past about this size, well within the limit on a frame.
const MESSAGE_BYTES: usize = 4 << 20;

/// About what an id takes in a message.
pub(crate) const ID_BYTES: usize = 24;

#[derive(Default)]
pub(crate) struct OrderStream {
    unsent: SmallVec<[Orders; 1]>,
    /// The size of the last of those.
    last_bytes: usize,
    /// The sequence number of the latest orders, unsent ones included.
    latest: u64,
    acknowledged: u64,
    /// What is due when the orders with each sequence number are acknowledged.
    due: VecDeque<(u64, AfterAck)>,
    /// The orders that outlive a connection, each with its sequence number.
    pending: Queue<(u64, PendingOrder)>,
    /// The keys of the forgets among those.
    unforgotten: KeyCounts,
    unsynced: Unsynced,
    /// The latest round of the roster that this connection has been sent.
    sent_round: u64,
    pub(crate) seals: Seals,
}

/// The forgets on a donor's disk that a power cut could undo.
#[derive(Default)]
struct Unsynced {
    /// The sequence number of each one's orders, and its key's hash if that is known.
    forgets: Queue<(u64, Option<u64>)>,
    keys: KeyCounts,
    barriers: VecDeque<(u64, BarrierId)>,
}

pub(crate) enum AfterAck {
    Pass(BarrierId),
    Free(Extents),
}

/// A change that the index has already, and that the donor's manifest must get sooner or later.
pub(crate) enum PendingOrder {
    Forget {
        placement: Id,
        key_hash: u64,
        is_on_disk: bool,
    },
    Commit(Box<Commit>),
    Spill(Box<Spill>),
}

impl OrderStream {
    /// The message to which to add about `bytes` of orders.
    pub(crate) fn orders(&mut self, bytes: usize) -> &mut Orders {
        if self.unsent.is_empty() || self.last_bytes >= MESSAGE_BYTES {
            self.start_message();
        }
        self.last_bytes += bytes;
        let orders = self.unsent.last_mut().expect("one was just started");
        self.seals.send_with(orders);
        orders
    }

    pub(crate) fn start_message(&mut self) {
        self.latest += 1;
        self.last_bytes = 0;
        self.unsent.push(Orders {
            sequence: self.latest,
            ..Orders::default()
        });
    }

    pub(crate) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(crate) fn take_unsent(&mut self) -> impl Iterator<Item = Orders> + use<> {
        std::mem::take(&mut self.unsent).into_iter()
    }

    /// Gives `order`, and keeps it until it is acknowledged.
    pub(crate) fn order(&mut self, order: PendingOrder) {
        match &order {
            PendingOrder::Forget { placement, .. } => {
                self.orders(ID_BYTES).forgets.push(*placement)
            }
            PendingOrder::Commit(copy) => self.commit(Commit::clone(copy)),
            PendingOrder::Spill(spill) => self
                .orders(bytes_of(&spill.copy))
                .spills
                .push(Spill::clone(spill)),
        }
        self.note(order);
    }

    /// Keeps `order` for the donor's next connection.
    pub(crate) fn note(&mut self, order: PendingOrder) {
        if let PendingOrder::Forget {
            key_hash,
            is_on_disk,
            ..
        } = order
        {
            self.unforgotten.insert(key_hash);
            if is_on_disk {
                self.unsynced.keys.insert(key_hash);
                self.unsynced
                    .forgets
                    .push_back((self.latest, Some(key_hash)));
            }
        }
        self.pending.push_back((self.latest, order));
    }

    pub(crate) fn commit(&mut self, copy: Commit) {
        self.orders(bytes_of(&copy)).commits.push(copy);
    }

    /// Gives a put of about `bytes`, which takes the [next](Seals::next) seal.
    pub(crate) fn prepare(&mut self, put: Prepare, bytes: usize) {
        let copies = put.objects.iter().flat_map(|it| &it.placements);
        let copies = copies.map(|it| it.id);
        let (first, last) = (copies.clone().min(), copies.max());
        self.orders(bytes).prepares.push(put);
        let copies = first.unwrap_or_default()..=last.unwrap_or_default();
        self.seals.take(self.latest, bytes, copies);
    }

    /// Whether the donor is known to have the put that was prepared under `seal`.
    pub(crate) fn has_prepared(&self, seal: u32) -> bool {
        self.seals.prepared_in(seal) <= self.acknowledged
    }

    pub(crate) fn fence(&mut self, token: Id) {
        let fences = &mut self.orders(ID_BYTES).fences;
        if fences.last() != Some(&token) {
            fences.push(token);
        }
    }

    /// Frees a seal that its writer may yet reach, and drops its put unless that is confirmed.
    pub(crate) fn revoke_seal(&mut self, seal: u32, token: Id) {
        self.seals.clear(seal);
        self.fence(token);
    }

    /// Counts a sync as owed for forgets that this stream has not ordered one by one.
    pub(crate) fn require_sync(&mut self) {
        self.orders(0);
        self.unsynced.forgets.push_back((self.latest, None));
    }

    pub(crate) fn sent_round(&self) -> u64 {
        self.sent_round
    }

    pub(crate) fn amend_roster(&mut self, amendment: Amendment) {
        if self.orders(0).amendment.is_some() {
            self.start_message();
        }
        self.sent_round = amendment.revision.serial;
        self.orders(0).amendment = Some(Box::new(amendment));
    }

    /// Asks for a sign of life, and for a sync if one is owed.
    pub(crate) fn poll(&mut self) {
        self.orders(0).sync |= self.owes_a_sync();
    }

    /// Makes `barrier` wait until the forgets so far are durable.
    pub(crate) fn defer_until_synced(&mut self, barrier: BarrierId) {
        self.orders(0).sync = true;
        self.unsynced.barriers.push_back((self.latest, barrier));
    }

    pub(crate) fn awaiting_sync(&self) -> impl Iterator<Item = BarrierId> {
        self.unsynced.barriers.iter().map(|&(_, barrier)| barrier)
    }

    /// Makes `due` wait for the latest orders, which must be unacknowledged.
    pub(crate) fn defer(&mut self, due: AfterAck) {
        self.due.push_back((self.latest, due));
    }

    /// How many orders a new connection would be sent again.
    pub(crate) fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Whether the manifest may still list a copy that the index has retired.
    pub(crate) fn lists_retired_copies(&self) -> bool {
        !self.unforgotten.is_empty()
    }

    /// The same, or may list one again after a power cut.
    pub(crate) fn owes_forgets(&self) -> bool {
        self.lists_retired_copies() || !self.unsynced.keys.is_empty()
    }

    pub(crate) fn owes_forget_of(&self, key_hash: u64) -> bool {
        self.unforgotten.contains(key_hash) || self.owes_sync_of(key_hash)
    }

    /// Gives up the keys that it owes forgets of.
    pub(super) fn take_owed_keys(&mut self) -> [KeyCounts; 2] {
        [&mut self.unforgotten, &mut self.unsynced.keys].map(std::mem::take)
    }

    pub(crate) fn owes_a_sync(&self) -> bool {
        !self.unsynced.forgets.is_empty() || !self.unsynced.barriers.is_empty()
    }

    pub(crate) fn owes_sync_of(&self, key_hash: u64) -> bool {
        self.unsynced.keys.contains(key_hash)
    }

    /// Takes word of a sync, and returns the barriers that it passes.
    pub(crate) fn synced(&mut self, sequence: u64) -> Vec<BarrierId> {
        let (unsynced, sequence) = (&mut self.unsynced, sequence.min(self.acknowledged));
        let (forgets, barriers) = (&mut unsynced.forgets, &mut unsynced.barriers);
        while let Some((_, key_hash)) = forgets.pop_front_if(|(order, _)| *order <= sequence) {
            key_hash.into_iter().for_each(|it| unsynced.keys.remove(it));
        }
        let due = std::iter::from_fn(|| barriers.pop_front_if(|(order, _)| *order <= sequence));
        due.map(|(_, barrier)| barrier).collect()
    }

    /// Takes an answer, and returns what has become due; `None` if it is out of turn.
    pub(crate) fn acknowledge(&mut self, sequence: u64) -> Option<Vec<AfterAck>> {
        if sequence != self.acknowledged + 1 || sequence > self.latest {
            return None;
        }
        self.acknowledged = sequence;
        self.seals.acknowledge(sequence);
        while let Some((_, order)) = self.pending.pop_front_if(|(at, _)| *at <= sequence) {
            if let PendingOrder::Forget { key_hash, .. } = order {
                self.unforgotten.remove(key_hash);
            }
        }
        let is_due = |(order, _): &mut (u64, AfterAck)| *order <= sequence;
        let due = std::iter::from_fn(|| self.due.pop_front_if(is_due));
        Some(due.map(|(_, due)| due).collect())
    }

    /// Ends the connection, keeping the pending orders. Returns all that was to become due.
    pub(crate) fn interrupt(&mut self) -> Vec<AfterAck> {
        self.unsent.clear();
        let due = self.due.drain(..).map(|(_, due)| due);
        let barriers = self.unsynced.barriers.drain(..);
        due.chain(barriers.map(|(_, it)| AfterAck::Pass(it)))
            .collect()
    }

    /// Starts on a new connection: fences the writers below `floor`, and resends pending orders.
    pub(crate) fn restart(&mut self, floor: Id, seals: Extent) {
        let old = std::mem::take(self);
        self.seals = old.seals;
        self.seals.restart(seals);
        self.orders(ID_BYTES).fence_below = Some(floor);
        self.unsynced = old.unsynced;
        for (order, _) in self.unsynced.forgets.iter_mut() {
            *order = self.latest;
        }
        let forgotten = old.pending.iter().filter_map(|(_, order)| match order {
            PendingOrder::Forget { placement, .. } => Some(*placement),
            PendingOrder::Commit(_) | PendingOrder::Spill(_) => None,
        });
        let forgotten: HashSet<_> = forgotten.collect();
        for (_, order) in old.pending {
            let made = match &order {
                PendingOrder::Commit(copy) => Some(copy.placement),
                PendingOrder::Spill(spill) => Some(spill.copy.placement),
                PendingOrder::Forget { .. } => None,
            };
            // The donor may have forgotten that copy already, and put another into its space.
            if made.is_none_or(|copy| !forgotten.contains(&copy)) {
                self.order(order);
            }
        }
    }
}

/// About what `copy` takes in a message.
fn bytes_of(copy: &Commit) -> usize {
    copy.name_bytes() + (4 + copy.extents.len()) * ID_BYTES
}
