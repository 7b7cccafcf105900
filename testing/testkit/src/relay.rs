//! A stretch of network that can be cut, or led elsewhere.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::{io, thread};

use parking_lot::{Condvar, Mutex};

/// A loopback port whose connections are passed on to a server.
#[derive(Debug)]
pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    route: Mutex<Route>,
    mended: Condvar,
}

#[derive(Clone, Copy, Debug)]
struct Route {
    /// `None` once the relay is dropped.
    server: Option<SocketAddr>,
    is_cut: bool,
}

impl Relay {
    /// Starts a relay to `server`.
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a port on loopback");
        let shared = Arc::new(Shared {
            route: Mutex::new(Route {
                server: Some(server),
                is_cut: false,
            }),
            mended: Condvar::new(),
        });
        let relay = Self {
            address: listener.local_addr().expect("it is bound"),
            shared: shared.clone(),
        };
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let Some(server) = shared.open_route() else {
                    return;
                };
                // The caller finds its connection closed.
                let _ = shared.connect(caller, server);
            }
        });
        relay
    }

    /// Where callers connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Leads new connections to `server`, and leaves the old ones as they are.
    pub fn redirect(&self, server: SocketAddr) {
        self.shared.route.lock().server = Some(server);
    }

    /// Lets nothing through, not even the end of a connection, until [`mend`](Self::mend).
    pub fn cut(&self) {
        self.shared.route.lock().is_cut = true;
    }

    /// Delivers what was held up, as TCP does.
    pub fn mend(&self) {
        self.shared.route.lock().is_cut = false;
        self.shared.mended.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.route.lock().server = None;
        self.mend();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    /// Waits out a cut.
    fn open_route(&self) -> Option<SocketAddr> {
        let mut route = self.route.lock();
        self.mended.wait_while(&mut route, |route| route.is_cut);
        route.server
    }

    fn connect(self: &Arc<Self>, caller: TcpStream, server: SocketAddr) -> io::Result<()> {
        let server = TcpStream::connect(server)?;
        for (from, to) in [(caller.try_clone()?, server.try_clone()?), (server, caller)] {
            to.set_nodelay(true)?;
            let shared = self.clone();
            thread::spawn(move || shared.carry(from, to));
        }
        Ok(())
    }

    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut bytes = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut bytes).unwrap_or(0);
            if self.open_route().is_none() || len == 0 || to.write_all(&bytes[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Both);
                return;
            }
        }
    }
}
