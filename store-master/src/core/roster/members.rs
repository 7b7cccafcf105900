//! The roster as the master has it, and the changes that the next round is to carry.

use std::cmp::Ordering;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use hashbrown::HashMap;
use regex::bytes::{Regex, RegexBuilder};
use store_protocol::{
    Amendment, Commit, DonorIdentity, Id, Member, Missed, Roster, SweepMark, View, fingerprint,
};

use crate::core::donors::Donor;
use crate::core::tables::Garbage;

/// The keys that are remembered for absentees. Past that, those away longest are removed.
pub(super) const MAX_MISSED_KEYS: usize = 1 << 19;

/// What a sweep counts for against that limit.
pub(super) const SWEEP_KEYS: usize = 128;

/// Past these, a sweep counts as one of all its tenant's keys.
const MAX_PATTERNS: usize = 16;
const MAX_PATTERN_BYTES: usize = 512;

/// As much as a client allows.
const MAX_COMPILED_BYTES: usize = 10 << 20;

/// Past that, the one whose grace ends first is removed.
const MAX_ABSENTEES: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct Members {
    roster: Roster,
    /// When each absentee's grace ends.
    deadlines: BTreeMap<u64, Duration>,
    /// The absentees that never reported to this master, and so may hold any key.
    unknown: BTreeSet<u64>,
    /// The present era. Each departure starts one.
    era: Id,
    draft: Option<Draft>,
    /// The latest round that every write must wait for, and the latest with a missed write.
    binding_round: u64,
    missed_round: u64,
    /// `None` for one that is too large, and so counts as matching.
    patterns: HashMap<String, Option<Regex>>,
    pub(crate) garbage: Garbage,
}

#[derive(Default)]
struct Draft {
    is_whole: bool,
    donors: BTreeSet<u64>,
    missed: Vec<Missed>,
}

impl Members {
    pub(crate) fn new(epoch: u64) -> Self {
        Self {
            roster: Roster {
                origin: epoch,
                ..Roster::default()
            },
            ..Self::default()
        }
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.roster
    }

    pub(crate) fn has_absentees(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// Whether some absentee may hold any key at all.
    pub(crate) fn has_unknown_absentees(&self) -> bool {
        !self.unknown.is_empty()
    }

    pub(crate) fn unknown_absentees(&self) -> impl Iterator<Item = &Member> {
        self.unknown.iter().map(|it| &self.roster.members[it])
    }

    /// When a donor went away, if it is awaited. One whose disk has been put back to an earlier state
    /// is not, which shows where it repeats a start count that no take-over explains.
    pub(crate) fn away_since(&self, donor: &Donor) -> Option<Id> {
        let member = self.roster.members.get(&donor.site.donor)?;
        let follows = match member.identity.start_count.cmp(&donor.attempt.0) {
            Ordering::Less => true,
            Ordering::Equal => donor.is(&member.identity) || donor.has_taken_over,
            Ordering::Greater => false,
        };
        member.away_since.filter(|_| follows)
    }

    /// Lists a donor whose manifest agrees with the index. Returns the round that says so.
    pub(crate) fn enrol(&mut self, identity: DonorIdentity, has_disk: bool) -> u64 {
        let donor = identity.donor;
        let member = Member {
            identity,
            has_disk,
            away_since: None,
        };
        self.replace([donor], Some(member));
        self.next_round()
    }

    pub(crate) fn depart(&mut self, donor: u64, era: Id, deadline: Duration) {
        let member = self.roster.members.get_mut(&donor);
        let Some(member) = member.filter(|it| it.away_since.is_none()) else {
            return;
        };
        (member.away_since, self.era) = (Some(era), era);
        self.deadlines.insert(donor, deadline);
        self.draft().donors.insert(donor);
        if self.deadlines.len() > MAX_ABSENTEES {
            let first = self.deadlines.iter().min_by_key(|(_, deadline)| **deadline);
            self.remove(first.map(|(&donor, _)| donor));
        }
    }

    /// Takes donors off, so that they are wiped if they return.
    pub(crate) fn remove(&mut self, donors: impl IntoIterator<Item = u64>) {
        let mut donors = Vec::from_iter(donors);
        donors.retain(|it| self.roster.members.contains_key(it));
        if !donors.is_empty() {
            self.replace(donors, None);
            self.bind();
        }
    }

    /// Removes the absentees whose grace has ended, unless they are on their way back.
    pub(crate) fn expire(&mut self, now: Duration, is_back: impl Fn(u64) -> bool) {
        let overdue = self.deadlines.iter().filter(|(_, end)| **end < now);
        let mut overdue: Vec<_> = overdue.map(|(&donor, _)| donor).collect();
        overdue.retain(|&it| !is_back(it));
        self.remove(overdue);
    }

    /// Records writes that the absentees miss. Returns the round that has them.
    pub(crate) fn note_missed(&mut self, mut keys: Vec<u64>, sweep: Option<SweepMark>) -> u64 {
        if !self.has_absentees() || keys.is_empty() && sweep.is_none() {
            return 0;
        }
        let (era, roster) = (self.era, &self.roster);
        keys.retain(|&it| roster.keys.era_of(it) != Some(era));
        let sweep = sweep.map(|it| within_limits(it, roster.sweeps.keys()));
        let sweeps = Vec::from_iter(sweep.filter(|it| roster.sweeps.get(it) != Some(&era)));
        if !keys.is_empty() || !sweeps.is_empty() {
            let missed = Missed { era, keys, sweeps };
            self.roster.note(missed.clone());
            self.draft().missed.push(missed);
            self.missed_round = self.next_round();
            self.enforce_limit();
        }
        self.missed_round
    }

    /// Awaits the members of an earlier master's roster, who have also missed what this master has
    /// `written`. Its era lies between the earlier master's and this one's own.
    pub(crate) fn inherit(&mut self, earlier: Roster, written: Missed, deadline: Duration) {
        let era = written.era;
        for missed in earlier.whole().missed.into_iter().chain([written]) {
            self.roster.note(Missed {
                era: missed.era.min(era),
                ..missed
            });
        }
        for (donor, mut member) in earlier.members {
            if let Entry::Vacant(entry) = self.roster.members.entry(donor) {
                member.away_since = Some(member.away_since.map_or(era, |it| it.min(era)));
                entry.insert(member);
                self.deadlines.insert(donor, deadline);
                self.unknown.insert(donor);
            }
        }
        self.roster.origin = earlier.origin;
        self.era = self.era.max(era);
        self.roster.prune();
        self.draft().is_whole = true;
        self.enforce_limit();
        self.bind();
    }

    /// Awaits `donor` as if it had gone away with the absentee `model`.
    pub(crate) fn await_like(&mut self, donor: u64, model: u64) {
        let Some(&deadline) = self.deadlines.get(&model) else {
            return;
        };
        let mut member = self.roster.members[&model].clone();
        member.identity.donor = donor;
        self.roster.members.insert(donor, member);
        self.deadlines.insert(donor, deadline);
        self.unknown.insert(donor);
        self.draft().donors.insert(donor);
    }

    /// Tells for each copy that a donor reports whether it may have been removed or replaced.
    pub(crate) fn find_outdated(&mut self, donor: &Donor, copies: &[Commit]) -> Vec<bool> {
        let Some(away_since) = self.away_since(donor) else {
            return vec![true; copies.len()];
        };
        if self.patterns.len() > 4 * MAX_PATTERNS {
            self.patterns.clear();
        }
        let mut sweeps = HashMap::<_, Vec<_>>::new();
        for (mark, _) in (self.roster.sweeps.iter()).filter(|(_, era)| **era >= away_since) {
            let compile = || compile(&mark.pattern);
            self.patterns
                .entry_ref(&mark.pattern)
                .or_insert_with(compile);
            sweeps.entry(&*mark.tenant).or_default().push(&mark.pattern);
        }
        let is_outdated = |copy: &Commit| {
            let (tenant, key) = copy.name();
            let matches = |it: &&String| {
                self.patterns[*it]
                    .as_ref()
                    .is_none_or(|it| it.is_match(key))
            };
            self.roster.keys.era_of(fingerprint(tenant, key)) >= Some(away_since)
                || sweeps.get(tenant).is_some_and(|it| it.iter().any(matches))
        };
        copies.iter().map(is_outdated).collect()
    }

    /// Has every write from now on wait for the next round.
    pub(crate) fn bind(&mut self) {
        self.draft();
        self.binding_round = self.next_round();
    }

    pub(crate) fn binding_round(&self) -> u64 {
        self.binding_round
    }

    pub(crate) fn next_round(&self) -> u64 {
        self.roster.revision.serial + 1
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.draft.is_some()
    }

    /// Makes the changes so far the next revision.
    pub(crate) fn amend(&mut self, epoch: u64, view: View, earlier_views: Vec<View>) -> Amendment {
        let draft = mem::take(&mut self.draft).unwrap_or_default();
        let serial = self.next_round();
        let roster = &mut self.roster;
        roster.revision = Id { epoch, serial };
        (roster.view, roster.earlier_views) = (view, earlier_views);
        if draft.is_whole || serial == 1 {
            return roster.whole();
        }
        let listed = draft.donors.iter().filter_map(|it| roster.members.get(it));
        let removed = draft.donors.iter().copied();
        Amendment {
            revision: roster.revision,
            origin: roster.origin,
            is_whole: false,
            members: listed.cloned().collect(),
            removed: removed
                .filter(|it| !roster.members.contains_key(it))
                .collect(),
            missed: draft.missed,
            view: roster.view.clone(),
            earlier_views: roster.earlier_views.clone(),
        }
    }

    fn draft(&mut self) -> &mut Draft {
        self.draft.get_or_insert_default()
    }

    /// Ends the absence of some donors, with the entry that takes the place of theirs.
    fn replace(&mut self, donors: impl IntoIterator<Item = u64>, entry: Option<Member>) {
        let has_record = !self.roster.keys.is_empty() || !self.roster.sweeps.is_empty();
        let oldest = has_record.then(|| self.roster.oldest_absence());
        for donor in donors {
            self.deadlines.remove(&donor);
            self.unknown.remove(&donor);
            self.roster.members.remove(&donor);
            self.roster
                .members
                .extend(entry.clone().map(|it| (donor, it)));
            self.draft().donors.insert(donor);
        }
        if oldest.is_some_and(|it| it != self.roster.oldest_absence()) {
            if self.roster.oldest_absence().is_none() {
                self.garbage.push(mem::take(&mut self.roster.keys));
            }
            self.roster.prune();
        }
    }

    /// Each step frees about half, so that this seldom walks the record.
    fn enforce_limit(&mut self) {
        while self.roster.keys.len() + self.roster.sweeps.len() * SWEEP_KEYS > MAX_MISSED_KEYS {
            // The keys are hashes, so the first are a fair sample. Each stands for a sweep's worth.
            let keys = &self.roster.keys;
            let sample = keys.iter().take(keys.len().div_ceil(SWEEP_KEYS));
            let sweeps = self.roster.sweeps.values().copied();
            let mut eras: Vec<_> = sample.map(|(_, era)| era).chain(sweeps).collect();
            let middle = eras.len() / 2;
            let (_, &mut median, _) = eras.select_nth_unstable(middle);
            let is_too_far_behind = |it: &&Member| it.away_since.is_some_and(|era| era <= median);
            let behind = self.roster.members.values().filter(is_too_far_behind);
            let behind: Vec<_> = behind.map(|it| it.identity.donor).collect();
            tracing::warn!(
                donors = behind.len(),
                "absent donors have missed too many writes, and are wiped if they return"
            );
            self.remove(behind);
            self.draft().is_whole = true;
            self.draft().missed.clear();
        }
    }
}

/// Drops the pattern of a `mark` that is to join the `known` ones, if that would pass a limit.
pub(super) fn within_limits<'a>(
    mut mark: SweepMark,
    known: impl Iterator<Item = &'a SweepMark>,
) -> SweepMark {
    let others = known.filter(|it| !it.pattern.is_empty() && **it != mark);
    if mark.pattern.len() > MAX_PATTERN_BYTES || others.count() >= MAX_PATTERNS {
        mark.pattern.clear();
    }
    mark
}

fn compile(pattern: &str) -> Option<Regex> {
    let regex = RegexBuilder::new(pattern)
        .size_limit(MAX_COMPILED_BYTES)
        .build();
    regex.ok()
}
