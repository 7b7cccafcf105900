//! Following a server's requests through its calls, for the policy, for placement and for the hit
//! rate.
//!
//! One request is several calls: a lookup, a get by each rank, and for each chunk that was computed
//! a second lookup and a put. Only the first is a use of its keys. A wrong guess here costs hits or
//! skews a count, and never changes what a get returns.

mod hits;
mod prompts;
mod trail;

use store_protocol::limits::MAX_BATCH_KEYS;
use store_protocol::{Keys, Status};

pub(super) use self::prompts::{Prompt, PromptId, Prompts};
pub(super) use self::trail::Trail;
use super::catalog::Item;
use super::index::{Hashed, Slot};
use super::policy::{Demand, Rhythm};
use super::tenants::TenantId;
use super::{Core, SessionId};

/// Once this many prompts have gone on from a block, it says nothing of the next one's place or
/// rhythm. From the second number on, the prefix that it ends is worth a further copy.
const SHARED_BRANCHES: u8 = 3;
const WIDELY_SHARED_BRANCHES: u8 = 8;

/// What the index has under the keys of one call.
pub(super) struct Sighting {
    session: SessionId,
    pub(super) tenant: TenantId,
    pub(super) items: Vec<Item>,
    pub(super) hashes: Vec<u64>,
    /// How many keys come before the first that has no object.
    pub(super) leading: usize,
    /// Whether the call is as long as one can be and has not stopped at a miss, so that its batch
    /// goes on in the next.
    is_cut: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Ask,
    /// It asks where objects lie, which says nothing of what the client puts next.
    Stat,
    Get,
    Put,
    Upsert,
    /// A put or an upsert that has had to wait, and was seen when it came.
    Retry,
}

/// A call's place in its request.
#[derive(Clone, Copy)]
struct Step {
    role: Role,
    /// That of its first key in the prompt.
    depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Opening,
    /// A further batch of a lookup that has missed nothing so far.
    Further,
    /// It names keys again that have been computed since.
    SecondLook,
    /// The same, for keys that the lookup did not get to.
    BehindMiss,
}

impl Sighting {
    pub(super) fn hits(&self) -> impl Iterator<Item = Slot> + Clone {
        self.items.iter().flatten().copied()
    }

    fn first(&self) -> Option<Slot> {
        self.items.first()?.ok()
    }

    /// The position and the hash of each key that is missing.
    fn misses(&self) -> impl DoubleEndedIterator<Item = (usize, u64)> {
        let rest = self.leading..self.items.len();
        rest.filter(|&at| self.items[at] == Err(Status::NotFound))
            .map(|at| (at, self.hashes[at]))
    }
}

impl Core {
    /// Looks for `keys`. With `stops_at_miss`, all that follow a missing one count as missing.
    pub(super) fn sight(&self, session: SessionId, keys: &Keys, stops_at_miss: bool) -> Sighting {
        let (tenant, catalog) = (self.tenant_of(session), &self.catalog);
        let is_full = keys.fill_one_call();
        let keys = || keys.iter().map(|key| tenant.key(key));
        // Hashed apart, so that the cache misses of the search can overlap.
        let hashes: Vec<_> = keys().map(|key| catalog.index.hash(key)).collect();
        let found = keys()
            .zip(&hashes)
            .map(|(key, &hash)| catalog.find_visible(Hashed { key, hash }));
        let mut items: Vec<_> = match stops_at_miss {
            true => found.take_while(Item::is_ok).collect(),
            false => found.collect(),
        };
        items.resize(hashes.len(), Err(Status::NotFound));
        let leading = items.iter().take_while(|it| it.is_ok()).count();
        let is_cut = is_full && (!stops_at_miss || leading == items.len());
        Sighting {
            session,
            tenant,
            items,
            hashes,
            leading,
            is_cut,
        }
    }

    /// Takes note of a call, and gives the prompt that its missing keys belong to.
    pub(super) fn observe(&mut self, seen: &Sighting, verb: Verb) -> Option<PromptId> {
        let first_miss = seen.misses().next();
        let expected = first_miss.and_then(|(_, hash)| self.prompts.expecting(hash));
        let step = self.step_of(seen, verb, expected.map(|(_, depth)| depth));
        self.tick_for(seen, verb, step);
        self.note_uses(seen, verb, step);

        let known = expected
            .filter(|_| step.role == Role::SecondLook)
            .map(|(id, _)| id);
        let id = first_miss.map(|_| known.unwrap_or_else(|| self.begin_prompt(seen, verb, step)));
        // The far end of a batch must not push its first misses out of what is expected.
        let is_far_behind = step.role == Role::BehindMiss && step.depth >= MAX_BATCH_KEYS;
        let asks = matches!(verb, Verb::Ask | Verb::Stat | Verb::Get) && !is_far_behind;
        if let Some(id) = id.filter(|_| asks) {
            let misses = seen.misses().map(|(at, hash)| (step.depth + at, hash));
            self.prompts.ask(id, misses, known.is_some());
        }
        if let Some(client) = self.clients.get_mut(&seen.session) {
            client.trail.extend(seen, verb, step);
        }
        id
    }

    /// The prompt of a put, which may turn out to be the rest of the client's previous one.
    pub(super) fn resume_prompt(&mut self, seen: &Sighting, id: PromptId) -> Prompt {
        let mut prompt = self.prompts.get(id).copied().unwrap_or_default();
        let trail = self.clients.get_mut(&seen.session).map(|it| &mut it.trail);
        if let Some(not_last) =
            trail.and_then(|it| it.put(id, &mut prompt, seen.items.len(), &self.prompts))
        {
            self.catalog.note_sequel(not_last);
        }
        prompt.has_ranks |= *prompt.writer.get_or_insert(seen.session) != seen.session;
        if !self.catalog.policy.is_recent(prompt.used_at) {
            prompt.used_at = self.catalog.policy.now();
        }
        prompt
    }

    /// Places a call in its request. A prompt may expect its first missing key at some depth.
    fn step_of(&mut self, seen: &Sighting, verb: Verb, expected_at: Option<usize>) -> Step {
        let first = seen.first().map(|slot| *self.catalog.policy.mark(slot));
        let next = self
            .clients
            .get(&seen.session)
            .and_then(|it| it.trail.next_batch);
        let is_further = next.is_some_and(|it| it.role == Role::Further);
        let is_head = first.is_some_and(|mark| mark.depth() == 0);
        let second_look = match (verb, first.map(|it| (it.demand, it.depth()))) {
            (Verb::Get, _) => None,
            (_, Some((Demand::Stranded, depth))) => Some(depth),
            // Another rank had less of the prompt than this one.
            (Verb::Ask, Some((Demand::Found, depth))) if !is_head && !is_further => Some(depth),
            (Verb::Ask | Verb::Stat, Some(_)) => None,
            _ => expected_at.map(|depth| depth.saturating_sub(seen.leading)),
        };
        match (second_look, next) {
            (Some(depth), _) => Step {
                role: Role::SecondLook,
                depth,
            },
            (None, Some(next)) if verb == Verb::Ask && !is_head => next,
            _ => Step {
                role: Role::Opening,
                depth: 0,
            },
        }
    }

    /// The clock stands through a request, so that all its blocks are of one age.
    fn tick_for(&mut self, seen: &Sighting, verb: Verb, step: Step) {
        let (catalog, keys) = (&mut self.catalog, seen.items.len());
        match (step.role, verb) {
            (Role::SecondLook, _) | (_, Verb::Retry) => {}
            (Role::Further | Role::BehindMiss, _) => catalog.policy.advance_later(keys),
            (Role::Opening, Verb::Get) => {
                let found = seen
                    .hits()
                    .filter(|&it| catalog.policy.mark(it).demand != Demand::Met);
                match keys - found.count() {
                    0 => {}
                    unasked => catalog.advance_clock(unasked),
                }
            }
            (Role::Opening, _)
                if seen
                    .first()
                    .is_some_and(|it| catalog.policy.was_just_found(it)) => {}
            (Role::Opening, _) => {
                let host = self.clients.get(&seen.session).and_then(|it| it.host);
                let repeats = |host| {
                    catalog.hosts[host]
                        .opening
                        .repeats(keys, seen.session, self.now)
                };
                match verb == Verb::Ask && host.is_some_and(repeats) {
                    true => catalog.policy.advance_later(keys),
                    false => catalog.advance_clock(keys),
                }
            }
        }
    }

    fn note_uses(&mut self, seen: &Sighting, verb: Verb, step: Step) {
        let (catalog, mut stranded) = (&mut self.catalog, 0);
        let is_second_look = step.role == Role::SecondLook;
        let mut is_behind = is_second_look || step.role == Role::BehindMiss;
        let mut head = None;
        for (at, (&item, &hash)) in seen.items.iter().zip(&seen.hashes).enumerate() {
            let Ok(slot) = item else {
                if verb == Verb::Get {
                    catalog.policy.note_vain_get(hash);
                }
                is_behind = true;
                continue;
            };
            let before = *catalog.policy.mark(slot);
            // The call goes on with the keys of another prompt.
            if is_behind && before.depth() == 0 && at > 0 {
                (is_behind, head) = (false, Some(at));
            }
            let is_open = matches!(before.demand, Demand::Found | Demand::Stranded);
            let is_noted = is_open && (is_second_look || verb == Verb::Get);
            let depth = head.map_or(step.depth + at, |head| at - head);
            let is_new = !is_noted && catalog.note_use(slot, hash, depth);

            let is_counted = match before.demand {
                Demand::Found => false,
                Demand::Stranded => !is_new,
                _ => !is_new && is_second_look,
            };
            catalog.policy.mark(slot).demand = match verb {
                Verb::Get | Verb::Upsert | Verb::Retry => continue,
                Verb::Put if !is_behind => Demand::Met,
                _ if !is_behind => Demand::Found,
                _ if is_counted && before.demand == Demand::Met => Demand::Met,
                _ if is_second_look || verb == Verb::Put => Demand::Skipped,
                _ => Demand::Stranded,
            };
            stranded += i64::from(is_behind && !is_counted);
        }
        catalog.tenants[seen.tenant].stranded += stranded;
    }

    fn begin_prompt(&mut self, seen: &Sighting, verb: Verb, step: Step) -> PromptId {
        let mut prompt = Prompt {
            used_at: self.catalog.policy.now(),
            rhythm: Rhythm::of_new(seen.misses().count()),
            last_depth: step.depth + seen.misses().next_back().map_or(0, |(at, _)| at),
            ..Prompt::default()
        };
        let client = self.clients.get(&seen.session);
        let earlier = client.map_or(&[][..], |it| it.trail.prefix_of(verb));
        let prefix = earlier
            .iter()
            .chain(seen.items[..seen.leading].iter().flatten())
            .copied();
        prompt.anchor = prefix
            .clone()
            .next_back()
            .filter(|&it| self.catalog.is_live(it, seen.tenant));

        if let Some(anchor) = prompt.anchor {
            let mark = *self.catalog.policy.mark(anchor);
            if mark.branches < SHARED_BRANCHES {
                prompt.donor = self.catalog.best_replicas(anchor).next().map(|it| it.donor);
                prompt.rhythm = Some(mark.rhythm)
                    .filter(|it| it.is_measured())
                    .unwrap_or(prompt.rhythm);
            } else if mark.branches >= WIDELY_SHARED_BRANCHES && self.wants_further_copy(anchor) {
                self.copy_shared_prefix(&Vec::from_iter(prefix), seen.tenant);
            }
        }
        self.prompts.insert(prompt)
    }
}
