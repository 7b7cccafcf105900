//! Orders of eviction: a set of queues for each donor, or for each tenant.
//!
//! A set has a queue for each class, in the order of last use. An object's worth rises toward the
//! age at which its class returns and falls after it, so the cheapest lies at one end of a queue.
//! The objects of one call have the same time and so form a run, which goes deepest block first.

use std::cmp::Reverse;
use std::iter;

use smallvec::SmallVec;
use store_protocol::limits::MAX_BATCH_KEYS;

use super::rhythm::CLASSES;
use super::score::{Mark, Scorer, Worth};
use crate::core::ids::Slot;
use crate::core::tables::{Map, Paged, PagedSlab, prefetch};

/// Objects wait here, and go last, until they are no longer recent.
const RECENT: usize = CLASSES;
const SOFT_PINNED: usize = CLASSES + 1;
const QUEUES: usize = CLASSES + 2;
const _: () = assert!(QUEUES <= u64::BITS as usize);

/// The most objects that move on from [`RECENT`] at once. Offers keep up with themselves, so that
/// the first eviction in a large store finds no backlog.
const PROMOTED_PER_OFFER: usize = 2;
const PROMOTED_PER_LOOK: usize = 4096;

/// A slot, one of [`EvictionQueues::further`], or a queue itself, which closes its ring.
type Node = u32;
const FURTHER: Node = 1 << 30;
const QUEUE: Node = 1 << 31;

/// A direction, and the end of a queue at which a walk in that direction starts.
type End = usize;
const OLDEST: End = 0;
const NEWEST: End = 1;

/// A node's neighbours, by direction. One that is not queued points at itself.
type Links = [Node; 2];

pub(super) struct EvictionQueues {
    /// By slot, for the first set that the object is in.
    first: Paged<Links>,
    further: PagedSlab<(Links, Slot)>,
    further_of: Map<Slot, SmallVec<[Node; 2]>>,
    sets: Vec<QueueSet>,
}

struct QueueSet {
    queues: [Links; QUEUES],
    /// A bit for each queue that may have members.
    occupied: u64,
    /// By queue and end, the time of the run that has been sorted for leaving there.
    sorted: [[u64; 2]; QUEUES],
    /// Where the last victim came from. It holds for the rest of its run, while the clock stands.
    source: Option<(QueueEnd, u64)>,
    price: Option<CachedPrice>,
}

/// It holds while it is recent, and for a part of the victims that it looked past.
#[derive(Clone, Copy)]
struct CachedPrice {
    worth: Worth,
    clock: u64,
    victims_left: usize,
}

#[derive(Clone, Copy)]
struct QueueEnd {
    queue: usize,
    end: End,
    used_at: u64,
    worth: Worth,
}

const UNSORTED: u64 = u64::MAX;

impl Default for EvictionQueues {
    fn default() -> Self {
        Self {
            first: Paged::new(|node| [node; 2]),
            further: PagedSlab::default(),
            further_of: Map::default(),
            sets: Vec::new(),
        }
    }
}

impl EvictionQueues {
    /// Queues an object in each of `sets`. It must be in none.
    pub(super) fn offer(&mut self, slot: Slot, sets: impl Iterator<Item = usize>, by: Scorer<'_>) {
        let mark = by.mark(slot);
        let queue = match by.is_recent(mark) {
            _ if mark.is_soft_pinned => SOFT_PINNED,
            true => RECENT,
            false => mark.rhythm.class(),
        };
        self.first.get_or_blank(slot.0);
        for (nth, set) in sets.enumerate() {
            self.sets.extend((self.sets.len()..=set).map(QueueSet::new));
            let node = match nth {
                0 => slot.0,
                _ => self.add_further(slot),
            };
            self.push(set, queue, node, mark);
            self.promote(set, PROMOTED_PER_OFFER, by);
        }
    }

    /// Takes an object out of the sets that it is in.
    pub(super) fn withhold(&mut self, slot: Slot) {
        if self.first.get(slot.0).is_some() {
            self.unlink(slot.0);
        }
        for node in self.further_of.remove(&slot).into_iter().flatten() {
            self.unlink(node);
            self.further.remove(node - FURTHER);
        }
    }

    /// Prefetches what it takes to [withhold](Self::withhold) these objects.
    pub(super) fn prefetch(&self, slots: &[Slot]) {
        let links = || slots.iter().filter_map(|it| self.first.get(it.0));
        prefetch(links().map(|it| it[OLDEST]));
        let neighbours = links().flatten().filter_map(|&it| self.first.get(it));
        prefetch(neighbours.map(|it| it[OLDEST]));
    }

    /// The object to evict next from `set`.
    pub(super) fn victim(&mut self, set: usize, by: Scorer<'_>) -> Option<(Slot, Worth)> {
        let goes_on = |&(source, clock): &(QueueEnd, u64)| {
            let next = self.walk(set, source.queue, source.end).next();
            clock == by.clock
                && next.is_some_and(|it| by.mark(self.slot(it)).used_at == source.used_at)
        };
        let source = match self.sets.get(set)?.source.filter(goes_on) {
            Some((source, _)) => source,
            None => self.cheapest(set, by)?,
        };
        self.sets[set].source = Some((source, by.clock));
        let victim = self.slot(self.walk(set, source.queue, source.end).next()?);
        Some((victim, by.mark(victim).at_depth(source.worth)))
    }

    /// The victim of `set` has gone.
    pub(super) fn note_eviction(&mut self, set: usize) {
        if let Some(price) = &mut self.sets[set].price {
            price.victims_left = price.victims_left.saturating_sub(1);
        }
    }

    /// About what the victim of `set` is worth that comes `depth` after the next. The few cheap
    /// objects that every set has at times say nothing of what a prompt would cost there.
    pub(super) fn price(&mut self, set: usize, depth: usize, by: Scorer<'_>) -> Option<Worth> {
        let known = self.sets.get(set)?.price;
        let known = known.filter(|it| by.clock - it.clock <= by.recent && it.victims_left > 0);
        if let Some(price) = known {
            return Some(price.worth);
        }
        let worth = self.victims(set, by).take(depth).last().map(|it| it.1);
        self.sets[set].price = worth.map(|worth| CachedPrice {
            worth,
            clock: by.clock,
            victims_left: depth.div_ceil(4),
        });
        worth
    }

    /// About the victims that `set` would give in turn, each with the worth of its run. The two
    /// ends of a queue pass each other, so an object may come twice.
    pub(super) fn victims(
        &mut self,
        set: usize,
        by: Scorer<'_>,
    ) -> impl Iterator<Item = (Slot, Worth)> {
        let mut ends = match set < self.sets.len() {
            true => self.ends(set, by),
            false => SmallVec::new(),
        };
        let mut current = None;
        iter::from_fn(move || {
            let worth_at = |at: &usize| ends[*at].0.worth;
            let cheapest = || (0..ends.len()).min_by(|a, b| worth_at(a).total_cmp(&worth_at(b)));
            let at = current.or_else(cheapest)?;
            let (source, node) = ends[at];
            let next = self.links(node)[source.end];
            current = None;
            match (next < QUEUE).then(|| by.mark(self.slot(next))) {
                Some(mark) if mark.used_at == source.used_at => {
                    (ends[at].1, current) = (next, Some(at));
                }
                Some(mark) => ends[at] = (QueueEnd::at(source.queue, source.end, mark, by), next),
                None => _ = ends.remove(at),
            }
            Some((self.slot(node), source.worth))
        })
    }

    /// The ends of a set at which victims may lie, and the node at each.
    fn ends(&mut self, set: usize, by: Scorer<'_>) -> SmallVec<[(QueueEnd, Node); 32]> {
        self.promote(set, PROMOTED_PER_LOOK, by);
        let (mut left, mut ends) = (self.sets[set].occupied, SmallVec::new());
        while left != 0 {
            let queue = left.trailing_zeros() as usize;
            left &= left - 1;
            let nodes = self.sets[set].queues[queue];
            if nodes[OLDEST] >= QUEUE {
                self.sets[set].occupied &= !(1 << queue);
                continue;
            }
            let source = |end: End| QueueEnd::at(queue, end, by.mark(self.slot(nodes[end])), by);
            let (oldest, newest) = (source(OLDEST), source(NEWEST));
            ends.push((oldest, nodes[OLDEST]));
            if queue < CLASSES && newest.used_at != oldest.used_at {
                ends.push((newest, nodes[NEWEST]));
            }
        }
        ends
    }

    /// The cheapest end of a set, once the deepest block of its run lies there.
    fn cheapest(&mut self, set: usize, by: Scorer<'_>) -> Option<QueueEnd> {
        let sources = self.ends(set, by).into_iter().map(|(source, _)| source);
        let source = sources.min_by(|a, b| a.worth.total_cmp(&b.worth))?;
        self.sort_run(set, source, by);
        Some(source)
    }

    /// Moves the objects that are no longer recent to the queues of their classes.
    fn promote(&mut self, set: usize, most: usize, by: Scorer<'_>) {
        for _ in 0..most {
            let Some(node) = self.walk(set, RECENT, OLDEST).next() else {
                return;
            };
            let mark = by.mark(self.slot(node));
            if by.is_recent(mark) {
                return;
            }
            self.unlink(node);
            self.push(set, mark.rhythm.class(), node, mark);
        }
    }

    /// Brings the deepest block of the run at `source` to the end. Callers may list a prompt's keys
    /// in any order once they have asked about it, as vLLM's ranks do.
    fn sort_run(&mut self, set: usize, source: QueueEnd, by: Scorer<'_>) {
        let (queue, end, used_at) = (source.queue, source.end, source.used_at);
        let sorted = &mut self.sets[set].sorted[queue];
        if sorted[end] == used_at {
            return;
        }
        forget_sorting(sorted, used_at);
        sorted[end] = used_at;

        let marked = self
            .walk(set, queue, end)
            .map(|it| (it, by.mark(self.slot(it))));
        let run = marked
            .take_while(|(_, mark)| mark.used_at == used_at)
            .take(MAX_BATCH_KEYS);
        let mut run: SmallVec<[_; 32]> = run.map(|(node, mark)| (node, mark.depth)).collect();
        let (last, _) = *run.last().expect("a source has a member");
        let beyond = self.links(last)[end];
        run.sort_by_key(|&(_, depth)| Reverse(depth));
        let mut previous = ring_of(set, queue);
        for node in run.into_iter().map(|(node, _)| node).chain([beyond]) {
            self.links_mut(previous)[end] = node;
            self.links_mut(node)[1 - end] = previous;
            previous = node;
        }
    }

    fn walk(&self, set: usize, queue: usize, from: End) -> impl Iterator<Item = Node> {
        let mut node = ring_of(set, queue);
        iter::from_fn(move || {
            node = self.links(node)[from];
            (node < QUEUE).then_some(node)
        })
    }

    fn push(&mut self, set: usize, queue: usize, node: Node, mark: &Mark) {
        let state = &mut self.sets[set];
        state.occupied |= 1 << queue;
        state.source = None;
        forget_sorting(&mut state.sorted[queue], mark.used_at);
        let newest = std::mem::replace(&mut state.queues[queue][NEWEST], node);
        self.links_mut(newest)[OLDEST] = node;
        *self.links_mut(node) = [ring_of(set, queue), newest];
    }

    fn unlink(&mut self, node: Node) {
        let [newer, older] = std::mem::replace(self.links_mut(node), [node; 2]);
        self.links_mut(older)[OLDEST] = newer;
        self.links_mut(newer)[NEWEST] = older;
    }

    fn add_further(&mut self, slot: Slot) -> Node {
        let node = FURTHER + self.further.insert((Links::default(), slot));
        self.further_of.update(slot, |nodes| nodes.push(node));
        node
    }

    fn slot(&self, node: Node) -> Slot {
        match node.checked_sub(FURTHER) {
            None => Slot(node),
            Some(at) => self.further[at].1,
        }
    }

    fn links(&self, node: Node) -> &Links {
        let at = (node % FURTHER) as usize;
        match node {
            ..FURTHER => &self.first[node],
            FURTHER..QUEUE => &self.further[node - FURTHER].0,
            QUEUE.. => &self.sets[at / QUEUES].queues[at % QUEUES],
        }
    }

    fn links_mut(&mut self, node: Node) -> &mut Links {
        let at = (node % FURTHER) as usize;
        match node {
            ..FURTHER => &mut self.first[node],
            FURTHER..QUEUE => &mut self.further[node - FURTHER].0,
            QUEUE.. => &mut self.sets[at / QUEUES].queues[at % QUEUES],
        }
    }
}

impl QueueEnd {
    fn at(queue: usize, end: End, mark: &Mark, by: Scorer<'_>) -> Self {
        Self {
            queue,
            end,
            used_at: mark.used_at,
            worth: by.worth(mark),
        }
    }
}

impl QueueSet {
    fn new(set: usize) -> Self {
        Self {
            queues: std::array::from_fn(|queue| [ring_of(set, queue); 2]),
            occupied: 0,
            sorted: [[UNSORTED; 2]; QUEUES],
            source: None,
            price: None,
        }
    }
}

fn ring_of(set: usize, queue: usize) -> Node {
    QUEUE + (set * QUEUES + queue) as Node
}

fn forget_sorting(sorted: &mut [u64; 2], used_at: u64) {
    *sorted = sorted.map(|it| if it == used_at { UNSORTED } else { it });
}
