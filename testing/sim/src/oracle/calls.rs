//! What clients' calls, and the answers to them, mean for each key.

use store_master::simulation::SessionId;
use store_protocol::{Call, CallRef, Object, Pinning, PutEnd, Reply, Status};

use super::evictions::allowance_for;
use super::{Oracle, Step, Write, WriteId};
use crate::election::Term;
use crate::keys::{self, Key};
use crate::{Checked, Violation};

type CallId = (SessionId, u64);

/// A call that a core has heard and not answered.
pub(super) struct Pending {
    pub(super) term: Term,
    began: Step,
    keys: Vec<Key>,
    verb: Verb,
    /// The bytes that it may evict.
    pub(super) allowance: u64,
}

enum Verb {
    Read,
    PutStart { replaces: bool, pins_hard: bool },
    PutEnd(Vec<Option<WriteId>>),
    Remove,
    Sweep,
}

impl Pending {
    /// Whether the call may have taken the key's value already.
    pub(super) fn threatens(&self, key: Key) -> bool {
        matches!(
            self.verb,
            Verb::PutStart { .. } | Verb::Remove | Verb::Sweep
        ) && self.keys.contains(&key)
    }
}

impl Oracle {
    /// Whether a master is committing a put, perhaps of a writer that is long dead.
    pub(crate) fn awaits_a_commit(&self) -> bool {
        (self.pending.values()).any(|it| matches!(it.verb, Verb::PutEnd(_)))
    }

    pub(super) fn client_said(&mut self, term: Term, id: CallId, call: &Call) {
        let (keys, verb) = match call {
            Call::Lookup(it) | Call::AwaitLookup(it) => (keys::unpack(&it.keys), Verb::Read),
            Call::Exists(it) => (keys::unpack(&it.keys), Verb::Read),
            Call::Remove(it) => (keys::unpack(&it.keys), Verb::Remove),
            Call::Sweep(it) if it.remove => (keys::ALL.collect(), Verb::Sweep),
            Call::Sweep(it) => (
                keys::ALL.filter(|&key| it.pattern.contains(key)).collect(),
                Verb::Sweep,
            ),
            Call::PutStart(it) => {
                let params = it.params.as_deref();
                let verb = Verb::PutStart {
                    replaces: params.is_some_and(|it| it.replace),
                    pins_hard: params.is_some_and(|it| it.pinning() == Pinning::Hard),
                };
                (keys::unpack(&it.keys), verb)
            }
            Call::PutEnd(PutEnd { put, .. }) | Call::Publish(CallRef { call: put }) => {
                let writes = self.reserved.remove(&(id.0, *put)).unwrap_or_default();
                for &id in writes.iter().flatten() {
                    self.writes[id].awaits_seals = matches!(call, Call::Publish(_));
                    if !std::mem::take(&mut self.writes[id].is_being_written) {
                        self.current.push(id);
                    }
                }
                (Vec::new(), Verb::PutEnd(writes))
            }
            Call::Release(hold) => {
                self.revoked(|it| it == (id.0, hold.call));
                let is_put = |call: &Pending| matches!(call.verb, Verb::PutStart { .. });
                return self.abandon_calls(|it, call| it == (id.0, hold.call) && is_put(call));
            }
            _ => return,
        };
        let allowance = match call {
            Call::PutStart(it) => it
                .lens
                .iter()
                .map(|&len| allowance_for(len, it.replicas))
                .sum(),
            _ => 0,
        };
        let call = Pending {
            allowance,
            term,
            began: self.step,
            keys,
            verb,
        };
        self.pending.insert(id, call);
    }

    /// Ends calls that get no answer, and may or may not have taken effect.
    pub(super) fn abandon_calls(&mut self, test: impl Fn(CallId, &Pending) -> bool) {
        let calls = self.pending.extract_if(.., |&id, call| test(id, call));
        for (_, call) in calls.collect::<Vec<_>>() {
            self.held_allowances
                .entry(call.term)
                .and_modify(|it| *it += call.allowance);
            self.end_call(&call, &[]);
        }
    }

    pub(super) fn answered(&mut self, id: CallId, reply: &Reply) -> Checked {
        let Some(call) = self.pending.remove(&id) else {
            return Ok(());
        };
        let (objects, statuses): (&[_], Vec<_>) = match reply {
            Reply::Located(it) => (&it.objects, it.objects.iter().map(|it| it.status).collect()),
            Reply::Statuses(it) => (&[], it.statuses().collect()),
            _ => (&[], Vec::new()),
        };
        self.end_call(&call, &statuses);
        match &call.verb {
            Verb::Read => self.read(&call, objects, &statuses)?,
            &Verb::PutStart {
                pins_hard,
                replaces,
            } => {
                let reserve =
                    |(&key, object)| self.reserve(call.term, key, object, pins_hard, replaces);
                let writes = call.keys.iter().zip(objects).map(reserve);
                let writes = writes.collect::<Checked<_>>()?;
                self.reserved.insert(id, writes);
            }
            Verb::PutEnd(writes) => {
                for (nth, &write) in writes.iter().enumerate() {
                    if let Some(write) = write {
                        self.end_write(write, statuses.get(nth) == Some(&Status::Done))?;
                    }
                }
            }
            Verb::Remove => {
                for (&key, status) in call.keys.iter().zip(statuses) {
                    if matches!(status, Status::Done | Status::NotFound) {
                        self.supersede(key, call.began, call.term, false);
                    }
                }
            }
            Verb::Sweep => {}
        }
        Ok(())
    }

    /// Releases the values that a call may have taken.
    fn end_call(&mut self, call: &Pending, statuses: &[Status]) {
        for (nth, &key) in call.keys.iter().enumerate() {
            let takes_any = match (&call.verb, statuses.get(nth)) {
                (Verb::Read | Verb::PutEnd(_), _) => return,
                (_, Some(Status::Leased | Status::Exists)) => continue,
                (Verb::Remove | Verb::Sweep, _) | (_, Some(Status::Done)) => true,
                (Verb::PutStart { replaces, .. }, _) => *replaces,
            };
            for id in self.current_of(key) {
                if self.writes[id].is_being_written {
                    continue;
                }
                // Even a plain put replaces a value that lies only on absent donors.
                self.writes[id].is_released |= takes_any || !self.is_in_reach(call.term, id);
            }
        }
    }

    fn read(&mut self, call: &Pending, objects: &[Object], statuses: &[Status]) -> Checked {
        for object in objects.iter().filter(|it| it.status == Status::Done) {
            let id = self.write_of(object.version)?;
            self.writes[id].settled.get_or_insert(self.step);
        }
        let answers = call.keys.iter().zip(statuses);
        for (&key, _) in answers.filter(|it| *it.1 == Status::NotFound) {
            for id in self.current_of(key) {
                if self.is_owed(id) && (self.donors_are_healthy || self.is_in_reach(call.term, id))
                {
                    return Err(self.lost(id, "the master did not find it"));
                }
            }
        }
        Ok(())
    }

    fn reserve(
        &mut self,
        term: Term,
        key: Key,
        object: &Object,
        is_hard_pinned: bool,
        is_upsert: bool,
    ) -> Checked<Option<WriteId>> {
        if object.status == Status::Exists {
            self.said_to_exist(term, key);
        }
        if object.status != Status::Done {
            return Ok(None);
        }
        self.reserved_anew(term, key);
        let (id, version) = (self.writes.len(), object.version);
        if self.by_id.insert(version, id).is_some() {
            return Err(Violation::Protocol(format!("{version:?} was given twice")));
        }
        self.writes.push(Write {
            key,
            version,
            len: object.len as usize,
            is_upsert,
            is_hard_pinned,
            term,
            began: self.step,
            ..Write::default()
        });
        Ok(Some(id))
    }

    fn end_write(&mut self, id: WriteId, is_stored: bool) -> Checked {
        let write = &mut self.writes[id];
        write.settled.get_or_insert(self.step);
        write.is_acknowledged = is_stored;
        // A leaver is lost to the master some time before it is told so.
        let leavers = self.members.values().filter(|it| it.is_leaving);
        write.missed_by.extend(leavers.map(|it| it.donor));
        if is_stored && !write.has_landed {
            return Err(self.lost(id, "no manifest has ever listed it"));
        } else if is_stored {
            let (key, began, term) = (write.key, write.began, write.term);
            let is_plain = !write.is_upsert;
            self.supersede(key, began, term, is_plain);
        }
        Ok(())
    }
}
