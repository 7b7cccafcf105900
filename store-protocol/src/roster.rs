//! The roster: the donors whose manifests a master may believe, and the writes that each has missed.
//!
//! A master changes it in rounds. Each round's [`Amendment`] is saved, and then sent to a few donors,
//! the witnesses, from which a master that has lost its state takes the roster over.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Id, MissedKeys};

/// What the amendments up to one revision add up to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    /// The epoch of the master that made the latest amendment, and the number of that round.
    pub revision: Id,
    /// The epoch of the master that began this roster. Its successors keep that.
    pub origin: u64,
    /// By the donor's id.
    pub members: BTreeMap<u64, Member>,
    /// The keys that absent members have missed a write of.
    pub keys: MissedKeys,
    /// The sweeps that they have missed, each with the era of the latest.
    pub sweeps: BTreeMap<SweepMark, Id>,
    /// The witnesses of this revision.
    pub view: View,
    /// Those of earlier revisions, as far as a quorum of them may know of no later one.
    pub earlier_views: Vec<View>,
}

/// One round's changes to a [`Roster`].
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Amendment {
    /// The new [`Roster::revision`].
    #[prost(message, required, tag = "1")]
    pub revision: Id,
    /// The new [`Roster::origin`].
    #[prost(fixed64, tag = "2")]
    pub origin: u64,
    /// Whether it replaces the roster. If not, it follows the round before its own.
    #[prost(bool, tag = "3")]
    pub is_whole: bool,
    /// The members that are new or have changed.
    #[prost(message, repeated, tag = "4")]
    pub members: Vec<Member>,
    /// The donors that are members no more.
    #[prost(fixed64, repeated, tag = "5")]
    pub removed: Vec<u64>,
    /// Further writes that members have missed.
    #[prost(message, repeated, tag = "6")]
    pub missed: Vec<Missed>,
    /// The new [`Roster::view`].
    #[prost(message, required, tag = "7")]
    pub view: View,
    /// The new [`Roster::earlier_views`].
    #[prost(message, repeated, tag = "8")]
    pub earlier_views: Vec<View>,
}

/// A donor on the roster.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Member {
    /// The process that last joined.
    #[prost(message, required, tag = "1")]
    pub identity: DonorIdentity,
    /// Whether its copies can outlive that process.
    #[prost(bool, tag = "2")]
    pub has_disk: bool,
    /// The era that began when it went away. It has missed the writes of that era and later ones.
    #[prost(message, optional, tag = "3")]
    pub away_since: Option<Id>,
}

/// A donor in one process.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct DonorIdentity {
    /// [`Join::donor`](crate::Join::donor).
    #[prost(fixed64, tag = "1")]
    pub donor: u64,
    /// [`Join::start_count`](crate::Join::start_count).
    #[prost(uint64, tag = "2")]
    pub start_count: u64,
    /// [`Join::address`](crate::Join::address).
    #[prost(string, tag = "3")]
    pub address: String,
    /// [`Join::incarnation`](crate::Join::incarnation).
    #[prost(fixed64, tag = "4")]
    pub incarnation: u64,
}

/// The donors that are sent some rounds of the roster.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct View {
    /// In no order.
    #[prost(message, repeated, tag = "1")]
    pub witnesses: Vec<DonorIdentity>,
}

/// Writes that absent members have missed.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Missed {
    /// When they were made.
    #[prost(message, required, tag = "1")]
    pub era: Id,
    /// The [fingerprints](fingerprint) of the keys that were put or removed.
    #[prost(fixed64, repeated, tag = "2")]
    pub keys: Vec<u64>,
    /// The removals whose keys the master could not list.
    #[prost(message, repeated, tag = "3")]
    pub sweeps: Vec<SweepMark>,
}

/// The keys that a [`Sweep`](crate::Sweep) was to remove.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
pub struct SweepMark {
    /// The tenant's name, or empty for the default one.
    #[prost(string, tag = "1")]
    pub tenant: String,
    /// A regular expression. The empty one matches every key.
    #[prost(string, tag = "2")]
    pub pattern: String,
}

/// The hash of a key that rosters keep, so it never changes. `tenant` is empty for the default one.
pub fn fingerprint(tenant: &str, key: &[u8]) -> u64 {
    xxh3_64_with_seed(key, xxh3_64(tenant.as_bytes()))
}

impl Roster {
    /// Whether `amendment` replaces this roster, or is its next round.
    pub fn is_followed_by(&self, amendment: &Amendment) -> bool {
        amendment.is_whole || self.revision.serial.checked_add(1) == Some(amendment.revision.serial)
    }

    /// Takes an amendment that [follows](Self::is_followed_by) it.
    pub fn apply(&mut self, amendment: Amendment) {
        if amendment.is_whole {
            *self = Self::default();
        }
        (self.revision, self.origin) = (amendment.revision, amendment.origin);
        (self.view, self.earlier_views) = (amendment.view, amendment.earlier_views);
        let oldest = self.oldest_absence();
        for donor in amendment.removed {
            self.members.remove(&donor);
        }
        for member in amendment.members {
            self.members.insert(member.identity.donor, member);
        }
        let adds_older = (amendment.missed.iter()).any(|it| oldest.is_none_or(|era| it.era < era));
        amendment.missed.into_iter().for_each(|it| self.note(it));
        if adds_older || self.oldest_absence() != oldest {
            self.prune();
        }
    }

    /// Adds some missed writes.
    pub fn note(&mut self, Missed { era, keys, sweeps }: Missed) {
        for key in keys {
            self.keys.note(key, era);
        }
        for mark in sweeps {
            let known = self.sweeps.entry(mark).or_default();
            *known = era.max(*known);
        }
    }

    /// The era in which the member that has been away longest went, if any is away.
    pub fn oldest_absence(&self) -> Option<Id> {
        self.members.values().filter_map(|it| it.away_since).min()
    }

    /// Drops the writes that no member has missed.
    pub fn prune(&mut self) {
        let oldest = self.oldest_absence();
        let is_missed = |era| oldest.is_some_and(|oldest| era >= oldest);
        self.keys.retain(is_missed);
        self.sweeps.retain(|_, era| is_missed(*era));
    }

    /// The amendment that makes any roster this one.
    pub fn whole(&self) -> Amendment {
        let mut eras = BTreeMap::<Id, Missed>::new();
        for stretch in self.keys.stretches() {
            let missed = eras.entry(stretch[0].1).or_default();
            missed.keys.extend(stretch.iter().map(|it| it.0));
        }
        for (mark, &era) in &self.sweeps {
            eras.entry(era).or_default().sweeps.push(mark.clone());
        }
        let missed = eras.into_iter().map(|(era, it)| Missed { era, ..it });
        Amendment {
            revision: self.revision,
            origin: self.origin,
            is_whole: true,
            members: self.members.values().cloned().collect(),
            removed: Vec::new(),
            missed: missed.collect(),
            view: self.view.clone(),
            earlier_views: self.earlier_views.clone(),
        }
    }
}

impl From<Amendment> for Roster {
    fn from(whole: Amendment) -> Self {
        let mut roster = Self::default();
        roster.apply(whole);
        roster
    }
}

impl View {
    /// How many of its witnesses must say that they know of no later revision, for this one to be
    /// believed. So a later round binds once all but fewer than that have it.
    pub fn quorum(&self) -> usize {
        self.witnesses.len() - self.witnesses.len() / 4
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn era(serial: u64) -> Id {
        Id { epoch: 1, serial }
    }

    fn member(donor: u64, away_since: Option<Id>) -> Member {
        Member {
            identity: DonorIdentity {
                donor,
                ..DonorIdentity::default()
            },
            has_disk: false,
            away_since,
        }
    }

    #[test]
    fn a_write_is_kept_for_as_long_as_a_member_has_missed_it() {
        let missed = |at, key| Missed {
            era: era(at),
            keys: vec![key],
            sweeps: Vec::new(),
        };
        let mut roster = Roster::from(Amendment {
            members: vec![member(1, Some(era(1))), member(2, Some(era(2)))],
            missed: vec![missed(1, 10), missed(2, 20)],
            ..Amendment::default()
        });
        assert_eq!(Roster::from(roster.whole()), roster);

        roster.apply(Amendment {
            members: vec![member(1, None)],
            ..Amendment::default()
        });
        assert_eq!(Vec::from_iter(roster.keys.iter()), [(20, era(2))]);
        roster.apply(Amendment {
            removed: vec![2],
            ..Amendment::default()
        });
        assert!(roster.keys.is_empty());
    }

    #[test]
    fn fingerprints_are_those_of_stored_rosters() {
        let fingerprints = [fingerprint("", b"key"), fingerprint("red", b"key")];
        assert_eq!(fingerprints, [4632669966235732483, 11744870056720324902]);
    }
}
