//! Loopback ports that parallel tests cannot take from each other.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::path::Path;

/// Below the range from which Linux serves port 0 and outgoing connections.
const CANDIDATES: Range<u16> = 20_000..32_000;

/// A free loopback port for a server that cannot bind port 0, or that restarts on the same port.
///
/// While this value lives, no other `Port` in any process has the same number.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// An abstract socket is a lock with the same scope as the port, and dies with the process.
    _claim: UnixDatagram,
}

impl Port {
    /// Picks a port on which nothing listens.
    pub fn reserve() -> Self {
        CANDIDATES
            .map(|_| fastrand::u16(CANDIDATES))
            .find_map(Self::claim)
            .expect("no free port on loopback; is the interface up?")
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// The port on 127.0.0.1.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    fn claim(number: u16) -> Option<Self> {
        let name = net::SocketAddr::from_abstract_name(format!("te-testkit-port-{number}")).ok()?;
        let port = Self {
            number,
            _claim: UnixDatagram::bind_addr(&name).ok()?,
        };
        // A master on this port must not inherit the roster of an earlier test's.
        if let Some(state) = std::env::var_os("XDG_STATE_HOME") {
            let _ =
                fs::remove_file(Path::new(&state).join(format!("kvferry/master-{number}.roster")));
        }
        // A child that another thread forks now would keep the probe listening until it execs.
        let _no_forks = crate::spawn::FORKING.lock();
        TcpListener::bind(port.address()).is_ok().then_some(port)
    }
}
