//! What the machine's loopback carries with no protocol at all.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use memmap2::{Advice, MmapMut};

const BLOCK: usize = 1 << 20;

struct End {
    socket: TcpStream,
    memory: MmapMut,
}

/// The GB/s of blocking `streams`, each of which goes round `mebibytes` of memory at either end.
pub(super) fn stream(streams: u64, mebibytes: u64, length: Duration) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connect = |_| {
        let sender = End::new(TcpStream::connect(listener.local_addr()?)?, mebibytes)?;
        Ok((sender, End::new(listener.accept()?.0, mebibytes)?))
    };
    let pairs = (0..streams).map(connect).collect::<Result<Vec<_>>>()?;

    let started = Instant::now();
    let rates = thread::scope(|scope| {
        let start = |(sender, receiver): (End, End)| {
            scope.spawn(move || sender.send_until(started + length));
            scope.spawn(move || receiver.receive(started))
        };
        let receivers: Vec<_> = pairs.into_iter().map(start).collect();
        receivers.into_iter().flat_map(|it| it.join()).sum::<f64>()
    });
    Ok(rates / 1e9)
}

impl End {
    fn new(socket: TcpStream, mebibytes: u64) -> io::Result<Self> {
        let mut memory = MmapMut::map_anon(mebibytes as usize * BLOCK)?;
        // The engine's memory has huge pages too, where the kernel allows them.
        let _ = memory.advise(Advice::HugePage);
        memory.fill(1);
        Ok(Self { socket, memory })
    }

    fn send_until(mut self, end: Instant) -> io::Result<()> {
        let blocks = self.memory.chunks(BLOCK).cycle();
        let mut blocks = blocks.take_while(|_| Instant::now() < end);
        blocks.try_for_each(|block| self.socket.write_all(block))?;
        self.socket.shutdown(std::net::Shutdown::Write)
    }

    /// In bytes a second.
    fn receive(mut self, started: Instant) -> f64 {
        let starts = (0..self.memory.len()).step_by(BLOCK).cycle();
        let arrives = |&at: &usize| {
            self.socket
                .read_exact(&mut self.memory[at..][..BLOCK])
                .is_ok()
        };
        (starts.take_while(arrives).count() * BLOCK) as f64 / started.elapsed().as_secs_f64()
    }
}
