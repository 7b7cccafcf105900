//! Where each value's copies are, and whether a master has reason to give up the last one.

use std::collections::BTreeMap;
use std::time::Duration;

use store_master::simulation::SessionId;
use store_protocol::{Call, Commit, Id, Orders, Pinning};

use super::{Oracle, WriteId};
use crate::election::Term;
use crate::{Checked, Violation};

/// A copy that a manifest lists, or may come to list.
pub(super) struct Copy {
    pub(super) placement: Id,
    pub(super) donor: u64,
    pub(super) is_on_disk: bool,
    /// A master has heard that it is listed, or has just spilled it, and none has given it up since.
    pub(super) counts: bool,
    pub(super) is_given_up: bool,
}

/// A donor's connection, as its master sees it.
pub(super) struct Membership {
    pub(super) term: Term,
    pub(super) donor: u64,
    pub(super) start_count: u64,
    pub(super) disk_bytes: u64,
    pub(super) has_joined: bool,
    pub(super) is_leaving: bool,
    answered_at: Duration,
    answered: u64,
    /// The commits and spills that await an answer, each with the sequence number of its orders.
    pub(super) commits: Vec<(u64, Id)>,
    /// The source of each load.
    pub(super) loads: BTreeMap<Id, Id>,
}

#[derive(Default)]
pub(super) struct DonorRecord {
    /// When it last answered a master that it had joined.
    pub(super) answered_at: Duration,
    /// The start count that last joined a master.
    joined_start: u64,
    /// The latest start count that has tried to.
    start_count: u64,
    pub(super) has_asked_to_leave: bool,
    ended_start: Option<u64>,
}

impl DonorRecord {
    pub(super) fn has_ended(&self) -> bool {
        self.ended_start >= Some(self.start_count)
    }
}

impl Oracle {
    pub(super) fn is_present(&self, term: Term, donor: u64) -> bool {
        let mut members = self.members.values();
        members.any(|it| it.term == term && it.donor == donor && it.has_joined)
    }

    /// A donor that leaves is out of the index some time before it is told so.
    pub(super) fn stays(&self, term: Term, donor: u64) -> bool {
        self.is_present(term, donor) && !self.donors[&donor].has_asked_to_leave
    }

    /// Whether the master of `term` must be able to name a copy of this write.
    pub(super) fn is_in_reach(&self, term: Term, id: WriteId) -> bool {
        let mut copies = self.writes[id].copies.iter();
        copies.any(|copy| copy.counts && self.stays(term, copy.donor))
    }

    pub(super) fn donor_said(&mut self, term: Term, session: SessionId, call: &Call) {
        match (call, self.members.get_mut(&session)) {
            (Call::Join(join), _) => {
                let record = self.donors.entry(join.donor).or_default();
                record.start_count = record.start_count.max(join.start_count);
                self.amnesia.note_join(term, join);
                let member = Membership {
                    term,
                    donor: join.donor,
                    start_count: join.start_count,
                    disk_bytes: join.disk_bytes,
                    has_joined: false,
                    is_leaving: false,
                    answered_at: self.now,
                    answered: 0,
                    commits: Vec::new(),
                    loads: BTreeMap::new(),
                };
                self.members.insert(session, member);
            }
            (Call::Leave(_), Some(member)) => {
                member.is_leaving = true;
                let record = self.donors.entry(member.donor).or_default();
                record.has_asked_to_leave = true;
                self.amnesia.note_departure();
            }
            (Call::Fetched(fetched), Some(_)) => self.disk_failed(session, fetched),
            // A master takes no answer that comes out of turn.
            (Call::Ack(ack), Some(member)) if ack.sequence == member.answered + 1 => {
                (member.answered, member.answered_at) = (ack.sequence, self.now);
                if member.has_joined {
                    self.donors.entry(member.donor).or_default().answered_at = self.now;
                }
                let committed = member.commits.extract_if(.., |it| it.0 <= ack.sequence);
                let reported = ack.page.iter().flat_map(|page| &page.copies);
                let placements = committed
                    .map(|it| it.1)
                    .chain(reported.map(|it| it.placement));
                for placement in placements {
                    let copies = &mut self.writes[self.by_id[&placement]].copies;
                    let named = copies.iter_mut().filter(|it| it.placement == placement);
                    named.for_each(|copy| (copy.counts, copy.is_given_up) = (true, false));
                }
            }
            _ => {}
        }
    }

    pub(super) fn joined(&mut self, session: SessionId) {
        if let Some(member) = self.members.get_mut(&session) {
            member.has_joined = true;
            let record = self.donors.entry(member.donor).or_default();
            record.answered_at = member.answered_at;
            if record.joined_start < member.start_count {
                record.has_asked_to_leave = member.is_leaving;
            }
            record.joined_start = member.start_count;
            let (term, donor) = (member.term, member.donor);
            self.note_admission(term, donor);
        }
    }

    fn note_missing(&mut self, donor: u64) {
        for write in self.writes.iter_mut().filter(|it| !it.is_acknowledged) {
            write.missed_by.insert(donor);
        }
    }

    /// A put that is unanswered may go on without its copy on that donor.
    pub(super) fn donor_closed(&mut self, session: SessionId) {
        let Some(member) = self.members.remove(&session) else {
            return;
        };
        self.doubt_unanswered_spills(&member);
        self.note_missing(member.donor);
        for write in self.writes.iter_mut().filter(|it| it.settled.is_none()) {
            for copy in write
                .copies
                .iter_mut()
                .filter(|it| it.donor == member.donor)
            {
                (copy.counts, write.has_lost_a_copy) = (false, true);
            }
        }
    }

    pub(super) fn ordered(&mut self, session: SessionId, orders: &Orders) -> Checked {
        let Some(member) = self.members.get_mut(&session) else {
            return Ok(());
        };
        let spilled = orders.spills.iter().map(|it| &it.copy);
        let made = orders.commits.iter().chain(spilled);
        let unanswered = made.clone().map(|it| (orders.sequence, it.placement));
        member.commits.extend(unanswered);
        member.commits.retain(|it| !orders.forgets.contains(&it.1));
        let loads = orders.loads.iter().map(|it| (it.placement, it.source));
        member.loads.extend(loads);

        let (donor, start_count) = (member.donor, member.start_count);
        self.amnesia.note_orders(member.term, orders);
        if orders.wipe {
            let may_wipe = self.may_wipe(session);
            let wiped = self.lose(|it| it.donor == donor);
            if let Some(&id) = wiped.first().filter(|_| !may_wipe) {
                return Err(self.lost(id, "its last donor was wiped for no reason"));
            }
        }
        for commit in made {
            self.expect_copy(donor, start_count, commit)?;
        }
        Ok(())
    }

    pub(super) fn expect_copy(&mut self, donor: u64, start_count: u64, commit: &Commit) -> Checked {
        let id = self.write_of(commit.version)?;
        self.by_id.insert(commit.placement, id);
        let write = &mut self.writes[id];
        write.was_spilled |= commit.is_on_disk;
        // A prepared copy may be committed after all.
        (write.copies).retain(|it| it.is_on_disk || it.placement != commit.placement);
        if self.donors[&donor].ended_start >= Some(start_count) {
            write.has_lost_a_copy = true;
        } else {
            write.copies.push(Copy {
                placement: commit.placement,
                donor,
                is_on_disk: commit.is_on_disk,
                counts: commit.is_on_disk,
                is_given_up: false,
            });
        }
        Ok(())
    }

    /// Takes a forget, and gives the write that it evicts from memory, if any.
    pub(super) fn forgotten(
        &mut self,
        session: SessionId,
        placement: Id,
        evicts: bool,
    ) -> Checked<Option<WriteId>> {
        let Some((member, &id)) = self.members.get(&session).zip(self.by_id.get(&placement)) else {
            return Ok(None);
        };
        self.writes[id].has_shed_a_copy |= evicts;
        let write = &self.writes[id];
        let is_named = |copy: &Copy| copy.placement == placement;
        let is_on_disk = write.copies.iter().any(|it| is_named(it) && it.is_on_disk);
        let is_in_doubt = write.missed_by.contains(&member.donor);
        if member.is_leaving && !is_on_disk {
            // What a leaving donor takes with it is judged when it has left.
            return Ok(None);
        } else if !member.has_joined && (is_in_doubt || self.may_wipe(session)) {
            // Turning a manifest down copy by copy is a wipe too.
            self.lose(is_named);
            return Ok(None);
        }
        let is_evicted = evicts && !write.is_hard_pinned && !member.always_has_room();
        let (has_excuse, is_joined) = (write.may_seem_to_outlive(placement), member.has_joined);
        if self.discount(is_named).is_empty() || has_excuse {
            Ok(None)
        } else if is_evicted {
            // What a donor is told as it joins was decided earlier, and a disk has its own order.
            Ok(Some(id).filter(|_| is_joined && !self.writes[id].was_spilled))
        } else {
            Err(self.lost(id, "its last copy was ordered forgotten"))
        }
    }

    /// An eviction shows in its forgets, which an absent donor is sent only later.
    pub(super) fn evicted_unseen(&mut self, term: Term) {
        for &id in &self.current {
            let write = &self.writes[id];
            // Room is made only on donors that are present, so there must be some tie to those.
            let is_exposed = self.trims || write.is_grouped || write.has_shed_a_copy;
            let may_be_evicted = is_exposed && !write.is_hard_pinned && !self.is_in_reach(term, id);
            self.writes[id].is_released |= may_be_evicted;
        }
    }

    pub(super) fn left(&mut self, session: SessionId, lost_objects: u64) -> Checked {
        let Some(member) = self.members.remove(&session) else {
            return Ok(());
        };
        self.doubt_unanswered_spills(&member);
        self.note_missing(member.donor);
        let mut lost = self.discount(|copy| copy.donor == member.donor && !copy.is_on_disk);
        // The master may count on a copy elsewhere that has died or is yet to be listed.
        lost.retain(|&id| {
            let write = &self.writes[id];
            let is_gone = |it: &Copy| it.donor == member.donor && !it.is_on_disk;
            !write.has_lost_a_copy && write.copies.iter().all(is_gone)
        });
        match member.has_joined && lost.len() as u64 > lost_objects {
            true => Err(self.lost(lost[0], "its donor left, and was not told of the loss")),
            false => Ok(()),
        }
    }

    /// Stops counting on some copies. Releases the writes that had no other, and returns those of
    /// them that were owed.
    pub(super) fn discount(&mut self, test: impl Fn(&Copy) -> bool) -> Vec<WriteId> {
        let mut lost = Vec::new();
        for &id in &self.current {
            let copies = &mut self.writes[id].copies;
            let counted = copies.iter().any(|it| it.counts);
            for copy in copies.iter_mut().filter(|it| test(it)) {
                (copy.counts, copy.is_given_up) = (false, true);
            }
            if counted && !copies.iter().any(|it| it.counts) {
                lost.extend(self.is_owed(id).then_some(id));
                self.writes[id].is_released = true;
            }
        }
        lost
    }

    /// Takes a commit that a donor has carried out.
    pub(crate) fn listed(&mut self, commit: &Commit) -> Checked<WriteId> {
        let id = self.write_of(commit.version)?;
        let write = &mut self.writes[id];
        write.has_landed = true;
        write.replicas = commit.replicas as usize;
        write.is_listed_as_hard_pinned =
            (commit.pin_and_group.as_ref()).is_some_and(|it| it.pinning() == Pinning::Hard);
        write.is_grouped = commit
            .pin_and_group
            .as_ref()
            .is_some_and(|it| !it.group.is_empty());
        match commit.name().1 == [write.key as u8] && commit.len == write.len as u64 {
            true => Ok(id),
            false => Err(Violation::FalseManifest(format!(
                "{commit:?} was never put"
            ))),
        }
    }

    pub(crate) fn unlisted(&mut self, placement: Id) {
        if let Some(&id) = self.by_id.get(&placement) {
            self.writes[id]
                .copies
                .retain(|it| it.placement != placement);
        }
    }

    /// Drops the copies that were on their way to a donor when its connection ended.
    pub(crate) fn keep_copies(&mut self, donor: u64, is_listed: impl Fn(Id) -> bool) {
        for &id in &self.current {
            let write = &mut self.writes[id];
            let is_lost = |it: &mut Copy| it.donor == donor && !is_listed(it.placement);
            write.has_lost_a_copy |= write.copies.extract_if(.., is_lost).count() > 0;
        }
    }

    /// Drops all of a donor's copies but those that its disk keeps for its next incarnation.
    pub(crate) fn incarnation_ended(
        &mut self,
        donor: u64,
        start_count: u64,
        is_kept: impl Fn(Id) -> bool,
    ) {
        self.donors.entry(donor).or_default().ended_start = Some(start_count);
        self.amnesia.note_departure();
        self.discount(|copy| copy.donor == donor && !is_kept(copy.placement));
        self.keep_copies(donor, is_kept);
    }

    /// The length and the donors of each owed value that has fewer copies than its put asked for.
    /// One that has been on a disk, or has given one up to make room, is not promised them.
    pub(crate) fn short_of_copies(&self) -> impl Iterator<Item = (Id, usize, Vec<u64>)> {
        let owed = self.current.iter().filter(|&&id| self.is_owed(id));
        owed.filter_map(|&id| {
            let write = &self.writes[id];
            let donors: Vec<_> = write.copies.iter().map(|it| it.donor).collect();
            let is_short = !write.was_spilled
                && !write.has_shed_a_copy
                && (1..write.replicas).contains(&donors.len());
            is_short.then_some((write.version, write.len, donors))
        })
    }
}
