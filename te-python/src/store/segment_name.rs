//! The names by which users mean a segment, and those under which the master lists it.
//!
//! A name that every host has, such as `localhost:7`, is listed as it is only for the master's own
//! host. To a user it means the user's host.

use transfer_engine::PeerAddress;

/// The name of a store's own segment.
#[derive(Debug)]
pub(super) struct SegmentName {
    /// As its user knows it. The engine may have another port, or even another host.
    pub(super) given: String,
    /// The address of the engine that lends it.
    home: PeerAddress,
    is_beside_master: bool,
}

impl SegmentName {
    pub(super) fn new(given: String, home: PeerAddress, master: &str) -> Self {
        Self {
            given,
            is_beside_master: home.is_on_every_host() || is_on_every_host(master),
            home,
        }
    }

    pub(super) fn own(&self) -> String {
        self.listed(&self.given)
    }

    /// The master's name for the user's `name`.
    pub(super) fn listed(&self, name: &str) -> String {
        let qualified = PeerAddress::qualify(name, self.home.host());
        (qualified.filter(|_| !self.is_beside_master)).unwrap_or_else(|| name.to_owned())
    }

    /// The user's name for the segment `listed`, which the engine at `address` lends.
    pub(super) fn shown(&self, listed: &str, address: &str) -> String {
        match !self.is_beside_master && is_on_every_host(listed) {
            true => address.to_owned(),
            false if listed == self.own() => self.given.clone(),
            false => listed.to_owned(),
        }
    }

    /// What a put that prefers `name` may mean, the likeliest first.
    pub(super) fn preferred(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        let (first, second) = match name == self.given {
            true => (Some(self.home.to_string()), self.own()),
            false => (
                PeerAddress::qualify(name, self.home.host()),
                name.to_owned(),
            ),
        };
        first.into_iter().chain([second])
    }
}

fn is_on_every_host(address: &str) -> bool {
    address
        .parse()
        .is_ok_and(|it: PeerAddress| it.is_on_every_host())
}
