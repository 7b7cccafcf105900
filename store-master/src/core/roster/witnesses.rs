//! The donors that hold copies of the roster, and how far a master with no state could be misled.
//!
//! Such a master believes a revision if a quorum of its view knows of no later one. So a round
//! binds once no earlier revision can find its quorum: enough of the witnesses have the round, have
//! ended, or have gone without a master for so long that they testify no more.

use std::mem;
use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::limits::TESTIMONY_LIFETIME;
use store_protocol::{DonorIdentity, View};

use crate::core::donors::{Donor, Donors};
use crate::core::ids::DonorId;

pub(crate) const MAX_WITNESSES: usize = 8;

/// By when a witness that is out of reach has stopped testifying, however slow its clock.
pub(crate) const LAPSE: Duration = Duration::from_secs(TESTIMONY_LIFETIME.as_secs() * 9 / 8);

/// The round that a witness holds once it testifies no more, which is later than any.
const GONE: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct Witnesses {
    /// The view of the latest round, and the one that the next is to have.
    current: View,
    next: View,
    /// The views that may still find a quorum for some revision.
    open: Vec<OpenView>,
    /// Whether donors have come or gone since the next view was chosen.
    has_turned_over: bool,
    /// Whether a review is due, and whether that may sort all the donors for a better view.
    are_in_doubt: bool,
    may_rebalance: bool,
    /// Whether a view has closed since the latest round listed it, or could with another round.
    wants_round: bool,
}

/// A view, and the rounds that had it. An earlier master's count as the round before they were known.
struct OpenView {
    members: Vec<WitnessState>,
    quorum: usize,
    first_round: u64,
    /// `None` for the current view.
    last_round: Option<u64>,
    /// Every witness had started by then.
    opened_at: Duration,
    /// Since when the witnesses in reach have been too few to close it.
    stuck_since: Option<Duration>,
}

struct WitnessState {
    identity: DonorIdentity,
    /// The latest round that it is known to hold.
    round: u64,
    connection: Option<DonorId>,
    seen_at: Duration,
}

impl Witnesses {
    /// Whether the views call for another round.
    pub(crate) fn have_changed(&self) -> bool {
        self.wants_round || self.next != self.current
    }

    pub(crate) fn has_candidates(&self) -> bool {
        !self.next.witnesses.is_empty()
    }

    /// Gives the view of a new `round`, and the earlier ones that are still open.
    pub(crate) fn start_round(&mut self, round: u64, now: Duration) -> (View, Vec<View>) {
        if self.next != self.current {
            self.current = self.next.clone();
            for view in &mut self.open {
                view.last_round.get_or_insert(round - 1);
            }
            self.open.extend(OpenView::new(&self.current, round, now));
            self.are_in_doubt = true;
        }
        self.close_views();
        self.wants_round = false;
        let earlier = self.open.iter().filter(|it| it.last_round.is_some());
        (self.current.clone(), earlier.map(OpenView::view).collect())
    }

    /// Has the rounds after `round` wait for a view of an earlier master.
    pub(crate) fn inherit(&mut self, view: &View, round: u64, now: Duration) {
        let inherited = OpenView::new(view, round, now).map(|open| OpenView {
            last_round: Some(round),
            opened_at: Duration::ZERO,
            ..open
        });
        self.open.extend(inherited);
        self.are_in_doubt = true;
    }

    pub(crate) fn note_holding(&mut self, witness: DonorId, round: u64) {
        for state in self.members().filter(|it| it.connection == Some(witness)) {
            state.round = state.round.max(round);
        }
        self.close_views();
    }

    /// Notes that a process testifies no more.
    pub(crate) fn retire_witness(&mut self, witness: &DonorIdentity) {
        for state in self.members().filter(|it| it.identity == *witness) {
            state.round = GONE;
        }
        self.are_in_doubt = true;
    }

    pub(crate) fn note_turnover(&mut self) {
        (self.has_turned_over, self.are_in_doubt) = (true, true);
    }

    pub(crate) fn note_tick(&mut self) {
        (self.may_rebalance, self.are_in_doubt) = (true, true);
    }

    /// Catches up with the donors' comings and goings. Says whether there may have been any.
    pub(crate) fn review(&mut self, donors: &Donors, now: Duration) -> bool {
        if !mem::take(&mut self.are_in_doubt) {
            return false;
        }
        let is_sitting = |witness: &&DonorIdentity| {
            let donor = donors.connected_as(witness.donor).map(|it| &donors[it]);
            donor.is_some_and(|it| it.is(witness) && is_able(it))
        };
        let has_vacancy = self.next.witnesses.iter().filter(is_sitting).count() < MAX_WITNESSES;
        if (mem::take(&mut self.may_rebalance) || has_vacancy)
            && mem::take(&mut self.has_turned_over)
        {
            self.next = choose(donors);
        }
        for view in &mut self.open {
            self.wants_round |= view.review(donors, now);
        }
        self.close_views();
        true
    }

    /// The donors to send a round to.
    pub(crate) fn in_reach(&self) -> SmallVec<[DonorId; 2 * MAX_WITNESSES]> {
        let members = self.open.iter().flat_map(|it| &it.members);
        let mut donors: SmallVec<_> = members.filter_map(|it| it.connection).collect();
        donors.sort_unstable();
        donors.dedup();
        donors
    }

    /// Those that keep an earlier view open, and may have ended unnoticed.
    pub(crate) fn missing(&self) -> impl Iterator<Item = &DonorIdentity> {
        let earlier = self.open.iter().filter(|it| it.last_round.is_some());
        let members = earlier.flat_map(|it| &it.members);
        let missing = members.filter(|it| it.connection.is_none() && it.round != GONE);
        missing.map(|it| &it.identity)
    }

    /// The latest round that binds, if only the views for which `counts` is true could mislead.
    pub(crate) fn binding_round(&self, counts: impl Fn(Option<Duration>) -> bool) -> u64 {
        let views = self.open.iter().filter(|it| counts(it.stuck_since));
        let rounds = views.map(|it| it.earliest_credible(|state| state.round));
        rounds.min().unwrap_or(u64::MAX)
    }

    fn members(&mut self) -> impl Iterator<Item = &mut WitnessState> {
        self.open.iter_mut().flat_map(|it| &mut it.members)
    }

    fn close_views(&mut self) {
        let open = self.open.len();
        self.open.retain(|it| it.is_open_with(|state| state.round));
        self.wants_round |= self.open.len() < open;
    }
}

impl OpenView {
    fn new(view: &View, round: u64, now: Duration) -> Option<Self> {
        let state = |identity: &DonorIdentity| WitnessState {
            identity: identity.clone(),
            round: 0,
            connection: None,
            seen_at: now,
        };
        (!view.witnesses.is_empty()).then(|| Self {
            members: view.witnesses.iter().map(state).collect(),
            quorum: view.quorum(),
            first_round: round,
            last_round: None,
            opened_at: now,
            stuck_since: None,
        })
    }

    fn view(&self) -> View {
        let witnesses = self.members.iter().map(|it| it.identity.clone());
        View {
            witnesses: witnesses.collect(),
        }
    }

    /// The earliest revision that a quorum could vouch for, if each witness holds that round.
    fn earliest_credible(&self, round_of: impl Fn(&WitnessState) -> u64) -> u64 {
        let mut rounds: SmallVec<[_; MAX_WITNESSES]> = self.members.iter().map(round_of).collect();
        rounds.sort_unstable();
        rounds[self.quorum - 1].max(self.first_round)
    }

    fn is_open_with(&self, round_of: impl Fn(&WitnessState) -> u64) -> bool {
        self.earliest_credible(round_of) <= self.last_round.unwrap_or(GONE - 1)
    }

    /// Says whether a witness has come back that has yet to be sent a later round.
    fn review(&mut self, donors: &Donors, now: Duration) -> bool {
        let mut has_arrival = false;
        for state in &mut self.members {
            let connection = donors.connected_as(state.identity.donor);
            let connection = connection.filter(|&it| donors[it].is(&state.identity));
            if connection.is_some() {
                state.seen_at = now;
            } else if now > state.seen_at + LAPSE
                || donors.has_successor(&state.identity, self.opened_at)
            {
                state.round = GONE;
            }
            // A parked donor too, whose testimony this master has had already.
            let before = mem::replace(&mut state.connection, connection);
            has_arrival |= connection.is_some() && before != connection;
        }
        let at_best = |state: &WitnessState| state.connection.map_or(state.round, |_| GONE);
        self.stuck_since = (self.is_open_with(at_best)).then(|| self.stuck_since.unwrap_or(now));
        has_arrival && self.last_round.is_some()
    }
}

fn is_able(donor: &Donor) -> bool {
    donor.is_connected() && !donor.is_parked() && donor.leaving.is_none()
}

/// One from each host before a second from any, so that a host's failure takes few.
fn choose(donors: &Donors) -> View {
    let able = donors.iter().map(|(_, it)| it).filter(|it| is_able(it));
    let mut able: Vec<_> = able.collect();
    able.sort_unstable_by_key(|it| (it.host, it.site.donor));
    let hosts = able.chunk_by(|a, b| a.host == b.host);
    let mut ranked: Vec<_> = hosts.flat_map(|it| it.iter().enumerate()).collect();
    ranked.sort_unstable_by_key(|(rank, it)| (*rank, it.site.donor));
    let chosen = ranked.iter().take(MAX_WITNESSES);
    View {
        witnesses: chosen.map(|(_, it)| it.identity()).collect(),
    }
}
