//! The one durable record: which donors a later master may believe.
//!
//! A donor is on it before it takes a put, and off it before a write that it missed is acknowledged.

use std::collections::{BTreeSet, VecDeque};

use super::barriers::Sequel;

/// What a master leaves to its successors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    /// The epoch of the master that saved it.
    pub epoch: u64,
    /// The donors whose manifests list nothing that was removed or replaced.
    pub donors: BTreeSet<u64>,
}

/// What a master finds of its predecessors.
#[derive(Clone, Debug)]
pub enum Records {
    /// It has nowhere to keep a roster.
    None,
    /// It has such a place, and that is empty.
    Blank,
    /// The roster that was saved last.
    Kept(Roster),
}

/// Keeps the saved roster in step, one save at a time.
pub(super) struct Registrar {
    /// `None` if there is nowhere to save it.
    donors: Option<BTreeSet<u64>>,
    revision: u64,
    /// The latest revision that took a donor off.
    struck: u64,
    saving: Option<u64>,
    saved: u64,
    /// What is due once each revision is saved.
    due: VecDeque<(u64, Sequel)>,
}

impl Registrar {
    pub(super) fn new(records: Records) -> Self {
        Self {
            donors: match records {
                Records::None => None,
                Records::Blank => Some(BTreeSet::new()),
                Records::Kept(roster) => Some(roster.donors),
            },
            revision: 0,
            struck: 0,
            saving: None,
            saved: 0,
            due: VecDeque::new(),
        }
    }

    /// Puts `donor` on the roster. Hands `sequel` back if it need not wait for that.
    pub(super) fn enrol(&mut self, donor: u64, sequel: Sequel) -> Option<Sequel> {
        if let Some(donors) = &mut self.donors {
            // Saved even if it is there already, to record this master's epoch.
            donors.insert(donor);
            self.revision += 1;
        }
        self.after(self.revision, sequel)
    }

    pub(super) fn strike(&mut self, donor: u64) {
        if self.donors.as_mut().is_some_and(|it| it.remove(&donor)) {
            self.revision += 1;
            self.struck = self.revision;
        }
    }

    /// Hands `sequel` back if every strike so far is saved, and otherwise keeps it until then.
    pub(super) fn after_strikes(&mut self, sequel: Sequel) -> Option<Sequel> {
        self.after(self.struck, sequel)
    }

    /// The roster to save, if it has changed and no save is under way.
    pub(super) fn start_save(&mut self, epoch: u64) -> Option<Roster> {
        if self.saving.is_some() || self.saved == self.revision {
            return None;
        }
        self.saving = Some(self.revision);
        let donors = self.donors.clone()?;
        Some(Roster { epoch, donors })
    }

    /// Notes that the save is durable, and returns what waited for it.
    pub(super) fn end_save(&mut self) -> Vec<Sequel> {
        self.saved = self.saving.take().unwrap_or(self.saved);
        let due = std::mem::take(&mut self.due).into_iter();
        due.filter_map(|(revision, sequel)| self.after(revision, sequel))
            .collect()
    }

    fn after(&mut self, revision: u64, sequel: Sequel) -> Option<Sequel> {
        if revision <= self.saved {
            return Some(sequel);
        }
        self.due.push_back((revision, sequel));
        None
    }
}
