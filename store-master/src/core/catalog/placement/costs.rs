//! Which donors can take a copy, and what room costs on each.

use smallvec::SmallVec;

use super::room::{CopyRequest, Resort, Targets};
use crate::core::catalog::Catalog;
use crate::core::donors::{Candidates, Donor, DonorSampler};
use crate::core::ids::{DonorId, HostId};
use crate::core::policy::Worth;

/// A prompt that has more keys than this share of a donor's is long.
const LONG_SHARE: usize = 16;

/// Victims that promise fewer hits than this, over a tick for each object, go in any order.
const MIN_TIGHT_HITS: f64 = 0.02;

/// Free room below this share of a donor is not worth splitting a prompt for.
const SCRAP_SHARE: u64 = 64;

/// The worth of a donor's victims. Free room costs less than nothing, the less the more there is.
pub(super) type Cost = f64;

/// Cheapest first.
pub(super) type Ranked = SmallVec<[(DonorId, Cost); 16]>;

impl Catalog {
    /// The cheapest able donor that passes `test`, on a host with no other copy if there is one.
    pub(super) fn search(
        &mut self,
        copy: CopyRequest<'_>,
        targets: &Targets<'_>,
        test: impl Fn(&Donor) -> bool,
    ) -> Option<DonorId> {
        let holders = copy.beside.iter().map(|&it| &self.donors[it]);
        let staying = holders.filter(|it| !it.is_leaving());
        let hosts: SmallVec<[_; 4]> = staying.map(|it| it.host).collect();
        let is_apart = |donor: &Donor| test(donor) && !hosts.contains(&donor.host);
        let has_other_hosts = hosts
            .iter()
            .all(|&it| self.hosts[it].donors.members().len() < self.donors.len());
        let mut best_of = |test: &dyn Fn(&Donor) -> bool| {
            let sampled = self
                .survey(None, copy, targets, test)
                .first()
                .map(|it| it.0);
            sampled.or_else(|| {
                let all = Candidates::from_slice(self.sampler.members());
                Some(self.rank(all, copy, targets, test).first()?.0)
            })
        };
        let apart = has_other_hosts.then(|| best_of(&is_apart)).flatten();
        apart.or_else(|| best_of(&test))
    }

    /// Some of the able donors of a host, or of the store, with the cheapest that are known.
    pub(super) fn survey(
        &mut self,
        host: Option<HostId>,
        copy: CopyRequest<'_>,
        targets: &Targets<'_>,
        test: impl Fn(&Donor) -> bool,
    ) -> Ranked {
        let candidates = self.sampler(host).candidates();
        let ranked = self.rank(candidates, copy, targets, test);
        self.sampler(host).remember(ranked.iter().map(|it| it.0));
        ranked
    }

    fn rank(
        &mut self,
        mut donors: Candidates,
        copy: CopyRequest<'_>,
        targets: &Targets<'_>,
        test: impl Fn(&Donor) -> bool,
    ) -> Ranked {
        donors.retain(|it| self.is_able(*it, copy, targets) && test(&self.donors[*it]));
        let cost = |it| (it, self.cost(it, copy, targets));
        let mut ranked: Ranked = donors.into_iter().map(cost).collect();
        ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
        ranked
    }

    pub(super) fn cost(
        &mut self,
        id: DonorId,
        copy: CopyRequest<'_>,
        targets: &Targets<'_>,
    ) -> Cost {
        let donor = &self.donors[id];
        let (free, capacity) = (donor.space.free_bytes(), donor.capacity());
        // A store that has yet to evict anything uses every scrap first.
        let is_scrap =
            self.evicted.objects > 0 && free < targets.bytes_left.min(capacity / SCRAP_SHARE);
        let price =
            (!self.has_room(id, copy.bytes) || is_scrap).then(|| match self.is_long(targets) {
                true => self.policy.victim_on(id.position()).map(|(_, worth)| worth),
                false => self.price_on(id),
            });
        price.flatten().unwrap_or(-(free as f64) / capacity as f64)
    }

    /// Whether the donor can have the bytes free right now.
    pub(super) fn is_able(
        &self,
        id: DonorId,
        copy: CopyRequest<'_>,
        targets: &Targets<'_>,
    ) -> bool {
        let withheld = |donor: &Donor| {
            let pinned = donor.soft_pinned_bytes * u64::from(copy.resort == Resort::First);
            pinned + self.reserve_bytes(donor, copy.bytes)
        };
        self.donors.get(id).is_some_and(|donor| {
            donor.takes_puts(copy.now)
                && self.obtainable_bytes(donor).saturating_sub(withheld(donor)) >= copy.bytes
                && !copy.beside.contains(&id)
                && !targets.failed.contains(&id)
                && (copy.resort == Resort::UseAvoided || !targets.avoid.contains(&donor.site.donor))
        })
    }

    /// Whether victims of this worth must go in the order of the whole store. A donor that holds
    /// only a few prompts has no cheap ones of its own to choose from.
    pub(super) fn is_tight(&self, worth: Worth, targets: &Targets<'_>) -> bool {
        self.is_long(targets) && worth * self.policy.population() as f64 > MIN_TIGHT_HITS
    }

    fn is_long(&self, targets: &Targets<'_>) -> bool {
        let of_donor = self.policy.population() / self.donors.connected().max(1);
        targets.prompt_keys > of_donor / LONG_SHARE
    }

    pub(super) fn sampler(&mut self, host: Option<HostId>) -> &mut DonorSampler {
        match host {
            Some(host) => &mut self.hosts[host].donors,
            None => &mut self.sampler,
        }
    }
}
