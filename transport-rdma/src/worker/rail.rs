//! One NIC's lanes of one link.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    drain::LaneReturn,
    lane::{Cause, Lane, LaneId},
    link::{LinkId, LinkState},
    nic_set::NicSet,
};

pub(super) struct Rail {
    pub link: Arc<LinkState>,
    pub lanes: Vec<(Lane, LaneReturn)>,
    pub landed: Option<Instant>,
    /// It is on the worker's list of those whose deadlines are checked.
    is_watched: bool,
    /// Where the search for the emptiest lane starts, so that equals take turns.
    next: usize,
}

impl Rail {
    pub(super) fn new(link: Arc<LinkState>) -> Self {
        Self {
            link,
            lanes: Vec::new(),
            landed: None,
            is_watched: false,
            next: 0,
        }
    }

    /// Puts the rail on `watched`, since something is about to be posted.
    pub(super) fn watch(&mut self, watched: &mut Vec<LinkId>) {
        if !mem::replace(&mut self.is_watched, true) {
            watched.push(self.link.id);
        }
    }

    /// Adds the lanes that have been silent for too long to `ended`, and returns whether the rail
    /// is still to be watched.
    pub(super) fn check(
        &mut self,
        doubt_after: Duration,
        now: Instant,
        ended: &mut Vec<(LaneId, Cause)>,
    ) -> bool {
        for (lane, _) in &mut self.lanes {
            if lane.raise_doubts(doubt_after, now) {
                self.link.probe();
            }
            let checked = lane.check(|heard, doubt| self.link.is_dead(heard, doubt, now), now);
            ended.extend(checked.err().map(|cause| (lane.id, cause)));
        }
        let is_waiting = self.lanes().any(Lane::is_waiting);
        self.is_watched = is_waiting;
        is_waiting
    }

    pub(super) fn position(&self, id: LaneId) -> usize {
        let position = self.lanes().position(|lane| lane.id == id);
        position.expect("the lane is attached")
    }

    pub(super) fn lane(&mut self, id: LaneId) -> &mut Lane {
        let position = self.position(id);
        &mut self.lanes[position].0
    }

    pub(super) fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().map(|(lane, _)| lane)
    }

    pub(super) fn posted(&self) -> usize {
        self.lanes().map(Lane::posted).sum()
    }

    /// The remote NICs whose lanes can take a chain.
    pub(super) fn open_remotes(&self) -> NicSet {
        let open = self.lanes().filter(|lane| lane.opening().is_some());
        open.map(|lane| lane.path.remote).collect()
    }

    /// The lane with the emptiest queue pair to one of `remotes`, of which at least one must be open.
    pub(super) fn next_lane(&mut self, remotes: NicSet) -> &mut Lane {
        let (count, lane) = (self.lanes.len(), |position: usize| &self.lanes[position].0);
        let (emptiest, _) = (self.next..self.next + count)
            .map(|position| position % count)
            .filter(|&at| remotes.contains(lane(at).path.remote))
            .filter_map(|at| Some((at, lane(at).opening()?)))
            .min_by_key(|&(_, bytes)| bytes)
            .expect("a lane is open");
        self.next = emptiest + 1;
        &mut self.lanes[emptiest].0
    }

    pub(super) fn report(&mut self, index: usize) {
        let depths = self.lanes().filter_map(Lane::depth);
        let depth = depths.reduce(|sum, depth| sum + depth);
        self.link.report(index, depth, self.landed.take());
    }
}
