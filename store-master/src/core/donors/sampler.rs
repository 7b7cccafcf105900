//! A set of donors, from which the best is found without looking at them all.

use smallvec::SmallVec;

use crate::core::ids::DonorId;

/// A survey looks at this many donors that were the best before, and this many more in turn.
const SHORTLIST: usize = 4;
const IN_TURN: usize = 8;

pub(crate) type Candidates = SmallVec<[DonorId; SHORTLIST + IN_TURN]>;

#[derive(Default)]
pub(crate) struct DonorSampler {
    members: Vec<DonorId>,
    next: usize,
    shortlist: Candidates,
    /// The donor that took the latest prompts, and how many in a row.
    streak: Option<(DonorId, u32)>,
}

impl DonorSampler {
    pub(crate) fn members(&self) -> &[DonorId] {
        &self.members
    }

    pub(crate) fn insert(&mut self, donor: DonorId) {
        self.members.push(donor);
        self.suggest(donor);
    }

    pub(crate) fn remove(&mut self, donor: DonorId) {
        self.members.retain(|it| *it != donor);
        self.shortlist.retain(|it| *it != donor);
    }

    /// Has the next survey look at a donor that is likely to have room.
    pub(crate) fn suggest(&mut self, donor: DonorId) {
        self.shortlist.retain(|it| *it != donor);
        self.shortlist.insert(0, donor);
        self.shortlist.truncate(SHORTLIST);
    }

    /// The donors for a survey to look at: all of a small set.
    pub(crate) fn candidates(&mut self) -> Candidates {
        if self.members.len() <= SHORTLIST + IN_TURN {
            return Candidates::from_slice(&self.members);
        }
        let mut candidates = self.shortlist.clone();
        for _ in 0..IN_TURN {
            self.next = (self.next + 1) % self.members.len();
            let donor = self.members[self.next];
            candidates.extend(Some(donor).filter(|it| !self.shortlist.contains(it)));
        }
        candidates
    }

    /// Takes the outcome of a survey, best first.
    pub(crate) fn remember(&mut self, ranked: impl Iterator<Item = DonorId>) {
        self.shortlist = ranked.take(SHORTLIST).collect();
    }

    /// How many of the latest prompts `donor` took in a row.
    pub(crate) fn streak_of(&self, donor: DonorId) -> u32 {
        self.streak.filter(|it| it.0 == donor).map_or(0, |it| it.1)
    }

    pub(crate) fn note_choice(&mut self, donor: DonorId) {
        self.streak = Some((donor, self.streak_of(donor).saturating_add(1)));
    }
}
