//! Keeps the stores of one host from taking the same segment name.
//!
//! A claim is an abstract socket, so it needs no folder and ends with its process.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::{Mutex, MutexGuard, PoisonError},
};

use transfer_engine::PeerAddress;

use crate::process::PerProcess;

type Sockets = Vec<(u64, UnixDatagram)>;

static SOCKETS: PerProcess<Mutex<Sockets>> = PerProcess::new();

#[derive(Debug)]
pub(super) struct NameClaim(u64);

impl NameClaim {
    /// `None` if another store of `master` has `name`.
    pub(super) fn take(master: &str, name: &str) -> io::Result<Option<Self>> {
        // A master's host has many spellings.
        let master = master.parse().map(|it: PeerAddress| it.port()).ok();
        let mut hasher = DefaultHasher::new();
        (master, name).hash(&mut hasher);
        let id = hasher.finish();
        let address = SocketAddr::from_abstract_name(format!("kvferry-segment-{id:016x}"))?;
        let socket = match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            bound => bound?,
        };
        sockets().push((id, socket));
        Ok(Some(Self(id)))
    }
}

impl Drop for NameClaim {
    fn drop(&mut self) {
        sockets().retain(|(id, _)| *id != self.0);
    }
}

/// For a child that has just been forked, which would keep the names from its parent's next store.
/// It neither waits nor allocates.
pub(crate) fn close_inherited() {
    if let Some(Ok(mut sockets)) = SOCKETS.get().map(Mutex::try_lock) {
        sockets.clear();
    }
}

fn sockets() -> MutexGuard<'static, Sockets> {
    let sockets = SOCKETS.cell().get_or_init(Mutex::default);
    sockets.lock().unwrap_or_else(PoisonError::into_inner)
}
