//! Following a server's requests through its calls, for the policy, for placement and for the hit
//! rate.
//!
//! One request is several calls: a lookup, a get by each rank, and for each chunk that was computed
//! a second lookup and a put. Only the first is a use of its keys. A wrong guess here costs hits or
//! skews a count, and never changes what a get returns.

use store_protocol::limits::MAX_BATCH_KEYS;
use store_protocol::{Keys, Status};

use crate::core::Core;
use crate::core::ids::SessionId;
use crate::core::objects::{Hashed, Item};
use crate::core::policy::{Demand, Rhythm};
use crate::core::prompts::{CallKind, CallPosition, Prompt, PromptId, ResolvedKeys, Role};
use crate::core::tables::PREFETCH_KEYS;

/// Once this many prompts have gone on from a block, it says nothing of the next one's place or
/// rhythm. From the second number on, the prefix that it ends is worth a further copy.
const SHARED_BRANCHES: u8 = 3;
const WIDELY_SHARED_BRANCHES: u8 = 8;

impl Core {
    /// Looks for `keys`. With `stops_at_miss`, all that follow a missing one count as missing.
    pub(super) fn resolve(
        &self,
        session: SessionId,
        keys: &Keys,
        stops_at_miss: bool,
    ) -> ResolvedKeys {
        let (tenant, catalog) = (self.tenant_of(session), &self.catalog);
        let is_full = keys.fill_one_call();
        let keys = || keys.iter().map(|key| tenant.key(key));
        let hashes: Vec<_> = keys().map(|key| catalog.index.hash(key)).collect();
        let find = |(at, (key, &hash))| {
            if at % PREFETCH_KEYS == 0 && hashes.len() > 1 {
                let next: &[u64] = &hashes[at..];
                catalog
                    .index
                    .prefetch(&next[..next.len().min(PREFETCH_KEYS)]);
            }
            catalog.find_visible(Hashed { key, hash })
        };
        let found = keys().zip(&hashes).enumerate().map(find);
        let mut items: Vec<_> = match stops_at_miss {
            true => found.take_while(Item::is_ok).collect(),
            false => found.collect(),
        };
        items.resize(hashes.len(), Err(Status::NotFound));
        let leading = items.iter().take_while(|it| it.is_ok()).count();
        let is_cut = is_full && (!stops_at_miss || leading == items.len());
        ResolvedKeys {
            session,
            tenant,
            items,
            hashes,
            leading,
            is_cut,
        }
    }

    /// Takes note of a call, and gives the prompt that its missing keys belong to.
    pub(super) fn observe(&mut self, seen: &ResolvedKeys, kind: CallKind) -> Option<PromptId> {
        let first_miss = seen.misses().next();
        let expected = first_miss.and_then(|(_, hash)| self.prompts.expecting(hash));
        let position = self.position_of(seen, kind, expected.map(|(_, depth)| depth));
        self.tick_for(seen, kind, position);
        self.note_uses(seen, kind, position);

        let known = expected
            .filter(|_| position.role == Role::SecondLook)
            .map(|(id, _)| id);
        let id =
            first_miss.map(|_| known.unwrap_or_else(|| self.begin_prompt(seen, kind, position)));
        // The far end of a batch must not push its first misses out of what is expected.
        let is_far_behind = position.role == Role::BehindMiss && position.depth >= MAX_BATCH_KEYS;
        let asks = matches!(kind, CallKind::Ask | CallKind::Stat | CallKind::Get) && !is_far_behind;
        if let Some(id) = id.filter(|_| asks) {
            let misses = seen.misses().map(|(at, hash)| (position.depth + at, hash));
            self.prompts.ask(id, misses, known.is_some());
        }
        if let Some(client) = self.clients.get_mut(&seen.session) {
            client.history.extend(seen, kind, position);
        }
        id
    }

    /// The prompt of a put, which may turn out to be the rest of the client's previous one.
    pub(super) fn resume_prompt(&mut self, seen: &ResolvedKeys, id: PromptId) -> Prompt {
        let mut prompt = self.prompts.get(id).copied().unwrap_or_default();
        let client = self.clients.get_mut(&seen.session);
        let history = client.map(|it| &mut it.history);
        if let Some(not_last) =
            history.and_then(|it| it.put(id, &mut prompt, seen.items.len(), &self.prompts))
        {
            self.catalog.note_prompt_extended(not_last);
        }
        prompt.has_ranks |= *prompt.writer.get_or_insert(seen.session) != seen.session;
        if !self.catalog.policy.is_recent(prompt.used_at) {
            prompt.used_at = self.catalog.policy.now();
        }
        prompt
    }

    /// Places a call in its request. A prompt may expect its first missing key at some depth.
    fn position_of(
        &mut self,
        seen: &ResolvedKeys,
        kind: CallKind,
        expected_at: Option<usize>,
    ) -> CallPosition {
        let first = seen.first().map(|slot| *self.catalog.policy.mark(slot));
        let client = self.clients.get(&seen.session);
        let next = client.and_then(|it| it.history.next_batch);
        let is_further = next.is_some_and(|it| it.role == Role::Further);
        let is_head = first.is_some_and(|mark| mark.depth() == 0);
        let second_look = match (kind, first.map(|it| (it.demand, it.depth()))) {
            (CallKind::Get, _) => None,
            (_, Some((Demand::Stranded, depth))) => Some(depth),
            // Another rank had less of the prompt than this one.
            (CallKind::Ask, Some((Demand::Found, depth))) if !is_head && !is_further => Some(depth),
            (CallKind::Ask | CallKind::Stat, Some(_)) => None,
            _ => expected_at.map(|depth| depth.saturating_sub(seen.leading)),
        };
        match (second_look, next) {
            (Some(depth), _) => CallPosition {
                role: Role::SecondLook,
                depth,
            },
            (None, Some(next)) if kind == CallKind::Ask && !is_head => next,
            _ => CallPosition {
                role: Role::Opening,
                depth: 0,
            },
        }
    }

    /// The clock stands through a request, so that all its blocks are of one age.
    fn tick_for(&mut self, seen: &ResolvedKeys, kind: CallKind, position: CallPosition) {
        let (catalog, keys) = (&mut self.catalog, seen.items.len());
        match (position.role, kind) {
            (Role::SecondLook, _) | (_, CallKind::Retry) => {}
            (Role::Further | Role::BehindMiss, _) => catalog.policy.advance_later(keys),
            (Role::Opening, CallKind::Get) => {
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
                        .rank_lookup
                        .repeats(keys, seen.session, self.now)
                };
                match kind == CallKind::Ask && host.is_some_and(repeats) {
                    true => catalog.policy.advance_later(keys),
                    false => catalog.advance_clock(keys),
                }
            }
        }
    }

    fn note_uses(&mut self, seen: &ResolvedKeys, kind: CallKind, position: CallPosition) {
        let (catalog, mut stranded) = (&mut self.catalog, 0);
        let is_second_look = position.role == Role::SecondLook;
        let mut is_behind = is_second_look || position.role == Role::BehindMiss;
        let mut head = None;
        for (at, (&item, &hash)) in seen.items.iter().zip(&seen.hashes).enumerate() {
            if at % PREFETCH_KEYS == 0 {
                let next = seen.items[at..].iter().take(PREFETCH_KEYS);
                catalog.policy.prefetch_marks(next.flatten().copied());
            }
            let Ok(slot) = item else {
                if kind == CallKind::Get {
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
            let is_noted = is_open && (is_second_look || kind == CallKind::Get);
            let depth = head.map_or(position.depth + at, |head| at - head);
            let is_new = !is_noted && catalog.note_use(slot, hash, depth);

            let is_counted = match before.demand {
                Demand::Found => false,
                Demand::Stranded => !is_new,
                _ => !is_new && is_second_look,
            };
            catalog.policy.mark(slot).demand = match kind {
                CallKind::Get | CallKind::Upsert | CallKind::Retry => continue,
                CallKind::Put if !is_behind => Demand::Met,
                _ if !is_behind => Demand::Found,
                _ if is_counted && before.demand == Demand::Met => Demand::Met,
                _ if is_second_look || kind == CallKind::Put => Demand::Skipped,
                _ => Demand::Stranded,
            };
            stranded += i64::from(is_behind && !is_counted);
        }
        catalog.tenants[seen.tenant].stranded += stranded;
    }

    fn begin_prompt(
        &mut self,
        seen: &ResolvedKeys,
        kind: CallKind,
        position: CallPosition,
    ) -> PromptId {
        let mut prompt = Prompt {
            used_at: self.catalog.policy.now(),
            rhythm: Rhythm::of_new(seen.misses().count()),
            last_depth: position.depth + seen.misses().next_back().map_or(0, |(at, _)| at),
            ..Prompt::default()
        };
        let client = self.clients.get(&seen.session);
        let earlier = client.map_or(&[][..], |it| it.history.prefix_of(kind));
        let leading = seen.items[..seen.leading].iter().flatten();
        let prefix = earlier.iter().chain(leading).copied();
        let last = prefix.clone().next_back();
        prompt.anchor = last.filter(|&it| self.catalog.is_live(it, seen.tenant));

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
