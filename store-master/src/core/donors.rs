//! The donors that have joined: their space, and the ordered stream to each.

use std::collections::VecDeque;
use std::ops;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use store_protocol::{Ack, Id, Join, Orders, Site, micros};

use super::SessionId;
use super::allocator::{Allocator, Extents};
use super::barriers::BarrierId;

#[derive(Default)]
pub(super) struct Donors {
    joined: Slab<Donor>,
    by_session: HashMap<SessionId, DonorId>,
    /// Those that have staged orders.
    ordered: Vec<DonorId>,
}

/// A donor's place among the [`Donors`], reused once nothing refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DonorId(u32);

pub(super) struct Donor {
    pub(super) session: SessionId,
    pub(super) site: Site,
    pub(super) capacity: u64,
    pub(super) space: Allocator,
    /// The space of its copies that could be evicted now.
    pub(super) evictable_bytes: u64,
    /// The space of its copies that a lease or a pin keeps from eviction.
    pub(super) kept_bytes: u64,
    /// Ticks since its last answer. Counting these, and not time, forgives a pause of the master.
    pub(super) silent_ticks: u32,
    /// Until then, readers may trust guards from before it joined.
    quarantined_until: Duration,
    /// Until then, it lets no other master reuse its space.
    vouched_until: Duration,

    staged: Option<Orders>,
    /// The sequence number of its latest orders, staged ones included.
    latest: u64,
    acknowledged: u64,
    /// What is due when the orders with each sequence number are acknowledged.
    due: VecDeque<(u64, Due)>,
    /// The hashes of the keys that it has yet to forget, each with the orders that say so.
    unforgotten: HashMap<u64, u64>,
}

enum Due {
    Pass(BarrierId),
    Free(Extents),
}

impl Donors {
    pub(super) fn insert(&mut self, session: SessionId, join: Join, now: Duration) -> DonorId {
        let id = DonorId(self.joined.insert(Donor::new(session, join, now)) as u32);
        self.by_session.insert(session, id);
        id
    }

    /// Takes a donor out, and returns the barriers that were waiting for it.
    pub(super) fn remove(&mut self, id: DonorId) -> Vec<BarrierId> {
        let mut donor = self.joined.remove(id.0 as usize);
        self.by_session.remove(&donor.session);
        self.ordered.retain(|&other| other != id);
        donor.settle(u64::MAX)
    }

    pub(super) fn of_session(&self, session: SessionId) -> Option<DonorId> {
        self.by_session.get(&session).copied()
    }

    pub(super) fn len(&self) -> usize {
        self.joined.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (DonorId, &Donor)> {
        let donors = self.joined.iter();
        donors.map(|(at, donor)| (DonorId(at as u32), donor))
    }

    pub(super) fn matching(&self, test: impl Fn(&Donor) -> bool) -> Vec<DonorId> {
        let matching = self.iter().filter(|(_, donor)| test(donor));
        matching.map(|(id, _)| id).collect()
    }

    /// The one message that the donor gets for the event in hand.
    pub(super) fn orders(&mut self, id: DonorId) -> &mut Orders {
        let donor = &mut self.joined[id.0 as usize];
        donor.staged.get_or_insert_with(|| {
            self.ordered.push(id);
            donor.latest += 1;
            Orders {
                sequence: donor.latest,
                ..Orders::default()
            }
        })
    }

    pub(super) fn forget(&mut self, id: DonorId, placement: Id, key_hash: u64) {
        self.orders(id).forgets.push(placement);
        let donor = &mut self[id];
        donor.unforgotten.insert(key_hash, donor.latest);
    }

    /// Frees `extents` once the donor has shut out the writer that had them.
    pub(super) fn fence_then_free(&mut self, id: DonorId, token: Id, extents: Extents) {
        let fences = &mut self.orders(id).fences;
        if fences.last() != Some(&token) {
            fences.push(token);
        }
        let donor = &mut self[id];
        donor.due.push_back((donor.latest, Due::Free(extents)));
    }

    pub(super) fn take_orders(
        &mut self,
        now: Duration,
    ) -> impl Iterator<Item = (SessionId, Orders)> {
        let joined = &mut self.joined;
        self.ordered.drain(..).filter_map(move |id| {
            let donor = &mut joined[id.0 as usize];
            let mut orders = donor.staged.take()?;
            orders.sent_at_micros = micros(now);
            Some((donor.session, orders))
        })
    }
}

impl Donor {
    fn new(session: SessionId, join: Join, now: Duration) -> Self {
        Self {
            session,
            site: Site {
                donor: join.donor,
                name: match join.name.is_empty() {
                    true => join.address.clone(),
                    false => join.name,
                },
                address: join.address,
                incarnation: join.incarnation,
                guard_micros: 0,
            },
            capacity: join.memory.len,
            space: Allocator::new(join.memory),
            evictable_bytes: 0,
            kept_bytes: 0,
            silent_ticks: 0,
            quarantined_until: now + Duration::from_micros(join.guarded_micros),
            vouched_until: Duration::ZERO,
            staged: None,
            latest: 0,
            acknowledged: 0,
            due: VecDeque::new(),
            unforgotten: HashMap::new(),
        }
    }

    /// The space that is free, or would be after evictions.
    pub(super) fn obtainable_bytes(&self) -> u64 {
        self.space.free_bytes() + self.evictable_bytes
    }

    /// Whether new copies may go here.
    pub(super) fn takes_puts(&self, now: Duration) -> bool {
        (self.quarantined_until..self.vouched_until).contains(&now)
    }

    /// The donor as a reply names it, with as long a guard as it has vouched for.
    pub(super) fn site_at(&self, now: Duration) -> Site {
        Site {
            guard_micros: micros(self.vouched_until.saturating_sub(now)),
            ..self.site.clone()
        }
    }

    /// Whether its manifest may still list space that the allocator counts as free.
    pub(super) fn owes_forgets(&self) -> bool {
        !self.unforgotten.is_empty()
    }

    /// Whether its manifest may still list a retired copy of the key with this hash.
    pub(super) fn owes_forget_of(&self, key_hash: u64) -> bool {
        self.unforgotten.contains_key(&key_hash)
    }

    /// Has `barrier` wait for the latest orders, which must be unacknowledged.
    pub(super) fn block(&mut self, barrier: BarrierId) {
        self.due.push_back((self.latest, Due::Pass(barrier)));
    }

    /// Takes an answer, and returns the barriers that it passes; `None` if it is out of turn.
    pub(super) fn acknowledge(
        &mut self,
        ack: Ack,
        now: Duration,
        guard: Duration,
    ) -> Option<Vec<BarrierId>> {
        let sent_at = Duration::from_micros(ack.sent_at_micros);
        if !(self.acknowledged + 1..=self.latest).contains(&ack.sequence) || sent_at > now {
            return None;
        }
        self.acknowledged = ack.sequence;
        self.silent_ticks = 0;
        // Counted from the question, since the answer may have lain in a buffer for any time.
        self.vouched_until = sent_at + guard;
        if self.owes_forgets() {
            self.unforgotten.retain(|_, order| *order > ack.sequence);
            self.unforgotten.shrink_to(1024);
        }
        Some(self.settle(ack.sequence))
    }

    fn settle(&mut self, sequence: u64) -> Vec<BarrierId> {
        let mut passed = Vec::new();
        while let Some((_, due)) = self.due.pop_front_if(|(order, _)| *order <= sequence) {
            match due {
                Due::Pass(barrier) => passed.push(barrier),
                Due::Free(extents) => self.space.free(&extents),
            }
        }
        passed
    }
}

impl ops::Index<DonorId> for Donors {
    type Output = Donor;

    fn index(&self, id: DonorId) -> &Donor {
        &self.joined[id.0 as usize]
    }
}

impl ops::IndexMut<DonorId> for Donors {
    fn index_mut(&mut self, id: DonorId) -> &mut Donor {
        &mut self.joined[id.0 as usize]
    }
}
