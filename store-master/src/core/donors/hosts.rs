//! The hosts that donors and clients run on.

use std::ops;

use hashbrown::HashMap;
use slab::Slab;

use super::sampler::DonorSampler;
use crate::core::ids::{DonorId, HostId};
use crate::core::prompts::{RankGets, RankLookup, RankPuts};

#[derive(Default)]
pub(crate) struct Hosts {
    known: Slab<Host>,
    by_name: HashMap<String, HostId>,
}

#[derive(Default)]
pub(crate) struct Host {
    name: String,
    pub(crate) donors: DonorSampler,
    pub(crate) clients: usize,
    pub(crate) rank_lookup: RankLookup,
    pub(crate) rank_gets: RankGets,
    pub(crate) rank_puts: RankPuts,
}

/// The host part of a `host:port`, or all of anything else.
pub(crate) fn host_of(address: &str) -> &str {
    match address.rsplit_once(':') {
        Some((host, _)) if host.ends_with(']') => host.trim_matches(['[', ']']),
        Some((host, _)) if !host.contains(':') => host,
        _ => address,
    }
}

impl Hosts {
    pub(crate) fn add_donor(&mut self, address: &str, donor: DonorId) -> HostId {
        let id = self.enter(address);
        self[id].donors.insert(donor);
        id
    }

    pub(crate) fn remove_donor(&mut self, id: HostId, donor: DonorId) {
        self[id].donors.remove(donor);
        self.drop_if_unused(id);
    }

    pub(crate) fn add_client(&mut self, address: &str) -> HostId {
        let id = self.enter(address);
        self[id].clients += 1;
        id
    }

    pub(crate) fn remove_client(&mut self, id: HostId) {
        self[id].clients -= 1;
        self.drop_if_unused(id);
    }

    fn enter(&mut self, address: &str) -> HostId {
        let name = host_of(address);
        *self.by_name.entry_ref(name).or_insert_with(|| {
            HostId(self.known.insert(Host {
                name: name.into(),
                ..Host::default()
            }))
        })
    }

    fn drop_if_unused(&mut self, id: HostId) {
        if self[id].clients == 0 && self[id].donors.members().is_empty() {
            self.by_name.remove(&self.known.remove(id.0).name);
        }
    }
}

impl ops::Index<HostId> for Hosts {
    type Output = Host;

    fn index(&self, id: HostId) -> &Host {
        &self.known[id.0]
    }
}

impl ops::IndexMut<HostId> for Hosts {
    fn index_mut(&mut self, id: HostId) -> &mut Host {
        &mut self.known[id.0]
    }
}
