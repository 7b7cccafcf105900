//! Donors joining, answering, falling silent and leaving.

use std::time::Duration;

use store_protocol::limits::{MAX_LENT_BYTES, MAX_NAME_BYTES};
use store_protocol::{Ack, Id, Join, Joined, Leave, Reason, Reply, Statuses, Synced};
use te_metrics::store::MasterCall;

use crate::core::donors::{Donor, JoinState, LeaveRequest};
use crate::core::ids::{CallId, DonorId, SessionId};
use crate::core::inflight::Continuation;
use crate::core::{Core, Output};

const MAX_DONORS: usize = 1 << 14;

/// A donor that returns gets the orders that it missed in one step. Past this many it reports anew
/// instead, which goes page by page.
const MAX_RESENT_ORDERS: usize = 1 << 15;

const MAX_ADDRESS_BYTES: usize = 512;

/// How long a store with no donor makes puts wait for one, before it refuses them.
const DONOR_GRACE: Duration = Duration::from_secs(5);

impl Core {
    pub(super) fn join(&mut self, call: CallId, mut join: Join) {
        let donors = &self.catalog.donors;
        let is_known = |it: &Donor| it.site.donor == join.donor && !it.is_expelled();
        let known = donors.matching(is_known).pop();
        let refusal = if !is_well_formed(&join) || donors.of_session(call.session).is_some() {
            let detail =
                "a connection joins once, with a valid name and address and 1 byte to 512 TiB";
            Some((Reason::Malformed, detail))
        } else if known.is_some_and(|it| donors[it].attempt >= (join.start_count, join.attempt)) {
            Some((Reason::Other, "the donor has joined again since"))
        } else if known.is_none() && donors.len() >= MAX_DONORS {
            Some((Reason::OverLimit, "the store has too many donors"))
        } else {
            None
        };
        let failures = u64::from(refusal.is_some());
        self.counters.count(MasterCall::Join, 1, failures);
        if let Some((reason, detail)) = refusal {
            return self.refuse(call, reason, detail);
        }

        self.take_testimony(&mut join);
        let known = known.filter(|&it| !self.catalog.donors[it].is_expelled());
        let resuming = self.follow_successor(known, &join);
        let resumed = known.and_then(|known| self.take_back(known, &join));
        self.displace_for(&join);
        tracing::info!(address = ?join.address, bytes = join.memory.len, "a donor is joining");
        self.catalog.has_disks |= join.disk_bytes > 0;
        let seals = join.seals;
        let donor = resumed.unwrap_or_else(|| self.catalog.add_donor(call, join, self.now));
        // Any token so far may belong to a put that had space at these addresses.
        let floor = self.catalog.ids.issue();
        self.catalog
            .donors
            .connect(donor, call, floor, seals, self.now);
        self.puts.retire_tokens();
        self.roster.note_turnover();
        if resumed.is_some() {
            self.catalog.donors.set_state(donor, resuming);
            self.enrol_once_caught_up(donor);
        }
        self.settle_roster();
    }

    /// Moves a `known` donor's site to the engine of `join`, if that has taken its memory over. The
    /// join then resumes the stream of orders like any other. Returns the state in which it does.
    fn follow_successor(&mut self, known: Option<DonorId>, join: &Join) -> JoinState {
        let Some(donor) = known.map(|id| &mut self.catalog.donors[id]) else {
            return JoinState::Resuming;
        };
        let is_successor = join.predecessor != 0
            && join.predecessor == donor.site.incarnation
            && (&join.address, join.memory) == (&donor.site.address, donor.memory);
        if !is_successor {
            return JoinState::Resuming;
        }
        donor.site.incarnation = join.incarnation;
        // It keeps its predecessor's promises, so readers need not wait for it to catch up.
        match donor.is_readable() {
            true => JoinState::Enrolling,
            false => JoinState::Resuming,
        }
    }

    /// Ends a donor's earlier connection. Keeps its copies if it has obeyed no other master since.
    fn take_back(&mut self, id: DonorId, join: &Join) -> Option<DonorId> {
        let donor = &mut self.catalog.donors[id];
        let is_unchanged = self.catalog.ids.is_own(join.seen_epoch)
            && donor.attempt.0 == join.start_count
            && (donor.site.incarnation, donor.memory) == (join.incarnation, join.memory);
        if !is_unchanged || donor.is_reporting() {
            self.expel(id, "it joined anew");
            return None;
        }
        // One that is off the roster would be wiped.
        let may_report = self.roster.members.away_since(donor).is_some();
        if donor.stream.pending() > MAX_RESENT_ORDERS && may_report {
            self.expel(id, "it has missed too many orders");
            return None;
        }
        donor.attempt.1 = join.attempt;
        self.disconnect(id, "it joined again");
        Some(id)
    }

    fn displace_for(&mut self, join: &Join) {
        let is_earlier_incarnation = |it: &Donor| {
            matches!(it.state, JoinState::Absent)
                && it.site.address == join.address
                && it.site.incarnation != join.incarnation
        };
        for dead in self.catalog.donors.matching(is_earlier_incarnation) {
            self.expel(dead, "another process has its address");
        }
        if self.catalog.ids.move_past(join.seen_epoch) {
            // Donors must learn the new epoch before a token from it reaches them, and joining
            // again is how they do.
            for other in self.catalog.donors.matching(Donor::is_connected) {
                self.disconnect(other, "the master's epoch moved past an earlier master's");
            }
        }
    }

    /// Puts the donor on the roster when it has carried out all its orders so far, for good.
    pub(super) fn enrol_once_caught_up(&mut self, donor: DonorId) {
        let stream = self.catalog.donors.stream(donor);
        stream.orders(0);
        let syncing = stream.owes_a_sync().then_some(donor);
        let join = self.catalog.donors[donor].join;
        self.after_syncs([donor], syncing, Continuation::Enrol(join));
    }

    pub(super) fn enrol(&mut self, join: CallId) {
        let Some(donor) = self.catalog.donors.of_session(join.session) else {
            return;
        };
        self.catalog.donors.set_state(donor, JoinState::Enrolling);
        let donor = &self.catalog.donors[donor];
        let round = (self.roster.members).enrol(donor.identity(), donor.has_disk());
        self.after_round(round, false, Continuation::Introduce(join, round));
    }

    /// A witness that took puts before it had the roster could not vouch for them.
    pub(super) fn introduce(&mut self, join: CallId, round: u64) {
        if let Some(donor) = self.catalog.donors.of_session(join.session) {
            self.catalog.donors.stream(donor).orders(0);
            self.after_orders([donor], Continuation::Admit(join, round));
        }
    }

    pub(super) fn admit(&mut self, join: CallId, round: u64) {
        if let Some(donor) = self.catalog.donors.of_session(join.session) {
            self.catalog.donors.set_state(donor, JoinState::Serving);
            self.catalog.welcome_donor(donor);
            self.roster.recovery.note_admission();
            let revision = Id {
                epoch: self.catalog.ids.epoch(),
                serial: round,
            };
            self.reply(join, Reply::Joined(Joined { revision }));
            self.repairs.schedule(self.now);
        }
    }

    pub(super) fn leave(&mut self, call: CallId, leave: Leave) {
        let donors = &self.catalog.donors;
        let Some(id) = donors.of_session(call.session) else {
            // A donor that is being counted out gets its answer when the count is done.
            let has_asked = |it: &Donor| it.leaving.is_some_and(|it| it.call == call);
            if donors.matching(has_asked).is_empty() {
                self.answer_leave(call, 0);
            }
            return;
        };
        self.retire_witness(id);
        self.catalog.donors.has_readability_changed |= self.catalog.donors[id].hides_disk();
        let donor = &mut self.catalog.donors[id];
        donor.leaving = Some(LeaveRequest {
            call,
            deadline: self.now + Duration::from_micros(leave.hand_over_micros),
            lingers: leave.lingers,
            lost_objects: 0,
        });
        match donor.is_leaving() && leave.hand_over_micros > 0 {
            true => self.start_handover(id, call),
            false => self.dismiss(call),
        }
    }

    pub(super) fn withdraw_disk(&mut self, call: CallId) {
        if let Some(donor) = self.catalog.donors.of_session(call.session) {
            self.catalog.donors[donor].disk.is_withdrawn = true;
            self.catalog.donors.has_readability_changed = true;
            self.reply(call, Reply::Statuses(Statuses::default()));
        }
    }

    /// Lets a donor that asked to leave go, whatever it still holds.
    pub(super) fn dismiss(&mut self, leave: CallId) {
        if let Some(donor) = self.catalog.donors.of_session(leave.session) {
            self.drop_donor(donor, "it left");
        }
    }

    pub(super) fn acknowledge(&mut self, session: SessionId, ack: Ack) {
        let Some(id) = self.catalog.donors.of_session(session) else {
            return;
        };
        let donor = &mut self.catalog.donors[id];
        let sent_at = Duration::from_micros(ack.sent_at_micros);
        let due = (sent_at <= self.now).then(|| donor.stream.acknowledge(ack.sequence));
        let Some(due) = due.flatten() else {
            return self.disconnect(id, "it answered out of turn");
        };
        (donor.silent_ticks, donor.idle_ticks) = (0, 0);
        if !std::mem::replace(&mut donor.has_answered, true) {
            self.roster.note_turnover();
        }
        // Counted from the question, since the answer may have lain in a buffer for any time.
        donor.vouched_until = sent_at + self.config.guard;
        let barriers = donor.settle(due);
        if let Some(offer) = ack.disk {
            self.catalog.resize_disk(self.now, id, offer);
        }
        if ack.round > 0 {
            self.note_holding(id, ack.round);
        }
        self.pass_barriers(barriers);
        if let Some((id, page)) = self.catalog.donors.of_session(session).zip(ack.page) {
            self.take_page(id, page);
        }
    }

    pub(super) fn synced(&mut self, session: SessionId, Synced { sequence }: Synced) {
        if let Some(id) = self.catalog.donors.of_session(session) {
            let donor = &mut self.catalog.donors[id];
            donor.unsynced_ticks = 0;
            let barriers = donor.stream.synced(sequence);
            self.pass_barriers(barriers);
        }
    }

    /// Asks each donor for a sign of life, and gives up on those that have given none.
    pub(super) fn poll_donors(&mut self) {
        let (tick, sync_timeout) = (self.config.tick(), self.confirmation_timeout());
        for id in self.catalog.donors.matching(|it| !it.is_expelled()) {
            let donor = &mut self.catalog.donors[id];
            if donor.is_expelled() {
                continue;
            }
            donor.silent_ticks += 1;
            donor.idle_ticks += 1;
            let is_write = |it| matches!(self.barriers.continuation(it), Continuation::Confirm(..));
            donor.unsynced_ticks += u32::from(donor.stream.awaiting_sync().any(is_write));
            if let Some(leaving) = donor.leaving.filter(|it| it.deadline <= self.now) {
                self.dismiss(leaving.call);
            } else if tick * donor.silent_ticks > self.config.donor_timeout {
                self.expel(id, "it has been silent for too long");
            } else if tick * donor.idle_ticks > self.config.absence_timeout() {
                self.disconnect(id, "it stopped answering");
            } else if tick * donor.unsynced_ticks > sync_timeout {
                self.disconnect(id, "its disk holds up writes");
            } else if donor.is_connected() {
                self.catalog.donors.stream(id).poll();
            }
        }
    }

    /// Whether the store has no donor, but is likely to get one soon.
    pub(super) fn awaits_donors(&self) -> bool {
        self.catalog.donors.connected() == 0 && self.now < self.lost_donor_at + DONOR_GRACE
    }

    /// Closes a donor's connection, if it has one. Its copies await its return.
    pub(super) fn disconnect(&mut self, id: DonorId, why: &str) {
        let donor = &mut self.catalog.donors[id];
        if donor.is_reporting() {
            self.expel(id, why);
        } else if donor.is_connected() {
            tracing::warn!(address = ?donor.site.address, "a donor is absent: {why}");
            donor.leaving = None;
            self.outputs.push(Output::Close(donor.join.session));
            self.detach(id);
        }
    }

    pub(super) fn expel(&mut self, id: DonorId, why: &str) {
        let donor = &self.catalog.donors[id];
        if donor.is_connected() {
            self.outputs.push(Output::Close(donor.join.session));
        }
        self.drop_donor(id, why);
    }

    fn drop_donor(&mut self, id: DonorId, why: &str) {
        let donor = &self.catalog.donors[id];
        self.counters.count(MasterCall::Leave, 1, 0);
        self.purged_to = Some(0);
        tracing::info!(address = ?donor.site.address, "a donor's copies leave the index: {why}");
        let is_gone_for_good = donor.leaving.is_some() && !donor.has_disk();
        let removed = is_gone_for_good.then_some(donor.site.donor);
        if donor.is_connected() {
            self.detach(id);
        }
        self.roster.members.remove(removed);
        self.catalog.donors.expel(id, &mut self.catalog.garbage);
    }

    /// Lets all that was waiting for a connected donor go on without it.
    fn detach(&mut self, id: DonorId) {
        let barriers = self.catalog.donors.disconnect(id);
        self.lost_donor_at = self.now;
        self.note_absence(self.catalog.donors[id].site.donor);
        self.note_missed_by(id, &barriers);
        self.drop_unfinished_copies_on(id);
        self.cancel_fetches_to(id);
        self.cancel_loads_on(id);
        self.pass_barriers(barriers);
    }
}

fn is_well_formed(join: &Join) -> bool {
    (1..=MAX_LENT_BYTES).contains(&join.memory.len)
        && join.memory.addr.checked_add(join.memory.len).is_some()
        && join.seals.addr.checked_add(join.seals.len).is_some()
        && join.disk_bytes <= MAX_LENT_BYTES
        && join.address.len() <= MAX_ADDRESS_BYTES
        && join.name.len() <= MAX_NAME_BYTES
        && join.seen_epoch < u64::MAX
}
