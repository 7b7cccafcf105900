//! Choosing donors. A put stays where its prompt is until room costs clearly less elsewhere.

use std::time::Duration;

use smallvec::SmallVec;
use store_protocol::Status;

use crate::core::SessionId;
use crate::core::catalog::Catalog;
use crate::core::donors::{Donor, DonorId};
use crate::core::hosts::HostId;
use crate::core::ids::Ids;
use crate::core::policy::{Policy, Worth};
use crate::core::pool::{Candidates, Pool};
use crate::core::ranks::{Choice, Shape};

/// A prompt moves on when its donor's victims are worth this many times another's.
const CLEARLY_MORE: f64 = 2.0;

/// A put that has a donor evicts this share of it before it looks elsewhere again. A prompt that is
/// longer than that is long for its donors.
const STINT_SHARE: u64 = 16;

/// Victims that promise fewer hits than this, over a tick for each object, go in any order.
const MIN_TIGHT_HITS: f64 = 0.02;

/// Free room below this share of a donor is not worth splitting a prompt for.
const SCRAP_SHARE: u64 = 64;

/// A donor that has this share free sits out a prompt after taking this many in a row.
const EMPTY_SHARE: u64 = 8;
const MAX_STREAK: u32 = 2;

pub(super) type Chosen = SmallVec<[DonorId; 4]>;

/// The donors of one put: what draws it, and where it is writing.
#[derive(Default)]
pub(super) struct Route<'a> {
    /// To be used only if no other will do.
    pub(super) avoid: &'a [u64],
    /// Best first.
    pub(super) prefer: &'a [DonorId],
    /// The donor of its prompt, and the writer's own.
    pub(super) prompt: Option<DonorId>,
    pub(super) own: Option<DonorId>,
    pub(super) host: Option<HostId>,
    /// Present until the put has its first donor, if other ranks may make the same put.
    pub(super) rank: Option<(SessionId, Shape)>,
    /// The length of its prompt.
    pub(super) prompt_keys: usize,
    /// The bytes of its values that have no place yet.
    pub(super) bytes_left: u64,
    /// The donor of each copy of the latest value.
    pub(super) current: Chosen,
    /// The bytes that the first of those is to evict before the put looks elsewhere.
    pub(super) stint_left: u64,
    /// Those that could not make room for the value in hand after all.
    pub(super) failed: Chosen,
    /// The least that it has been refused. Nothing as long is worth another search.
    pub(super) refused: Option<(u64, Status)>,
}

/// What room costs on a donor. Free room costs less than nothing, the less the more there is.
type Cost = f64;

type Ranked = SmallVec<[(DonorId, Cost); 16]>;

/// One copy that is to be placed.
#[derive(Clone, Copy)]
struct Need<'a> {
    now: Duration,
    bytes: u64,
    /// The donors of the object's other copies.
    beside: &'a [DonorId],
    resort: Resort,
}

/// What a copy accepts, once it has found no place without.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Resort {
    First,
    EvictSoftPinned,
    UseAvoided,
}

impl Catalog {
    /// Chooses up to `copies` donors, and has each make `bytes` free. Only an object that is worth
    /// less than `claim` gives way to the first copy.
    pub(super) fn make_room(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        bytes: u64,
        copies: usize,
        claim: Worth,
        route: &mut Route<'_>,
    ) -> Result<Chosen, Status> {
        if let Some((_, status)) = route.refused.filter(|&(least, _)| bytes >= least) {
            return Err(status);
        }
        let (mut chosen, mut may_wait) = (Chosen::new(), false);
        while chosen.len() < copies {
            let need = Need {
                now,
                bytes,
                beside: &chosen,
                resort: Resort::First,
            };
            let choice = self.choose(need, claim, route);
            let Some(donor) = choice.or_else(|| self.fall_back(need, claim, ids, route)) else {
                break;
            };
            if chosen.is_empty() && self.would_stray(donor, bytes, route) {
                may_wait = true;
                break;
            }
            match self.clear(now, ids, donor, bytes, claim) {
                Ok(()) => chosen.push(donor),
                Err(Status::Declined) => return Err(Status::Declined),
                Err(status) => {
                    may_wait |= status == Status::Again;
                    route.failed.push(donor);
                }
            }
        }
        let failed = std::mem::take(&mut route.failed);
        if chosen.is_empty() {
            let status = if may_wait {
                Status::Again
            } else {
                self.refusal(bytes, &failed)
            };
            route.refused = Some((bytes, status));
            return Err(status);
        }
        route.bytes_left = route.bytes_left.saturating_sub(bytes);
        route.current.clone_from(&chosen);
        Ok(chosen)
    }

    /// Chooses a donor that passes `test` for one more copy beside `holders`, and makes room there.
    pub(super) fn make_room_beside(
        &mut self,
        now: Duration,
        ids: &mut Ids,
        bytes: u64,
        holders: &[DonorId],
        test: impl Fn(&Donor) -> bool,
    ) -> Result<DonorId, Status> {
        let need = Need {
            now,
            bytes,
            beside: holders,
            resort: Resort::First,
        };
        let mut route = Route::default();
        let last = Need {
            resort: Resort::EvictSoftPinned,
            ..need
        };
        while let Some(donor) = [need, last]
            .into_iter()
            .find_map(|it| self.search(it, &route, &test))
        {
            match self.clear(now, ids, donor, bytes, Worth::INFINITY) {
                Ok(()) => return Ok(donor),
                Err(_) => route.failed.push(donor),
            }
        }
        route.failed.extend_from_slice(holders);
        Err(self.refusal(bytes, &route.failed))
    }

    fn choose(&mut self, need: Need<'_>, claim: Worth, route: &mut Route<'_>) -> Option<DonorId> {
        if let Some(preferred) = self.choose_preferred(need, route) {
            return Some(preferred);
        }
        let current = route.current.get(need.beside.len()).copied();
        let current = current.filter(|&it| self.is_able(it, need, route));
        if let Some(donor) = current {
            let is_apart = !self.shares_host(&self.donors[donor], need.beside);
            if is_apart && self.goes_on_at(donor, need, claim, route) {
                return current;
            }
        }
        if !need.beside.is_empty() {
            return self.search(need, route, |_| true);
        }
        let donor = self.choose_first(need, claim, route)?;
        // A put that has free room looks elsewhere when that runs out.
        route.stint_left = match self.has_room(donor, need.bytes) {
            true => 0,
            false => self.donors[donor].capacity() / STINT_SHARE,
        };
        Some(donor)
    }

    /// Whether a put that has itself filled the donors that it is bound to would now evict on
    /// another. It is better to wait a round, and take the place of its own first values.
    fn would_stray(&self, donor: DonorId, bytes: u64, route: &Route<'_>) -> bool {
        let is_bound = |id: DonorId| match route.prefer {
            [] => self.local_first && Some(self.donors[id].host) == route.host,
            preferred => preferred.contains(&id),
        };
        route
            .current
            .first()
            .is_some_and(|&it| is_bound(it) && self.donors[it].capacity() >= bytes)
            && !is_bound(donor)
            && !self.has_room(donor, bytes)
    }

    /// A preferred donor that is full is passed over only while another has free room.
    fn choose_preferred(&mut self, need: Need<'_>, route: &Route<'_>) -> Option<DonorId> {
        let able = || {
            route
                .prefer
                .iter()
                .copied()
                .filter(|&it| self.is_able(it, need, route))
        };
        let first = able().next()?;
        able()
            .find(|&it| self.has_room(it, need.bytes))
            .or_else(|| {
                let elsewhere = self.survey(None, need, route, |_| true);
                elsewhere
                    .iter()
                    .all(|&(_, cost)| cost > 0.0)
                    .then_some(first)
            })
    }

    /// Whether the put goes on where it is without a look at the others.
    fn goes_on_at(
        &mut self,
        donor: DonorId,
        need: Need<'_>,
        claim: Worth,
        route: &mut Route<'_>,
    ) -> bool {
        if self.has_room(donor, need.bytes) {
            return true;
        }
        let victim = self.policy.victim_on(donor.position());
        let is_cheap =
            |worth: Worth| worth < claim.min(Policy::PROTECTED) && !self.is_tight(worth, route);
        let goes_on = route.stint_left > 0 && victim.is_some_and(|(_, worth)| is_cheap(worth));
        route.stint_left = route.stint_left.saturating_sub(need.bytes);
        goes_on
    }

    /// Whether victims of this worth must go in the order of the whole store. A donor that holds
    /// only a few prompts has no cheap ones of its own to choose from.
    fn is_tight(&self, worth: Worth, route: &Route<'_>) -> bool {
        self.is_long(route) && worth * self.policy.population() as f64 > MIN_TIGHT_HITS
    }

    fn is_long(&self, route: &Route<'_>) -> bool {
        let of_donor = self.policy.population() / self.donors.connected().max(1);
        route.prompt_keys > of_donor / STINT_SHARE as usize
    }

    /// Chooses the donor of a first copy, as another rank did for the same put if one has.
    fn choose_first(
        &mut self,
        need: Need<'_>,
        claim: Worth,
        route: &mut Route<'_>,
    ) -> Option<DonorId> {
        let from = route
            .current
            .first()
            .copied()
            .or(route.prompt)
            .or(route.own);
        let Some(((session, shape), host)) = route.rank.take().zip(route.host) else {
            return self.weigh(need, claim, route);
        };
        let (donors, precedents) = (&self.donors, &mut self.hosts[host].precedents);
        let host_of =
            |donor: Option<DonorId>| donor.and_then(|it| donors.get(it)).map(|it| it.host);
        // Ranks that each lend memory stay on their own donors, and move on together.
        let applies = |it: Choice| {
            it.from == from || it.from != Some(it.to) && host_of(it.from) == host_of(from)
        };
        let followed = precedents.follow(shape, session, need.now, applies);
        if let Some(donor) = followed.filter(|&it| self.is_able(it, need, route)) {
            return Some(donor);
        }
        let to = self.weigh(need, claim, route)?;
        self.hosts[host]
            .precedents
            .set(shape, session, need.now, Choice { from, to });
        Some(to)
    }

    /// The first of the donors that draw the put whose room does not cost clearly more than the
    /// cheapest, or else the cheapest.
    fn weigh(&mut self, need: Need<'_>, claim: Worth, route: &Route<'_>) -> Option<DonorId> {
        let is_bound = |it: &DonorId| {
            !self.local_first || self.donors.get(*it).map(|it| it.host) == route.host
        };
        let near = [route.current.first().copied().or(route.prompt), route.own];
        let near = near.into_iter().flatten().filter(is_bound);
        let near: Chosen = near.filter(|&it| self.is_able(it, need, route)).collect();
        if let Some(&donor) = near.first().filter(|&&it| self.has_room(it, need.bytes)) {
            return Some(donor);
        }

        let mut near: Ranked = near
            .iter()
            .map(|&it| (it, self.cost(it, need, route)))
            .collect();
        let all = self.survey(None, need, route, |_| true);
        let host = route
            .host
            .filter(|&it| self.hosts[it].donors.members().len() < self.donors.len());
        let local = host.map_or_else(Ranked::new, |_| self.survey(host, need, route, |_| true));
        let cheapest = all
            .iter()
            .chain(&local)
            .map(|it| it.1)
            .fold(Cost::INFINITY, Cost::min);
        let slack = if self.is_tight(cheapest, route) {
            1.0
        } else {
            CLEARLY_MORE
        };
        let limit = (cheapest * slack).min(claim).max(cheapest).max(0.0);
        near.retain(|it| it.1 <= limit);
        if let Some(&(donor, _)) = near.first() {
            return Some(donor);
        }
        let stays_local =
            |&(_, cost): &(_, Cost)| cost <= limit || self.local_first && cheapest > 0.0;
        match local.first().is_some_and(stays_local) {
            true => self.take_turn(host, &local, route),
            false => self.take_turn(None, &all, route),
        }
    }

    /// The first of `ranked`, unless it is an empty donor that would become a hot spot.
    fn take_turn(
        &mut self,
        host: Option<HostId>,
        ranked: &Ranked,
        route: &Route<'_>,
    ) -> Option<DonorId> {
        let (&(mut chosen, _), others) = ranked.split_first()?;
        let donor = &self.donors[chosen];
        let theirs: u64 = others.iter().map(|it| self.donors[it.0].capacity()).sum();
        let stands_out = donor.space.free_bytes() > donor.capacity() / EMPTY_SHARE
            && route.prefer.is_empty()
            && others.len() > 1
            && theirs > donor.capacity();
        let pool = self.pool(host);
        if stands_out && pool.streak_of(chosen) >= MAX_STREAK {
            chosen = others[0].0;
        }
        pool.note_choice(chosen);
        Some(chosen)
    }

    /// Looks at every donor, then at soft pins, and then at what can be moved to disks and at the
    /// donors that the writer would avoid. A further copy goes only as far as the pins.
    fn fall_back(
        &mut self,
        need: Need<'_>,
        claim: Worth,
        ids: &mut Ids,
        route: &mut Route<'_>,
    ) -> Option<DonorId> {
        let [pinned, avoided] =
            [Resort::EvictSoftPinned, Resort::UseAvoided].map(|resort| Need { resort, ..need });
        let found = self.search(need, route, |_| true);
        let found = found.or_else(|| self.choose(pinned, claim, route));
        if found.is_some() || !need.beside.is_empty() {
            return found;
        }
        if self.has_disks {
            self.move_kept(need.now, ids, need.bytes, |_, donor| {
                donor.takes_puts(need.now)
            });
        }
        [pinned, avoided]
            .into_iter()
            .find_map(|it| self.search(it, route, |_| true))
    }

    /// The cheapest able donor that passes `test`, on a host with no other copy if there is one.
    fn search(
        &mut self,
        need: Need<'_>,
        route: &Route<'_>,
        test: impl Fn(&Donor) -> bool,
    ) -> Option<DonorId> {
        let staying = need
            .beside
            .iter()
            .map(|&it| &self.donors[it])
            .filter(|it| !it.is_leaving());
        let hosts: SmallVec<[_; 4]> = staying.map(|it| it.host).collect();
        let is_apart = |donor: &Donor| test(donor) && !hosts.contains(&donor.host);
        let has_other_hosts = hosts
            .iter()
            .all(|&it| self.hosts[it].donors.members().len() < self.donors.len());
        let mut best_of = |test: &dyn Fn(&Donor) -> bool| {
            let sampled = self.survey(None, need, route, test).first().map(|it| it.0);
            sampled.or_else(|| {
                let all = Candidates::from_slice(self.pool.members());
                Some(self.rank(all, need, route, test).first()?.0)
            })
        };
        let apart = has_other_hosts.then(|| best_of(&is_apart)).flatten();
        apart.or_else(|| best_of(&test))
    }

    /// Some of the able donors of a host, or of the store, with the cheapest that are known.
    fn survey(
        &mut self,
        host: Option<HostId>,
        need: Need<'_>,
        route: &Route<'_>,
        test: impl Fn(&Donor) -> bool,
    ) -> Ranked {
        let candidates = self.pool(host).candidates();
        let ranked = self.rank(candidates, need, route, test);
        self.pool(host).remember(ranked.iter().map(|it| it.0));
        ranked
    }

    fn rank(
        &mut self,
        mut donors: Candidates,
        need: Need<'_>,
        route: &Route<'_>,
        test: impl Fn(&Donor) -> bool,
    ) -> Ranked {
        donors.retain(|it| self.is_able(*it, need, route) && test(&self.donors[*it]));
        let mut ranked: Ranked = donors
            .iter()
            .map(|&it| (it, self.cost(it, need, route)))
            .collect();
        ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        ranked
    }

    fn cost(&mut self, id: DonorId, need: Need<'_>, route: &Route<'_>) -> Cost {
        let (free, capacity) = (
            self.donors[id].space.free_bytes(),
            self.donors[id].capacity(),
        );
        // A store that has yet to evict anything uses every scrap first.
        let is_scrap =
            self.evicted.objects > 0 && free < route.bytes_left.min(capacity / SCRAP_SHARE);
        let price =
            (!self.has_room(id, need.bytes) || is_scrap).then(|| match self.is_long(route) {
                true => self.policy.victim_on(id.position()).map(|(_, worth)| worth),
                false => self.price_on(id),
            });
        price.flatten().unwrap_or(-(free as f64) / capacity as f64)
    }

    /// Whether the donor can have the bytes free right now.
    fn is_able(&self, id: DonorId, need: Need<'_>, route: &Route<'_>) -> bool {
        let withheld = |donor: &Donor| {
            let pinned = donor.soft_pinned_bytes * u64::from(need.resort == Resort::First);
            pinned + self.reserve_bytes(donor, need.bytes)
        };
        self.donors.get(id).is_some_and(|donor| {
            donor.takes_puts(need.now)
                && self.obtainable_bytes(donor).saturating_sub(withheld(donor)) >= need.bytes
                && !need.beside.contains(&id)
                && !route.failed.contains(&id)
                && (need.resort == Resort::UseAvoided || !route.avoid.contains(&donor.site.donor))
        })
    }

    /// What to tell a put for which no donor is able.
    fn refusal(&self, bytes: u64, except: &[DonorId]) -> Status {
        let mut others = self.donors.iter().filter(|(id, _)| !except.contains(id));
        match others.any(|(_, donor)| {
            self.prospect_bytes(donor)
                .saturating_sub(self.reserve_bytes(donor, bytes))
                >= bytes
        }) {
            true => Status::Again,
            false => Status::NoSpace,
        }
    }

    fn shares_host(&self, donor: &Donor, others: &[DonorId]) -> bool {
        others.iter().any(|&it| self.donors[it].host == donor.host)
    }

    fn pool(&mut self, host: Option<HostId>) -> &mut Pool {
        match host {
            Some(host) => &mut self.hosts[host].donors,
            None => &mut self.pool,
        }
    }
}
