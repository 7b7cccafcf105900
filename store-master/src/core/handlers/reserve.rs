//! Placing the keys of one put, as a part of their prompt.

use std::time::Duration;

use store_protocol::limits::MAX_PREFERRED;
use store_protocol::{Keys, Miss, PinAndGroup, PutParams, PutStart, Status};

use super::upsert::recalled_for;
use crate::core::Core;
use crate::core::catalog::{NewObject, PlacementOptions, Targets};
use crate::core::ids::{DonorId, SessionId};
use crate::core::objects::{Hashed, Item, Phase};
use crate::core::policy::{Demand, Worth};
use crate::core::prompts::{CallKind, Prompt, Shape};
use crate::core::space::footprint;

/// The head of a prompt is stored whatever it is worth: so many keys, or this share of the store.
const MIN_STORED_KEYS: usize = 32;
const MIN_STORED_SHARE: usize = 64;

/// A put that is being placed.
struct PutBatch<'a> {
    options: PlacementOptions<'a>,
    replaces: bool,
    /// Whether it has reserved a key that may have a value, visible or not.
    supersedes: bool,
    prompt: Prompt,
    /// Whether the prompt's tail may give way at once, and whether it has begun to.
    may_decline: bool,
    is_cut: bool,
}

impl Core {
    /// Gives each key of a put an unfinished object, or the reason why it has none. Also says
    /// whether publishing those may take a value away.
    pub(super) fn reserve_batch(
        &mut self,
        session: SessionId,
        start: &PutStart,
        has_waited: bool,
    ) -> (Vec<Item>, bool) {
        let plain = PutParams::default();
        let params = start.params.as_deref().unwrap_or(&plain);
        // The keys that are there count as used first, or their own batch could evict them.
        let seen = self.resolve(session, &start.keys, false);
        (self.catalog.policy).prefetch_ghosts(seen.misses().map(|(_, hash)| hash));
        let kind = match params.replace {
            _ if has_waited => CallKind::Retry,
            true => CallKind::Upsert,
            false => CallKind::Put,
        };
        let id = self.observe(&seen, kind);
        self.count_stranded(seen.tenant);
        let prompt = id.map(|id| self.resume_prompt(&seen, id));
        let prompt = prompt.unwrap_or(Prompt {
            used_at: self.catalog.policy.now(),
            ..Prompt::default()
        });

        let named = |name: &String| self.catalog.donors.named(name).iter().take(MAX_PREFERRED);
        let prefer: Vec<_> = params.prefer.iter().flat_map(named).copied().collect();
        let soft_pin = params.soft_pin_micros.map(Duration::from_micros);
        let soft_pin = soft_pin.unwrap_or(self.config.soft_pin_ttl);
        let catalog = &self.catalog;
        let mut batch = PutBatch {
            options: PlacementOptions {
                replicas: start.replicas as usize,
                targets: self.targets(session, start, &prompt, &prefer),
                allowance: catalog.allowance_of(seen.tenant),
                pinning: params.pinning(),
                soft_pin_end: self.now + soft_pin.min(self.config.max_soft_pin_ttl),
                has_waited,
                has_displaced: false,
            },
            replaces: params.replace,
            supersedes: false,
            prompt,
            // Only a plain fill of the cache, where what gives way to it would be lost.
            may_decline: prompt.asks > 0
                && catalog.tenants[seen.tenant].asks_first()
                && (start.replicas, params) == (1, &plain)
                && catalog.evict_from_memory
                && !catalog.has_disks,
            is_cut: false,
        };

        let mut groups = params.groups.as_ref().map(Keys::iter);
        let keys = start.keys.iter().zip(&start.lens).zip(&seen.hashes);
        let reserve = |(at, ((key, &len), &hash))| {
            let key = Hashed {
                key: seen.tenant.key(key),
                hash,
            };
            let depth = self.prompts.take(hash).unwrap_or(at);
            let group = groups.as_mut().and_then(Iterator::next);
            let recalled = recalled_for(params, at);
            let item = self.reserve_key(&mut batch, key, len, group, recalled, depth);
            if let Some(id) = id.filter(|_| item == Err(Status::Again)) {
                self.prompts.expect(hash, id, depth);
            }
            item
        };
        let items = keys.enumerate().map(reserve).collect();
        id.into_iter()
            .for_each(|id| self.prompts.update(id, |it| *it = batch.prompt));
        (items, batch.supersedes)
    }

    fn targets<'a>(
        &self,
        session: SessionId,
        start: &'a PutStart,
        prompt: &Prompt,
        prefer: &'a [DonorId],
    ) -> Targets<'a> {
        let (donors, client) = (&self.catalog.donors, self.clients.get(&session));
        let host = client.and_then(|it| it.host);
        let homes = client
            .filter(|_| host.is_some())
            .map_or(&[][..], |it| donors.named(&it.home));
        let takes_puts = |it: &DonorId| donors[*it].takes_puts(self.now);
        let own = homes.iter().copied().find(takes_puts);
        // Ranks that each lend memory share a fate without sharing a donor.
        let is_fellows = |it: &DonorId| {
            prompt.has_ranks && own.is_some() && donors.get(*it).map(|it| it.host) == host
        };
        let footprints = start.lens.iter().map(|&len| footprint(len));
        let bytes = footprints.fold(0, u64::saturating_add);
        let has_fellows = host.is_some_and(|it| self.catalog.hosts[it].clients > 1);
        let shape = Shape {
            keys: start.lens.len(),
            bytes,
        };
        Targets {
            avoid: &start.avoid,
            prefer,
            prompt: prompt.donor.filter(|it| !is_fellows(it)),
            own,
            host,
            rank: has_fellows.then_some((session, shape)),
            prompt_keys: prompt.last_depth + 1,
            bytes_left: bytes,
            ..Targets::default()
        }
    }

    fn reserve_key(
        &mut self,
        batch: &mut PutBatch<'_>,
        hashed: Hashed<'_>,
        len: u64,
        group: Option<&[u8]>,
        recalled: Option<&PinAndGroup>,
        depth: usize,
    ) -> Item {
        let (catalog, key, prompt) = (&self.catalog, hashed.key, &mut batch.prompt);
        let old = catalog.index.find_hashed(hashed, Phase::Live);
        let is_visible = old.is_some_and(|old| catalog.is_visible(old));
        if !Keys::is_valid(key.bytes) {
            return Err(Status::InvalidKey);
        } else if len == 0 {
            return Err(Status::EmptyValue);
        } else if let Some(old) = old.filter(|_| is_visible && !batch.replaces) {
            // This writer too takes the key for stored.
            return Err(match self.catalog.secure(old) {
                true => Status::Exists,
                false => Status::Again,
            });
        } else if self.awaits_donors()
            || catalog.index.find_hashed(hashed, Phase::Writing).is_some()
        {
            return Err(Status::Again);
        }

        let is_last = depth == prompt.last_depth;
        let rhythm = prompt.rhythm.with_last(is_last);
        let mut arrival = catalog
            .policy
            .recall(hashed.hash, old, prompt.used_at, depth, rhythm);
        let is_new = arrival.cause == Miss::NeverStored;
        // The writer takes a declined key for stored, so no earlier value may turn up later.
        let may_decline = batch.may_decline && old.is_none() && !self.may_linger(hashed.hash);
        let head = MIN_STORED_KEYS.max(catalog.policy.population() / MIN_STORED_SHARE);
        let value = NewObject {
            key,
            len,
            // A value that readers cannot see stands in no put's way, and goes when that ends.
            replaces: old.filter(|_| batch.replaces),
            recalled,
            group,
            claim: match may_decline && prompt.stored_keys >= head {
                true => catalog.policy.claim(&arrival),
                false => Worth::INFINITY,
            },
        };
        let item = match batch.is_cut && may_decline {
            true => Err(Status::Declined),
            false => self.catalog.reserve(self.now, &value, &mut batch.options),
        };

        match item {
            Err(Status::Again) => return item,
            // What stands in its way may have run out.
            Err(Status::NoSpace | Status::OverQuota) if self.catalog.is_expiring => {
                return Err(Status::Again);
            }
            Err(Status::OverQuota) => self.catalog.tenants[key.tenant].refused_keys += 1,
            Err(Status::Declined) => {
                batch.is_cut = true;
                self.note_declined(hashed);
            }
            Err(_) => {}
            Ok(slot) => {
                batch.supersedes |= old.is_some() || self.may_be_left_behind(hashed.hash);
                prompt.donor = batch.options.targets.current.first().copied();
                prompt.last = prompt.last.or((is_last && is_new).then_some(slot));
                prompt.stored_keys += 1;
            }
        }
        // An upsert is neither a hit nor a miss. A key that is stored counts once it is published.
        match item {
            _ if is_visible => {}
            Ok(_) => arrival.mark.demand = Demand::Missed(arrival.cause),
            Err(_) => self.count_missed(key.tenant, arrival.cause, 1),
        }
        if matches!(item, Ok(_) | Err(Status::Declined)) {
            let bytes = footprint(len).saturating_mul(batch.options.replicas as u64);
            self.catalog.policy.arrived(&arrival, bytes, item.ok());
        }
        if arrival.mark.rhythm.is_measured() {
            prompt.rhythm = arrival.mark.rhythm;
        }
        if let Some(anchor) = prompt.anchor.take().filter(|_| is_new) {
            let branches = &mut self.catalog.policy.mark(anchor).branches;
            *branches = branches.saturating_add(1);
        }
        item
    }
}
