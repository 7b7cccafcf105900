//! Saving the roster and sending it to the witnesses, one round at a time, and what waits for that.

use std::time::Duration;

use prost::Message as _;
use store_protocol::{Amendment, Reason};

use crate::core::ids::DonorId;
use crate::core::inflight::Continuation;
use crate::core::roster::{LAPSE, RoundWaiter};
use crate::core::{Core, Output};

/// The saved roster is replaced once its amendments are larger than it was, and than this.
const SLACK_BYTES: usize = 256 << 10;

/// A larger amendment is saved whole too, since an election's store appends only so much.
const MAX_APPENDED_BYTES: usize = 2 << 20;

/// Half of a client's default timeout, so that it hears why its write failed.
const MAX_CONFIRMATION_WAIT: Duration = Duration::from_secs(5);

/// The latest rounds that waiters may count on.
struct BindingRounds {
    lenient: u64,
    /// `None` while the master must reckon with a roster of whose witnesses it knows nothing.
    strict: Option<u64>,
    /// The same, if only those views counted that have been stuck for a long time.
    hopeful: Option<u64>,
}

impl Core {
    /// The roster that the latest [`Output::Save`] leads to, or a later state of it.
    pub fn whole_roster(&self) -> Amendment {
        self.roster.members.roster().whole()
    }

    /// Runs `then` once `round` binds every later master.
    ///
    /// What is not strict goes on without witnesses that are out of reach: a cache that takes no
    /// put is of no use, and the cut-off donors' values were not taken back by anybody.
    pub(crate) fn after_round(&mut self, round: u64, is_strict: bool, then: Continuation) {
        if round == 0 && !is_strict {
            return self.proceed(then);
        }
        let waiter = RoundWaiter {
            round,
            is_strict,
            since: self.now,
            then,
        };
        if let Some(waiter) = self.resume(waiter, &self.progress()) {
            self.roster.rounds.waiting.push_back(waiter);
        }
    }

    pub(crate) fn end_save(&mut self) {
        if let Some(amendment) = self.roster.rounds.saving.take() {
            self.publish_round(amendment);
        }
    }

    pub(crate) fn note_holding(&mut self, witness: DonorId, round: u64) {
        self.review_witnesses();
        self.roster.witnesses.note_holding(witness, round);
        self.roster.rounds.has_advanced = true;
    }

    /// A donor that has asked to leave testifies no more.
    pub(crate) fn retire_witness(&mut self, leaver: DonorId) {
        let identity = self.catalog.donors[leaver].identity();
        self.roster.witnesses.retire_witness(&identity);
        self.roster.note_turnover();
    }

    /// Starts a round if one is due and none is being saved, and resumes what has waited enough.
    pub(crate) fn advance_roster(&mut self) {
        self.review_witnesses();
        let roster = &self.roster;
        // An empty roster would only keep the next master from taking the donors' copy.
        let is_premature = roster.recovery.is_blind()
            && roster.members.next_round() == 1
            && !roster.witnesses.has_candidates();
        if roster.rounds.saving.is_none()
            && !is_premature
            && (roster.members.has_changed() || roster.witnesses.have_changed())
        {
            self.start_round();
        }
        if std::mem::take(&mut self.roster.rounds.has_advanced) {
            let progress = self.progress();
            for waiter in std::mem::take(&mut self.roster.rounds.waiting) {
                let waiter = self.resume(waiter, &progress);
                self.roster.rounds.waiting.extend(waiter);
            }
        }
    }

    fn review_witnesses(&mut self) {
        let roster = &mut self.roster;
        roster.rounds.has_advanced |= roster.witnesses.review(&self.catalog.donors, self.now);
    }

    fn start_round(&mut self) {
        let roster = &mut self.roster;
        let round = roster.members.next_round();
        let (view, earlier_views) = roster.witnesses.start_round(round, self.now);
        let amendment = (roster.members).amend(self.catalog.ids.epoch(), view, earlier_views);
        let rounds = &mut roster.rounds;
        if !rounds.has_storage {
            return self.publish_round(amendment);
        }
        let bytes = amendment.encoded_len();
        let room_left =
            (rounds.room_bytes.checked_sub(bytes)).filter(|_| bytes <= MAX_APPENDED_BYTES);
        let saved = match amendment.is_whole || room_left.is_some() {
            true => amendment.clone(),
            false => roster.members.roster().whole(),
        };
        rounds.room_bytes = match saved.is_whole {
            true => saved.encoded_len().max(SLACK_BYTES),
            false => room_left.unwrap_or(0),
        };
        rounds.saving = Some(amendment);
        self.outputs.push(Output::Save(Box::new(saved)));
    }

    /// Only after the save, since a donor with a later revision shows that a roster is out of date.
    fn publish_round(&mut self, amendment: Amendment) {
        self.review_witnesses();
        let round = amendment.revision.serial;
        let mut whole = None;
        // A round that has no witnesses of its own would only displace a copy that has.
        let is_witnessed = !amendment.view.witnesses.is_empty();
        let witnesses = self.roster.witnesses.in_reach();
        for witness in witnesses.into_iter().filter(|_| is_witnessed) {
            let stream = self.catalog.donors.stream(witness);
            let copy = match amendment.is_whole || stream.sent_round() + 1 == round {
                true => &amendment,
                false => whole.get_or_insert_with(|| self.roster.members.roster().whole()),
            };
            stream.amend_roster(copy.clone());
        }
        self.roster.rounds.published = round;
        self.roster.rounds.has_advanced = true;
    }

    fn progress(&self) -> BindingRounds {
        let (witnesses, published) = (&self.roster.witnesses, self.roster.rounds.published);
        let long_ago = self.now.checked_sub(self.confirmation_timeout());
        let is_hopeless = |since: Option<Duration>| since.is_some() && since <= long_ago;
        let is_blind = self.roster.recovery.is_blind() && self.now <= LAPSE;
        BindingRounds {
            lenient: published.min(witnesses.binding_round(|since| since.is_none())),
            strict: (!is_blind).then(|| published.min(witnesses.binding_round(|_| true))),
            hopeful: (!is_blind || long_ago.is_none())
                .then(|| witnesses.binding_round(is_hopeless)),
        }
    }

    /// Hands back a waiter that must go on waiting.
    fn resume(&mut self, waiter: RoundWaiter, progress: &BindingRounds) -> Option<RoundWaiter> {
        let (reached, reachable) = match waiter.is_strict {
            true => (progress.strict, progress.hopeful),
            false => (Some(progress.lenient), Some(u64::MAX)),
        };
        let is_overdue = reachable < Some(waiter.round)
            || self.now >= waiter.since + self.confirmation_timeout();
        match waiter.then {
            then if reached >= Some(waiter.round) => self.proceed(then),
            Continuation::Reply(call, _) if is_overdue => {
                let detail = "the master cannot make sure that this write outlives it, since it \
                    reaches too few donors or cannot save its roster; try again";
                self.refuse(call, Reason::Unconfirmed, detail);
            }
            _ => return Some(waiter),
        }
        None
    }

    /// How long a write waits for the roster, or for a donor's disk.
    pub(crate) fn confirmation_timeout(&self) -> Duration {
        MAX_CONFIRMATION_WAIT.min(self.config.donor_timeout / 2)
    }
}
