//! What the devices that have no hardware share.

use std::{
    fmt, io, mem,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{Completion, CompletionQueue, Limits, Port, QueuePair};
use crate::gid::{Gid, GidEntry, GidKind};

pub(super) const LIMITS: Limits = Limits {
    max_region_bytes: u64::MAX,
    max_completions: 4096,
    max_queue_pairs: 1 << 17,
};

pub(super) fn gid(device: usize) -> Gid {
    IpAddr::V4(Ipv4Addr::from_bits(0x0a00_0001 + device as u32)).into()
}

pub(super) fn port(device: usize, mtu: u32) -> Port {
    let entry = GidEntry {
        index: 0,
        gid: gid(device),
        kind: GidKind::RoceV2,
        netdev: None,
        subnet_bits: Some(104),
    };
    Port {
        lid: 0,
        mtu,
        gids: vec![entry],
    }
}

type Factory = dyn Fn(Arc<SoftQueue>) -> Box<dyn QueuePair> + Send + Sync;

/// As strict as a real queue: it wakes only when armed, and must not overflow.
pub(super) struct SoftQueue {
    state: Mutex<State>,
    signal: Condvar,
    depth: usize,
    factory: Box<Factory>,
}

#[derive(Default)]
struct State {
    completions: Vec<Completion>,
    is_armed: bool,
    is_signalled: bool,
}

impl SoftQueue {
    pub(super) fn create(depth: usize, factory: Box<Factory>) -> Arc<dyn CompletionQueue> {
        Arc::new(Self {
            state: Mutex::default(),
            signal: Condvar::new(),
            depth,
            factory,
        })
    }

    pub(super) fn push(&self, completion: Completion) {
        let mut state = self.state.lock();
        assert!(state.completions.len() < self.depth, "completion overrun");
        state.completions.push(completion);
        if mem::take(&mut state.is_armed) {
            state.is_signalled = true;
            self.signal.notify_one();
        }
    }
}

impl CompletionQueue for SoftQueue {
    fn create_queue_pair(self: Arc<Self>, _depth: usize) -> io::Result<Box<dyn QueuePair>> {
        Ok((self.factory)(self.clone()))
    }

    fn poll(&self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.state.lock().completions);
    }

    fn arm(&self) {
        self.state.lock().is_armed = true;
    }

    fn wait(&self, timeout: Option<Duration>) {
        let mut state = self.state.lock();
        match timeout.map(|timeout| Instant::now() + timeout) {
            _ if state.is_signalled => {}
            Some(deadline) => _ = self.signal.wait_until(&mut state, deadline),
            None => self.signal.wait(&mut state),
        }
        state.is_signalled = false;
    }

    fn wake(&self) {
        self.state.lock().is_signalled = true;
        self.signal.notify_one();
    }
}

impl fmt::Debug for SoftQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SoftQueue({})", self.depth)
    }
}
