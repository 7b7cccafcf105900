//! A relay in front of a TCP data port, which shows what frames really pass.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

type Opcodes = Mutex<BTreeSet<u8>>;

/// Its threads run until the test process ends.
#[derive(Default)]
pub(crate) struct Tap(Arc<Opcodes>);

impl Tap {
    /// Returns a loopback port that leads to `port`.
    pub(crate) fn before(&self, port: u16) -> u16 {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (own_port, seen) = (listener.local_addr().unwrap().port(), self.0.clone());
        thread::spawn(move || {
            for initiator in listener.incoming() {
                let target = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
                let (initiator, seen) = (initiator.unwrap(), seen.clone());
                thread::spawn(move || relay(&initiator, &target, &seen));
            }
        });
        own_port
    }

    /// The distinct opcodes so far, in order of value.
    pub(crate) fn opcodes(&self) -> Vec<u8> {
        self.0.lock().iter().copied().collect()
    }
}

fn relay(initiator: &TcpStream, target: &TcpStream, seen: &Opcodes) {
    // An error only means that one end has gone, which the other then learns.
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = initiator.set_nodelay(true);
            let _ = io::copy(&mut { target }, &mut { initiator });
            let _ = initiator.shutdown(Shutdown::Write);
        });
        let _ = forward_requests(initiator, target, seen);
        let _ = target.shutdown(Shutdown::Write);
    });
}

fn forward_requests(from: &TcpStream, mut to: &TcpStream, seen: &Opcodes) -> io::Result<()> {
    to.set_nodelay(true)?;
    loop {
        let mut header = [0; 24];
        from.take(24).read_exact(&mut header)?;
        let (len, opcode) = (
            u64::from_le_bytes(*header.first_chunk().unwrap()),
            header[16],
        );
        seen.lock().insert(opcode);
        to.write_all(&header)?;
        if opcode & 0x7f == 1 {
            io::copy(&mut from.take(len), &mut to)?;
        }
    }
}
