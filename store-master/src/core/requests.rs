//! Following a server's requests through its calls, for the policy, for placement and for the hit
//! rate.
//!
//! One request is several calls: a lookup, a get by each rank, and for each chunk that was computed
//! a second lookup and a put. Only the first is a use of its keys. `docs/hit-rate.md` has the rules.

use smallvec::SmallVec;
use store_protocol::{Keys, Miss, Status};

use super::catalog::Item;
use super::index::Slot;
use super::policy::{Demand, Rhythm};
use super::prompts::{Prompt, PromptId};
use super::tenants::TenantId;
use super::{Core, SessionId};

/// Once this many prompts have gone on from a block, it says nothing of the next one's place or
/// rhythm. From the second number on, the prefix that it ends is worth a further copy.
const SHARED_BRANCHES: u8 = 3;
const WIDELY_SHARED_BRANCHES: u8 = 8;

/// How many keys that nobody asked about may pass for the rest of a client's prompt.
const MAX_GUESSED_KEYS: usize = 1024;

/// Nobody splits a lookup into batches shorter than this.
const MIN_BATCH_KEYS: usize = 128;

/// The longest prefix that is followed over several calls.
const MAX_PREFIX_KEYS: usize = 1 << 14;

/// What the index has under the keys of one call.
pub(super) struct Sighting {
    pub(super) session: SessionId,
    pub(super) tenant: TenantId,
    pub(super) items: Vec<Item>,
    pub(super) hashes: SmallVec<[u64; 64]>,
}

/// What a client did last.
#[derive(Default)]
pub(super) struct Trail {
    /// What its latest calls found, as long as they missed nothing.
    prefix: Vec<Slot>,
    /// Whether those were lookups, which the next call may go on from. A get ends them.
    is_open: bool,
    /// The prompt of its latest put, if it has found nothing since.
    written: Option<PromptId>,
    /// The same, whatever it has found since.
    last_written: Option<PromptId>,
    /// Whether it asks again before it puts, as SGLang does. Keys that it has asked about only once
    /// are then the rest of a prompt whose lookup stopped at the first miss.
    asks_twice: bool,
    /// The most keys that it has asked about at once.
    longest_ask: usize,
    /// Present if its latest lookup seemed to be one batch of a longer one.
    next_batch: Option<Step>,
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

impl Step {
    const OPENING: Self = Self {
        role: Role::Opening,
        depth: 0,
    };
}

impl Trail {
    fn extend(&mut self, seen: &Sighting, verb: Verb, step: Step) {
        let (keys, leading) = (seen.items.len(), seen.leading());
        let is_saving = matches!(step.role, Role::SecondLook | Role::BehindMiss);
        if verb == Verb::Ask {
            self.longest_ask = self.longest_ask.max(keys);
            let role = if is_saving {
                Role::BehindMiss
            } else {
                Role::Further
            };
            let is_full = keys == self.longest_ask
                && keys >= MIN_BATCH_KEYS
                && (is_saving || leading == keys);
            let depth = step.depth + keys;
            self.next_batch = (is_full && depth < MAX_PREFIX_KEYS).then_some(Step { role, depth });
        } else if verb == Verb::Get {
            self.next_batch = None;
        }
        if step.role == Role::SecondLook || matches!(verb, Verb::Stat | Verb::Put) {
            return;
        }
        if !self.is_open || verb == Verb::Get || self.prefix.len() > MAX_PREFIX_KEYS {
            self.prefix.clear();
        }
        let from = leading.saturating_sub(MAX_PREFIX_KEYS);
        self.prefix
            .extend(seen.items[from..leading].iter().flatten());
        self.is_open = verb == Verb::Ask && leading == keys;
        self.written.take_if(|_| leading > 0 && !is_saving);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Ask,
    /// It asks where objects lie, which says nothing of what the client puts next.
    Stat,
    Get,
    Put,
}

impl Sighting {
    pub(super) fn hits(&self) -> impl Iterator<Item = Slot> + Clone {
        self.items.iter().flatten().copied()
    }

    /// How many keys come before the first that is missing.
    pub(super) fn leading(&self) -> usize {
        self.items.iter().take_while(|it| it.is_ok()).count()
    }

    fn misses(&self) -> impl Iterator<Item = (usize, u64)> + Clone {
        let keys = self.items.iter().zip(&self.hashes).enumerate();
        keys.filter_map(|(depth, (item, &hash))| {
            (*item == Err(Status::NotFound)).then_some((depth, hash))
        })
    }
}

impl Core {
    /// Looks for `keys`. With `stops_at_miss`, all that follow a missing one count as missing.
    pub(super) fn sight(&self, session: SessionId, keys: &Keys, stops_at_miss: bool) -> Sighting {
        let tenant = self.tenant_of(session);
        let mut has_stopped = false;
        let look = |key| {
            let key = self.catalog.index.hashed(tenant.key(key));
            let item = match has_stopped {
                true => Err(Status::NotFound),
                false => self.catalog.find_visible(key),
            };
            has_stopped = stops_at_miss && item.is_err();
            (item, key.hash)
        };
        let (items, hashes) = keys.iter().map(look).unzip();
        Sighting {
            session,
            tenant,
            items,
            hashes,
        }
    }

    /// Takes note of a call, and gives the prompt that its missing keys belong to.
    pub(super) fn observe(&mut self, seen: &Sighting, verb: Verb) -> Option<PromptId> {
        let first_miss = seen.misses().next();
        let expected = first_miss.and_then(|(_, hash)| self.prompts.expecting(hash));
        let step = self.step_of(seen, verb, expected);
        self.tick_for(seen, verb, step);
        self.note_uses(seen, verb, step);

        let known = expected
            .map(|(id, _)| id)
            .filter(|_| step.role == Role::SecondLook);
        let id = first_miss.map(|_| known.unwrap_or_else(|| self.begin_prompt(seen, verb, step)));
        if let Some(id) = id.filter(|_| verb != Verb::Put) {
            let misses = seen.misses().map(|(at, hash)| (step.depth + at, hash));
            self.prompts.ask(id, misses, known.is_some());
        }
        if let Some(client) = self.clients.get_mut(&seen.session) {
            client.trail.extend(seen, verb, step);
        }
        id
    }

    /// Places a call in its request. A prompt has `expected` its first missing key, at some depth.
    fn step_of(
        &mut self,
        seen: &Sighting,
        verb: Verb,
        expected: Option<(PromptId, usize)>,
    ) -> Step {
        let first = seen.items.first().and_then(|it| it.ok());
        let first = first.map(|slot| *self.catalog.policy.mark(slot));
        let next = self
            .clients
            .get(&seen.session)
            .and_then(|it| it.trail.next_batch);
        let is_further = next.is_some_and(|it| it.role == Role::Further);
        let second_look = match first {
            _ if verb == Verb::Get => None,
            Some(mark) if mark.demand == Demand::Stranded => Some(mark.depth()),
            // Another rank had less of the prompt than this one.
            Some(mark)
                if mark.demand == Demand::Found
                    && mark.depth() > 0
                    && verb == Verb::Ask
                    && !is_further =>
            {
                Some(mark.depth())
            }
            Some(_) if verb != Verb::Put => None,
            _ => expected.map(|(_, depth)| depth.saturating_sub(seen.leading())),
        };
        if let Some(depth) = second_look {
            return Step {
                role: Role::SecondLook,
                depth,
            };
        }
        let is_head = first.is_some_and(|mark| mark.depth() == 0);
        next.filter(|_| verb == Verb::Ask && !is_head)
            .unwrap_or(Step::OPENING)
    }

    /// The clock stands through a request, so that all its blocks are of one age.
    fn tick_for(&mut self, seen: &Sighting, verb: Verb, step: Step) {
        let (catalog, keys) = (&mut self.catalog, seen.items.len());
        let host = self.clients.get(&seen.session).and_then(|it| it.host);
        let is_found =
            |item: &&Item| item.is_ok_and(|it| catalog.policy.mark(it).demand != Demand::Met);
        match (step.role, verb) {
            (Role::SecondLook, _) => {}
            (Role::Opening, Verb::Get) => match keys - seen.items.iter().filter(is_found).count() {
                0 => {}
                unasked => catalog.advance_clock(unasked),
            },
            (Role::Opening, _)
                if seen
                    .items
                    .first()
                    .is_some_and(|it| it.is_ok_and(|it| catalog.policy.was_just_found(it))) => {}
            (Role::Opening, _) => {
                let is_repeated = |host| {
                    catalog.hosts[host]
                        .opening
                        .repeats(keys, seen.session, self.now)
                };
                match verb == Verb::Ask && host.is_some_and(is_repeated) {
                    true => catalog.policy.advance_later(keys),
                    false => catalog.advance_clock(keys),
                }
            }
            (Role::Further | Role::BehindMiss, _) => catalog.policy.advance_later(keys),
        }
    }

    fn note_uses(&mut self, seen: &Sighting, verb: Verb, step: Step) {
        let (catalog, mut stranded) = (&mut self.catalog, 0);
        let leading = match step.role {
            Role::Opening | Role::Further => seen.leading(),
            Role::SecondLook | Role::BehindMiss => 0,
        };
        // In a loop of their own, so that their cache misses overlap.
        let demands = seen
            .items
            .iter()
            .map(|it| it.map_or(Demand::Met, |it| catalog.policy.mark(it).demand));
        let demands: SmallVec<[_; 128]> = demands.collect();
        for (at, (&item, &hash)) in seen.items.iter().zip(&seen.hashes).enumerate() {
            let Ok(slot) = item else {
                if verb == Verb::Get {
                    catalog.policy.note_vain_get(hash);
                }
                continue;
            };
            let before = demands[at];
            let is_noted = match verb {
                Verb::Get => before != Demand::Met,
                _ => step.role == Role::SecondLook && before != Demand::Met,
            };
            let is_new = !is_noted && catalog.note_use(slot, hash, step.depth + at);
            let is_last_call = verb == Verb::Put || step.role == Role::SecondLook;
            if verb != Verb::Get {
                let is_uncounted = is_new
                    || before == Demand::Found
                    || step.role != Role::SecondLook && before != Demand::Stranded;
                stranded += i64::from(at >= leading && is_uncounted);
                catalog.policy.mark(slot).demand = match at < leading {
                    _ if is_last_call => Demand::Met,
                    true => Demand::Found,
                    false => Demand::Stranded,
                };
            }
        }
        catalog.tenants[seen.tenant].stranded += stranded;
    }

    fn begin_prompt(&mut self, seen: &Sighting, verb: Verb, step: Step) -> PromptId {
        let (missing, (last_depth, _)) = (
            seen.misses().count(),
            seen.misses().last().unwrap_or_default(),
        );
        let mut prompt = Prompt {
            used_at: self.catalog.policy.now(),
            rhythm: Rhythm::of_new(missing),
            last_depth: step.depth + last_depth,
            ..Prompt::default()
        };
        let trail = self.clients.get(&seen.session).map(|it| &it.trail);
        let earlier = trail.filter(|it| it.is_open || verb == Verb::Put);
        let earlier = earlier.map_or(&[][..], |it| &it.prefix);
        let found = seen.items.iter().map_while(|it| it.ok());
        let is_live = |slot: &Slot| self.catalog.is_live(*slot, seen.tenant);
        let Some(anchor) = found
            .clone()
            .last()
            .or(earlier.last().copied().filter(is_live))
        else {
            return self.prompts.insert(prompt);
        };

        let mark = *self.catalog.policy.mark(anchor);
        prompt.anchor = Some(anchor);
        if mark.branches < SHARED_BRANCHES {
            prompt.donor = self.catalog.best_replicas(anchor).next().map(|it| it.donor);
            if mark.rhythm.is_measured() {
                prompt.rhythm = mark.rhythm;
            }
        } else if mark.branches >= WIDELY_SHARED_BRANCHES && self.wants_further_copy(anchor) {
            let prefix: Vec<_> = earlier.iter().copied().chain(found).collect();
            self.copy_shared_prefix(&prefix, seen.tenant);
        }
        self.prompts.insert(prompt)
    }

    /// The prompt of a put, which may turn out to be the rest of the client's previous one.
    pub(super) fn resume_prompt(
        &mut self,
        session: SessionId,
        id: PromptId,
        keys: usize,
    ) -> Prompt {
        let mut prompt = self.prompts.get_mut(id).copied().unwrap_or_default();
        let is_first_put = prompt.writer.is_none();
        prompt.has_ranks |= *prompt.writer.get_or_insert(session) != session;
        if !self.catalog.policy.is_recent(prompt.used_at) {
            prompt.used_at = self.catalog.policy.now();
        }
        let Some(trail) = self.clients.get_mut(&session).map(|it| &mut it.trail) else {
            return prompt;
        };
        trail.asks_twice |= prompt.asks > 1;
        trail.prefix.clear();
        let follows_put = trail.written.replace(id).is_some();
        let previous = trail.last_written.replace(id).filter(|_| is_first_put);
        let Some(previous) = previous.and_then(|it| self.prompts.get_mut(it)).copied() else {
            return prompt;
        };

        if prompt.asks == 0 && prompt.donor.is_none_or(|it| Some(it) == previous.donor) {
            prompt.guessed_keys = previous.guessed_keys + keys;
        }
        if prompt.guessed_keys > MAX_GUESSED_KEYS {
            return Prompt {
                donor: None,
                guessed_keys: 0,
                ..prompt
            };
        }
        let is_sequel = match prompt.asks {
            0 => previous.asks > 0,
            1 => trail.asks_twice,
            _ => false,
        };
        if is_sequel && follows_put {
            previous
                .last
                .into_iter()
                .for_each(|slot| self.catalog.note_sequel(slot));
            (prompt.donor, prompt.stored_keys) = (previous.donor, previous.stored_keys);
            prompt.has_ranks = previous.has_ranks;
            (prompt.rhythm, prompt.asks) = (previous.rhythm, previous.asks);
        }
        prompt
    }

    /// A put of new keys shows that the blocks which were found behind a miss went unused.
    pub(super) fn count_stranded(&mut self, tenant: TenantId) {
        let stranded = &mut self.catalog.tenants[tenant].stranded;
        if let Ok(blocks @ 1..) = u64::try_from(*stranded) {
            *stranded = 0;
            self.count_missed(tenant, Miss::BehindMiss, blocks);
        }
    }

    pub(super) fn count_missed(&mut self, tenant: TenantId, cause: Miss, blocks: u64) {
        self.meter.blocks().add_missed(cause, blocks);
        self.catalog.tenants[tenant]
            .blocks
            .add_missed(cause, blocks);
    }

    /// Takes note of a get, and counts what it serves. One that `is_repeat` serves only what was
    /// found for it and not yet got.
    pub(super) fn observe_get(&mut self, seen: &Sighting, is_repeat: bool) {
        let policy = &mut self.catalog.policy;
        let mut hits = seen.items.iter().flatten();
        let was_asked_for = hits.all(|&slot| policy.mark(slot).demand != Demand::Met);
        if !is_repeat {
            let batch = seen
                .hashes
                .iter()
                .fold(0, |sum: u64, &it| sum.wrapping_add(it));
            if self
                .echoes
                .is_echo(batch, seen.session, was_asked_for, self.now)
            {
                return;
            }
            self.observe(seen, Verb::Get);
        }
        let (mut served, account) = (0, &mut self.catalog.tenants[seen.tenant]);
        for &slot in seen.items.iter().flatten() {
            let demand = std::mem::take(&mut self.catalog.policy.mark(slot).demand);
            served += u64::from(!is_repeat || demand != Demand::Met);
            account.stranded -= i64::from(demand == Demand::Stranded);
        }
        account.blocks.served += served;
        self.meter.blocks().served += served;
    }
}
