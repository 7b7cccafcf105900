//! The names by which users mean a segment, and those under which the master lists it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Mutex, PoisonError};

use transfer_engine::PeerAddress;

/// The most names that one process may hold at once.
const MAX_CLAIMS: usize = 1024;

/// Each has its own lock, so a forked child only passes over one that was locked at the fork.
static CLAIMS: [HeldName; MAX_CLAIMS] = [const { Mutex::new(None) }; MAX_CLAIMS];

type HeldName = Mutex<Option<UnixDatagram>>;

/// The name of a store's own segment, and what other names mean from there.
///
/// A name that every host has, such as `localhost:7`, is listed as it is only for the master's own
/// host. To a user it means the user's host.
#[derive(Debug)]
pub struct SegmentName {
    given: String,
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

    /// As its user knows it. The engine may have another port, or even another host.
    pub fn given(&self) -> &str {
        &self.given
    }

    /// As the master lists it.
    pub fn own(&self) -> String {
        self.listed(&self.given)
    }

    /// The master's name for the user's `name`.
    pub fn listed(&self, name: &str) -> String {
        let qualified = PeerAddress::qualify(name, self.home.host());
        (qualified.filter(|_| !self.is_beside_master)).unwrap_or_else(|| name.to_owned())
    }

    /// The user's name for the segment `listed`, which the engine at `address` lends.
    pub fn shown(&self, listed: &str, address: &str) -> String {
        match !self.is_beside_master && is_on_every_host(listed) {
            true => address.to_owned(),
            false if listed == self.own() => self.given.clone(),
            false => listed.to_owned(),
        }
    }

    /// What a put that [prefers](crate::PutOptions::prefer) `name` may mean, the likeliest first.
    pub fn preferred(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        let (first, second) = match name == self.given {
            true => (Some(self.home.to_string()), self.own()),
            false => (PeerAddress::qualify(name, self.home.host()), name.into()),
        };
        first.into_iter().chain([second])
    }
}

fn is_on_every_host(address: &str) -> bool {
    (address.parse()).is_ok_and(|it: PeerAddress| it.is_on_every_host())
}

/// Keeps the other stores of this host from taking a name. It is an abstract socket, so it needs no
/// folder and ends with its process.
pub(super) struct NameClaim(&'static HeldName);

impl NameClaim {
    /// `None` if another store of `master` has `name`.
    pub(super) fn take(master: &str, name: &str) -> io::Result<Option<Self>> {
        // A master's host has many spellings.
        let master = master.parse().map(|it: PeerAddress| it.port()).ok();
        let mut hasher = DefaultHasher::new();
        (master, name).hash(&mut hasher);
        let address = format!("kvferry-segment-{:016x}", hasher.finish());
        let socket = match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(address)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound?,
        };
        let free =
            |slot: &'static HeldName| Some((slot, slot.try_lock().ok().filter(|it| it.is_none())?));
        let full = || io::Error::other(format!("a process has at most {MAX_CLAIMS} names at once"));
        let (slot, mut place) = CLAIMS.iter().find_map(free).ok_or_else(full)?;
        *place = Some(socket);
        Ok(Some(Self(slot)))
    }
}

impl Drop for NameClaim {
    fn drop(&mut self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// For a child that has just been forked, which would keep its parent's names from the parent's next
/// store. It neither waits nor allocates. The child must not use or drop the stores it inherited.
pub fn close_inherited_names() {
    for mut place in CLAIMS.iter().filter_map(|slot| slot.try_lock().ok()) {
        *place = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_given_up_does_not_count_against_the_limit() {
        for nth in 0..=MAX_CLAIMS {
            let name = format!("test-{}-{nth}", std::process::id());
            let take = || NameClaim::take("127.0.0.1:1", &name).unwrap();
            let (first, second) = (take(), take());
            assert!(first.is_some() && second.is_none());
        }
    }
}
