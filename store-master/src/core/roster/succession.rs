//! Which roster a new master believes: the one that it finds stored, or the donors' copy.
//!
//! Until it knows, the donors that join are parked: connected, and not yet asked for a manifest.

use std::collections::{BTreeMap, BTreeSet};

use store_protocol::{Amendment, DonorIdentity, Id, Join, Member, Missed, Roster, SweepMark};

use super::members::{MAX_MISSED_KEYS, SWEEP_KEYS, within_limits};
use super::witnesses::{LAPSE, MAX_WITNESSES};
use crate::core::Core;
use crate::core::donor::Donor;
use crate::core::donors::DonorId;

/// The member that stands for all the disks of format 1, which a master with no roster believes.
const ANY_MIGRATED: u64 = 0;

/// The views that a donor's copy may list. A master keeps one open only while it is cut off.
const MAX_VIEWS: usize = 1 << 10;

/// The donors whose word is remembered.
const MAX_HEARD: usize = 1 << 16;

pub(in crate::core) struct Succession {
    /// Whether it is still waiting for the donors' word, at its start.
    is_listening: bool,
    /// The stored roster, for that long.
    stored: Option<Roster>,
    /// The origin of that. A copy with another may have been made in ignorance of it.
    origin: Option<u64>,
    /// The revision that it has inherited.
    basis: Option<Id>,
    /// The latest copy that a donor has brought, and whether writes wait for its witnesses yet.
    copy: Option<Roster>,
    is_copy_heeded: bool,
    heard: BTreeMap<DonorIdentity, Testimony>,
    /// All that this master has written, for as long as it may yet inherit from the donors.
    written: Option<Missed>,
    /// The inherited members that have yet to report.
    expected: BTreeSet<u64>,
    has_admitted: bool,
}

/// What a donor that no round of this master has reached says on joining.
struct Testimony {
    donor: u64,
    revision: Id,
    counts: bool,
}

impl Succession {
    pub(super) fn new(stored: Option<Roster>) -> Self {
        Self {
            is_listening: true,
            origin: stored.as_ref().map(|it| it.origin),
            stored,
            basis: None,
            copy: None,
            is_copy_heeded: false,
            heard: BTreeMap::new(),
            written: Some(Missed::default()),
            expected: BTreeSet::new(),
            has_admitted: false,
        }
    }

    pub(in crate::core) fn is_listening(&self) -> bool {
        self.is_listening
    }

    /// Whether it is known that no more donors are about to report.
    pub(in crate::core) fn have_all_reported(&self) -> bool {
        self.basis.is_some() && self.expected.is_empty()
    }

    pub(in crate::core) fn note_report(&mut self, donor: u64) {
        self.expected.remove(&donor);
    }

    pub(in crate::core) fn note_admission(&mut self) {
        self.has_admitted = true;
    }

    /// Whether this master has neither heard of an earlier one nor left a trace for a later one.
    pub(super) fn is_blind(&self) -> bool {
        self.basis.is_none() && !self.has_admitted
    }

    pub(in crate::core) fn note_writes(
        &mut self,
        keys: impl Iterator<Item = u64>,
        sweep: Option<&SweepMark>,
    ) {
        let Some(written) = &mut self.written else {
            return;
        };
        written.keys.extend(keys);
        let sweep = sweep.map(|it| within_limits(it.clone(), written.sweeps.iter()));
        let sweep = sweep.filter(|it| !written.sweeps.contains(it));
        written.sweeps.extend(sweep);
        if written.keys.len() + written.sweeps.len() * SWEEP_KEYS > MAX_MISSED_KEYS {
            self.written = None;
        }
    }

    fn is_contradicted(&self, roster: &Roster) -> bool {
        let mut heard = self.heard.values();
        heard.any(|it| it.contradicts(roster.revision, roster))
    }

    fn is_confirmed(&self, roster: &Roster) -> bool {
        let testifies =
            |witness: &&DonorIdentity| self.heard.get(witness).is_some_and(|it| it.counts);
        let testifying = roster.view.witnesses.iter().filter(testifies).count();
        testifying >= roster.view.quorum().max(1) && !self.is_contradicted(roster)
    }
}

impl Testimony {
    /// A donor that has restarted knows only the epochs on its disk, which may be another store's.
    fn contradicts(&self, revision: Id, roster: &Roster) -> bool {
        self.revision > revision
            && (self.revision.serial > 0 || roster.members.contains_key(&self.donor))
    }
}

impl Core {
    /// Takes what a joining donor knows of earlier masters.
    pub(in crate::core) fn hear(&mut self, join: &mut Join) {
        let copy = join.roster.take().filter(|it| is_within_limits(it));
        if self.ids.is_own(join.revision.epoch) {
            return;
        }
        let testimony = Testimony {
            donor: join.donor,
            revision: join.revision,
            counts: join.may_testify,
        };
        let roster = self.registrar.members.roster();
        if (self.registrar.succession.basis).is_some_and(|it| testimony.contradicts(it, roster)) {
            self.disown();
        }
        let succession = &mut self.registrar.succession;
        if succession.heard.len() < MAX_HEARD {
            succession.heard.insert(join.identity(), testimony);
        } else {
            succession.written = None;
        }
        let known = [&succession.copy, &succession.stored].into_iter().flatten();
        let latest = known.map(|it| it.revision).chain(succession.basis).max();
        if let Some(copy) = copy.filter(|it| Some(it.revision) > latest) {
            (succession.copy, succession.is_copy_heeded) = (Some(Roster::from(*copy)), false);
        }
    }

    /// Inherits a roster if one can be believed by now, and lets go of donors parked for that.
    pub(in crate::core) fn settle_succession(&mut self) {
        let succession = &mut self.registrar.succession;
        if succession.is_listening {
            let is_confirmed =
                (succession.stored.as_ref()).is_some_and(|it| succession.is_confirmed(it));
            if !is_confirmed && self.now < self.config.recovery_wait {
                return;
            }
            self.stop_listening();
        }
        self.weigh_copy();
        for donor in self.catalog.donors.matching(Donor::is_parked) {
            self.await_if_migrated(donor);
            if !self.may_be_vouched_for(donor) {
                self.request_manifest(donor);
            }
        }
    }

    fn stop_listening(&mut self) {
        let succession = &mut self.registrar.succession;
        succession.is_listening = false;
        match succession.stored.take() {
            Some(stored) if !succession.is_contradicted(&stored) => {
                self.heed_views_of(&stored);
                self.inherit(stored);
            }
            Some(_) => {
                tracing::warn!("the stored roster is out of date; a donor knows a later one")
            }
            None => {}
        }
    }

    fn weigh_copy(&mut self) {
        let succession = &mut self.registrar.succession;
        let Some(copy) = succession.copy.take() else {
            return;
        };
        let is_believed = succession.written.is_some()
            && succession.origin.is_none_or(|it| it == copy.origin)
            && succession.is_confirmed(&copy);
        if !std::mem::replace(&mut succession.is_copy_heeded, true) {
            if succession.origin.is_some_and(|it| it != copy.origin) {
                tracing::warn!(
                    "the stored roster is another cluster's, so the donors are about to be wiped; \
                    to keep their objects, stop this master now and delete that roster"
                );
            }
            self.heed_views_of(&copy);
        }
        if is_believed {
            tracing::info!("took the roster over from the donors");
            self.inherit(copy);
            self.registrar.succession.written = None;
        } else {
            self.registrar.succession.copy = Some(copy);
        }
    }

    /// Whatever this master makes of a roster, the next must not find it to be the latest.
    fn heed_views_of(&mut self, roster: &Roster) {
        let registrar = &mut self.registrar;
        let round = registrar.members.next_round() - 1;
        for view in roster.earlier_views.iter().chain([&roster.view]) {
            registrar.witnesses.inherit(view, round, self.now);
        }
        registrar.members.bind();
        registrar.probes.hurry(self.now);
    }

    fn inherit(&mut self, roster: Roster) {
        let succession = &mut self.registrar.succession;
        if succession.written.is_some() {
            succession.basis = Some(roster.revision);
            succession.expected = roster.members.keys().copied().collect();
            self.await_members_of(roster);
        }
    }

    fn await_members_of(&mut self, roster: Roster) {
        let Some(written) = self.registrar.succession.written.clone() else {
            return;
        };
        let era = Id {
            epoch: self.ids.epoch(),
            serial: 0,
        };
        let deadline = self.now + self.config.disk_grace;
        (self.registrar.members).inherit(roster, Missed { era, ..written }, deadline);
    }

    /// Takes back all trust in the inherited roster, of which a later revision has come to light.
    fn disown(&mut self) {
        tracing::warn!("the inherited roster is out of date; a donor knows a later one");
        self.registrar.succession.basis = None;
        for donor in (self.catalog.donors).matching(|it| !it.is_expelled() && !it.is_parked()) {
            self.expel(donor, "it was believed on the word of an outdated roster");
        }
        let members = &mut self.registrar.members;
        members.remove(Vec::from_iter(members.roster().members.keys().copied()));
    }

    fn await_if_migrated(&mut self, id: DonorId) {
        let (donor, succession) = (&self.catalog.donors[id], &self.registrar.succession);
        let roster = self.registrar.members.roster();
        if !donor.report().is_some_and(|it| it.is_migrated)
            || roster.members.contains_key(&donor.site.donor)
        {
            return;
        }
        let donor = donor.site.donor;
        let is_first = succession.origin.is_none()
            && succession.heard.values().all(|it| it.revision.serial == 0);
        if is_first && !roster.members.contains_key(&ANY_MIGRATED) {
            let any = Member {
                has_disk: true,
                ..Member::default()
            };
            self.await_members_of(Roster {
                origin: roster.origin,
                members: [(ANY_MIGRATED, any)].into(),
                ..Roster::default()
            });
        }
        self.registrar.members.await_like(donor, ANY_MIGRATED);
    }

    /// Whether a donor that would be wiped now had better wait for witnesses that are late. It waits
    /// for less than a donor that is starting waits for its master.
    fn may_be_vouched_for(&self, id: DonorId) -> bool {
        let (donor, succession) = (&self.catalog.donors[id], &self.registrar.succession);
        succession.basis.is_none()
            && succession.written.is_some()
            && donor.report().is_some_and(|it| it.has_copies)
            && !(self.registrar.members.roster().members).contains_key(&donor.site.donor)
            && self.now < LAPSE.min(donor.joined_at + self.config.donor_timeout * 7 / 10)
    }
}

fn is_within_limits(copy: &Amendment) -> bool {
    let mut views = copy.earlier_views.iter().chain([&copy.view]);
    copy.earlier_views.len() <= MAX_VIEWS && views.all(|it| it.witnesses.len() <= MAX_WITNESSES)
}
