//! Where a donor listens for its successor.
//!
//! The donors of one master on one host each take the first name that is free.

use std::io;

use crc_fast::{CrcAlgorithm, checksum};
use te_net::{Admission, Listener, PortSpec, unix};
use tokio::net::{UnixListener, UnixStream};
use transfer_engine::metadata::MasterAddress;

const MAX_DONORS_ON_A_HOST: usize = 256;
const SOCKET: PortSpec = PortSpec {
    name: "the successor's socket",
    max_connections: 16,
};

pub(super) fn listen(
    master: &MasterAddress,
    admission: &Admission,
) -> io::Result<Listener<UnixListener>> {
    let mut bound =
        names(master).map(|name| Listener::bind_abstract(SOCKET, &name, admission.clone()));
    let is_taken = |it: &io::Error| it.kind() == io::ErrorKind::AddrInUse;
    let first_free = bound.find(|it| !it.as_ref().is_err_and(is_taken));
    first_free.unwrap_or_else(|| {
        let reason = format!("this host has {MAX_DONORS_ON_A_HOST} other nodes of its master");
        Err(io::Error::other(reason))
    })
}

/// Connects to each donor of `master` that runs as this user. Anyone can take such a name.
pub(super) fn connect_to_all(master: &MasterAddress) -> Vec<UnixStream> {
    let streams =
        names(master).flat_map(|name| unix::connect(&name).and_then(UnixStream::from_std));
    streams.filter(unix::is_same_user).collect()
}

fn names(master: &MasterAddress) -> impl Iterator<Item = String> + use<> {
    let master = checksum(CrcAlgorithm::Crc64Nvme, master.to_string().as_bytes());
    (0..MAX_DONORS_ON_A_HOST).map(move |nth| format!("kvferry-node-{master:016x}-{nth}"))
}
