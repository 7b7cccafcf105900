//! Which roster a new master believes: the one that it finds stored, or the donors' copy.
//!
//! Until it knows, the donors that join are parked: connected, and not yet asked for a manifest.

use store_protocol::{Amendment, Id, Join, Member, Missed, Roster};

use crate::core::Core;
use crate::core::donors::Donor;
use crate::core::ids::DonorId;
use crate::core::roster::{LAPSE, MAX_WITNESSES, Testimony};

/// The member that stands for all the disks of format 1, which a master with no roster believes.
const ANY_MIGRATED: u64 = 0;

/// The views that a donor's copy may list. A master keeps one open only while it is cut off.
const MAX_VIEWS: usize = 1 << 10;

/// The donors whose word is remembered.
const MAX_HEARD: usize = 1 << 16;

impl Core {
    /// Takes what a joining donor knows of earlier masters.
    pub(crate) fn take_testimony(&mut self, join: &mut Join) {
        let copy = join.roster.take().filter(|it| is_within_limits(it));
        if self.catalog.ids.is_own(join.revision.epoch) {
            return;
        }
        let testimony = Testimony {
            donor: join.donor,
            revision: join.revision,
            counts: join.may_testify,
        };
        let roster = self.roster.members.roster();
        if (self.roster.recovery.basis).is_some_and(|it| testimony.contradicts(it, roster)) {
            self.disown();
        }
        let recovery = &mut self.roster.recovery;
        if recovery.heard.len() < MAX_HEARD {
            recovery.heard.insert(join.identity(), testimony);
        } else {
            recovery.written = None;
        }
        let known = [&recovery.copy, &recovery.stored].into_iter().flatten();
        let latest = known.map(|it| it.revision).chain(recovery.basis).max();
        if let Some(copy) = copy.filter(|it| Some(it.revision) > latest) {
            (recovery.copy, recovery.is_copy_heeded) = (Some(Roster::from(*copy)), false);
        }
    }

    /// Inherits a roster if one can be believed by now, and lets go of donors parked for that.
    pub(crate) fn settle_roster(&mut self) {
        let recovery = &mut self.roster.recovery;
        if recovery.is_listening {
            let is_confirmed =
                (recovery.stored.as_ref()).is_some_and(|it| recovery.is_confirmed(it));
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
        let recovery = &mut self.roster.recovery;
        recovery.is_listening = false;
        match recovery.stored.take() {
            Some(stored) if !recovery.is_contradicted(&stored) => {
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
        let recovery = &mut self.roster.recovery;
        let Some(copy) = recovery.copy.take() else {
            return;
        };
        let is_believed = recovery.written.is_some()
            && recovery.origin.is_none_or(|it| it == copy.origin)
            && recovery.is_confirmed(&copy);
        if !std::mem::replace(&mut recovery.is_copy_heeded, true) {
            if recovery.origin.is_some_and(|it| it != copy.origin) {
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
            self.roster.recovery.written = None;
        } else {
            self.roster.recovery.copy = Some(copy);
        }
    }

    /// Whatever this master makes of a roster, the next must not find it to be the latest.
    fn heed_views_of(&mut self, earlier: &Roster) {
        let roster = &mut self.roster;
        let round = roster.members.next_round() - 1;
        for view in earlier.earlier_views.iter().chain([&earlier.view]) {
            roster.witnesses.inherit(view, round, self.now);
        }
        roster.members.bind();
        roster.probes.hurry(self.now);
    }

    fn inherit(&mut self, roster: Roster) {
        let recovery = &mut self.roster.recovery;
        if recovery.written.is_some() {
            recovery.basis = Some(roster.revision);
            recovery.expected = roster.members.keys().copied().collect();
            self.await_members_of(roster);
        }
    }

    fn await_members_of(&mut self, roster: Roster) {
        let Some(written) = self.roster.recovery.written.clone() else {
            return;
        };
        let era = Id {
            epoch: self.catalog.ids.epoch(),
            serial: 0,
        };
        let deadline = self.now + self.config.disk_grace;
        (self.roster.members).inherit(roster, Missed { era, ..written }, deadline);
    }

    /// Takes back all trust in the inherited roster, of which a later revision has come to light.
    fn disown(&mut self) {
        tracing::warn!("the inherited roster is out of date; a donor knows a later one");
        self.roster.recovery.basis = None;
        for donor in (self.catalog.donors).matching(|it| !it.is_expelled() && !it.is_parked()) {
            self.expel(donor, "it was believed on the word of an outdated roster");
        }
        let members = &mut self.roster.members;
        members.remove(Vec::from_iter(members.roster().members.keys().copied()));
    }

    fn await_if_migrated(&mut self, id: DonorId) {
        let (donor, recovery) = (&self.catalog.donors[id], &self.roster.recovery);
        let roster = self.roster.members.roster();
        if !donor.report().is_some_and(|it| it.is_migrated)
            || roster.members.contains_key(&donor.site.donor)
        {
            return;
        }
        let donor = donor.site.donor;
        let is_first =
            recovery.origin.is_none() && recovery.heard.values().all(|it| it.revision.serial == 0);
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
        self.roster.members.await_like(donor, ANY_MIGRATED);
    }

    /// Whether a donor that would be wiped now had better wait for witnesses that are late. It waits
    /// for less than a donor that is starting waits for its master.
    fn may_be_vouched_for(&self, id: DonorId) -> bool {
        let (donor, recovery) = (&self.catalog.donors[id], &self.roster.recovery);
        recovery.basis.is_none()
            && recovery.written.is_some()
            && donor.report().is_some_and(|it| it.has_copies)
            && !(self.roster.members.roster().members).contains_key(&donor.site.donor)
            && self.now < LAPSE.min(donor.joined_at + self.config.donor_timeout * 7 / 10)
    }
}

fn is_within_limits(copy: &Amendment) -> bool {
    let mut views = copy.earlier_views.iter().chain([&copy.view]);
    copy.earlier_views.len() <= MAX_VIEWS && views.all(|it| it.witnesses.len() <= MAX_WITNESSES)
}
