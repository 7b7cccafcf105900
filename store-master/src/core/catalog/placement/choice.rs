//! Choosing a donor. A put stays where its prompt is until room costs clearly less elsewhere.

use super::costs::{Cost, Ranked};
use super::room::{Chosen, CopyRequest, Targets};
use crate::core::catalog::Catalog;
use crate::core::donors::Donor;
use crate::core::ids::{DonorId, HostId};
use crate::core::policy::{Policy, Worth};
use crate::core::prompts::Choice;

/// A prompt moves on when its donor's victims are worth this many times another's.
const CLEARLY_MORE: f64 = 2.0;

/// A put may evict this share of its donor before it looks elsewhere again.
const QUANTUM_SHARE: u64 = 16;

/// A donor that has this share free sits out a prompt after taking this many in a row.
const EMPTY_SHARE: u64 = 8;
const MAX_STREAK: u32 = 2;

impl Catalog {
    pub(super) fn choose(
        &mut self,
        copy: CopyRequest<'_>,
        claim: Worth,
        targets: &mut Targets<'_>,
    ) -> Option<DonorId> {
        if let Some(preferred) = self.choose_preferred(copy, targets) {
            return Some(preferred);
        }
        let current = targets.current.get(copy.beside.len()).copied();
        let current = current.filter(|&it| self.is_able(it, copy, targets));
        if let Some(donor) = current {
            let is_apart = !self.shares_host(&self.donors[donor], copy.beside);
            if is_apart && self.goes_on_at(donor, copy, claim, targets) {
                return current;
            }
        }
        if !copy.beside.is_empty() {
            return self.search(copy, targets, |_| true);
        }
        let donor = self.choose_first(copy, claim, targets)?;
        // A put that has free room looks elsewhere when that runs out.
        targets.quantum_left = match self.has_room(donor, copy.bytes) {
            true => 0,
            false => self.donors[donor].capacity() / QUANTUM_SHARE,
        };
        Some(donor)
    }

    /// A preferred donor that is full is passed over only while another has free room.
    fn choose_preferred(
        &mut self,
        copy: CopyRequest<'_>,
        targets: &Targets<'_>,
    ) -> Option<DonorId> {
        let preferred = targets.prefer.iter().copied();
        let mut able = preferred.filter(|&it| self.is_able(it, copy, targets));
        let first = able.clone().next()?;
        if let Some(free) = able.find(|&it| self.has_room(it, copy.bytes)) {
            return Some(free);
        }
        let elsewhere = self.survey(None, copy, targets, |_| true);
        elsewhere.iter().all(|it| it.1 > 0.0).then_some(first)
    }

    /// Whether the put goes on where it is without a look at the others.
    fn goes_on_at(
        &mut self,
        donor: DonorId,
        copy: CopyRequest<'_>,
        claim: Worth,
        targets: &mut Targets<'_>,
    ) -> bool {
        if self.has_room(donor, copy.bytes) {
            return true;
        }
        let victim = self.policy.victim_on(donor.position());
        let is_cheap =
            |worth: Worth| worth < claim.min(Policy::PROTECTED) && !self.is_tight(worth, targets);
        let goes_on = targets.quantum_left > 0 && victim.is_some_and(|(_, worth)| is_cheap(worth));
        targets.quantum_left = targets.quantum_left.saturating_sub(copy.bytes);
        goes_on
    }

    /// Chooses the donor of a first copy, as another rank did for the same put if one has.
    fn choose_first(
        &mut self,
        copy: CopyRequest<'_>,
        claim: Worth,
        targets: &mut Targets<'_>,
    ) -> Option<DonorId> {
        let current = targets.current.first().copied();
        let from = current.or(targets.prompt).or(targets.own);
        let Some(((session, shape), host)) = targets.rank.take().zip(targets.host) else {
            return self.weigh(copy, claim, targets);
        };
        let (donors, rank_puts) = (&self.donors, &mut self.hosts[host].rank_puts);
        let host_of =
            |donor: Option<DonorId>| donor.and_then(|it| donors.get(it)).map(|it| it.host);
        // Ranks that each lend memory stay on their own donors, and move on together.
        let applies = |it: Choice| {
            it.from == from || it.from != Some(it.to) && host_of(it.from) == host_of(from)
        };
        let followed = rank_puts.follow(shape, session, copy.now, applies);
        if let Some(donor) = followed.filter(|&it| self.is_able(it, copy, targets)) {
            return Some(donor);
        }
        let to = self.weigh(copy, claim, targets)?;
        self.hosts[host]
            .rank_puts
            .set(shape, session, copy.now, Choice { from, to });
        Some(to)
    }

    /// The first of the donors that draw the put whose room does not cost clearly more than the
    /// cheapest, or else the cheapest.
    fn weigh(
        &mut self,
        copy: CopyRequest<'_>,
        claim: Worth,
        targets: &Targets<'_>,
    ) -> Option<DonorId> {
        let is_bound = |it: &DonorId| {
            !self.local_first || self.donors.get(*it).map(|it| it.host) == targets.host
        };
        let near = [
            targets.current.first().copied().or(targets.prompt),
            targets.own,
        ];
        let near = near.into_iter().flatten().filter(is_bound);
        let near: Chosen = near.filter(|&it| self.is_able(it, copy, targets)).collect();
        if let Some(&donor) = near.first().filter(|&&it| self.has_room(it, copy.bytes)) {
            return Some(donor);
        }

        let cost = |it| (it, self.cost(it, copy, targets));
        let mut near: Ranked = near.into_iter().map(cost).collect();
        let all = self.survey(None, copy, targets, |_| true);
        let host = targets
            .host
            .filter(|&it| self.hosts[it].donors.members().len() < self.donors.len());
        let local = host.map_or_else(Ranked::new, |_| self.survey(host, copy, targets, |_| true));
        let costs = all.iter().chain(&local).map(|it| it.1);
        let cheapest = costs.fold(Cost::INFINITY, Cost::min);
        let is_tight = self.is_tight(cheapest, targets);
        let slack = if is_tight { 1.0 } else { CLEARLY_MORE };
        let limit = (cheapest * slack).min(claim).max(cheapest).max(0.0);
        near.retain(|it| it.1 <= limit);
        if let Some(&(donor, _)) = near.first() {
            return Some(donor);
        }
        let stays_local =
            |&(_, cost): &(_, Cost)| cost <= limit || self.local_first && cheapest > 0.0;
        match local.first().is_some_and(stays_local) {
            true => self.take_turn(host, &local, targets),
            false => self.take_turn(None, &all, targets),
        }
    }

    /// The first of `ranked`, unless it is an empty donor that would become a hot spot.
    fn take_turn(
        &mut self,
        host: Option<HostId>,
        ranked: &Ranked,
        targets: &Targets<'_>,
    ) -> Option<DonorId> {
        let (&(mut chosen, _), others) = ranked.split_first()?;
        let donor = &self.donors[chosen];
        let theirs: u64 = others.iter().map(|it| self.donors[it.0].capacity()).sum();
        let stands_out = donor.space.free_bytes() > donor.capacity() / EMPTY_SHARE
            && targets.prefer.is_empty()
            && others.len() > 1
            && theirs > donor.capacity();
        let sampler = self.sampler(host);
        if stands_out && sampler.streak_of(chosen) >= MAX_STREAK {
            chosen = others[0].0;
        }
        sampler.note_choice(chosen);
        Some(chosen)
    }

    fn shares_host(&self, donor: &Donor, others: &[DonorId]) -> bool {
        others.iter().any(|&it| self.donors[it].host == donor.host)
    }
}
