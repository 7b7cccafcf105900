use std::{
    sync::{Arc, Barrier},
    time::Duration,
};

use tokio::{runtime, time::timeout};

use crate::{
    Access, Buffer, Handshake, Identity, Link, Memory, Outcome, Remote, SegmentDescriptor,
    Transport,
};

/// Long enough for an emulated CPU.
const CASE_DEADLINE: Duration = Duration::from_secs(120);

const THREADS: usize = 2;

/// Which end of a test a transport is started for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that submits requests.
    Initiator,
    /// The end whose memory they name.
    Target,
}

/// A transport under test.
#[derive(Debug)]
pub struct Started {
    /// The transport.
    pub transport: Arc<dyn Transport>,
    /// The way to it, if its links cannot connect on their own.
    pub handshake: Option<Arc<dyn Handshake>>,
}

impl From<Arc<dyn Transport>> for Started {
    fn from(transport: Arc<dyn Transport>) -> Self {
        Self {
            transport,
            handshake: None,
        }
    }
}

/// Runs one case on a new pair of transports.
pub fn run<S: Into<Started>>(
    start: impl AsyncFn(Identity, Side) -> S,
    allocate: fn(Side, usize) -> Memory,
    case: impl AsyncFnOnce(&Pair),
) {
    let [runtime, near, far] = [(); 3].map(|()| {
        let mut builder = runtime::Builder::new_multi_thread();
        builder
            .worker_threads(THREADS)
            .enable_all()
            .build()
            .unwrap()
    });
    let identity = Identity::new("target");
    let initiator = near.block_on(start(Identity::new("initiator"), Side::Initiator));
    let target = far.block_on(start(identity.clone(), Side::Target)).into();
    let pair = Pair {
        initiator: initiator.into().transport,
        target: target.transport,
        handshake: target.handshake,
        runtimes: [&near, &far].map(|it| it.handle().clone()),
        identity,
        allocate,
    };
    runtime.block_on(async move {
        timeout(CASE_DEADLINE, case(&pair))
            .await
            .expect("the case hangs");
        pair.initiator.shutdown().await;
        pair.target.shutdown().await;
    });
}

/// The memory that the suite uses unless it is given other.
pub fn on_host(_: Side, len: usize) -> Memory {
    Memory::allocate(len).unwrap()
}

/// Two transports in one process, each on a runtime of its own.
#[derive(Debug)]
pub struct Pair {
    pub(super) initiator: Arc<dyn Transport>,
    pub(super) target: Arc<dyn Transport>,
    handshake: Option<Arc<dyn Handshake>>,
    runtimes: [runtime::Handle; 2],
    identity: Identity,
    allocate: fn(Side, usize) -> Memory,
}

impl Pair {
    /// A registered buffer of the initiator that holds `bytes`.
    pub(super) async fn local(&self, bytes: &[u8]) -> Buffer {
        self.registered(Side::Initiator, bytes, Access::Local).await
    }

    /// A registered buffer of the target that holds `bytes`.
    pub(super) async fn offered(&self, bytes: &[u8], access: Access) -> Buffer {
        self.registered(Side::Target, bytes, access).await
    }

    async fn registered(&self, side: Side, bytes: &[u8], access: Access) -> Buffer {
        let mut buffer = Buffer::new((self.allocate)(side, bytes.len()), access);
        buffer.copy_in(0, bytes).unwrap();
        let transport = match side {
            Side::Initiator => &self.initiator,
            Side::Target => &self.target,
        };
        transport
            .register(&[buffer.region().clone()])
            .await
            .unwrap();
        buffer
    }

    /// Keeps every task of one end from running, until the result is dropped.
    pub(super) fn freeze(&self, side: Side) -> Frozen {
        let everyone = Arc::new(Barrier::new(THREADS + 1));
        for everyone in std::iter::repeat_n(everyone.clone(), THREADS) {
            self.runtimes[side as usize].spawn(async move {
                everyone.wait();
                everyone.wait();
            });
        }
        everyone.wait();
        Frozen(everyone)
    }

    pub(super) fn descriptor(&self) -> SegmentDescriptor {
        let mut descriptor = SegmentDescriptor::new(&self.identity);
        self.target.describe(&mut descriptor);
        descriptor
    }

    pub(super) fn remote(&self, descriptor: SegmentDescriptor) -> Remote {
        Remote {
            handshake: self.handshake.clone(),
            ..Remote::new(descriptor)
        }
    }

    /// A link that knows the regions registered so far.
    pub(super) fn link(&self) -> Arc<dyn Link> {
        self.initiator.open(self.remote(self.descriptor())).unwrap()
    }

    /// The buffers of requests that must all have succeeded on this transport, or on one that it
    /// hands them to.
    pub(super) fn succeeded(&self, outcomes: Vec<Outcome>) -> Vec<Buffer> {
        let descriptor = self.descriptor();
        let check = |outcome: Outcome| {
            assert!(outcome.protocol().is_some_and(|it| descriptor.offers(it)));
            outcome.into_result().unwrap()
        };
        outcomes.into_iter().map(check).collect()
    }
}

pub(super) struct Frozen(Arc<Barrier>);

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.wait();
    }
}

pub(super) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub(super) fn assert_holds(buffer: &Buffer, expected: &[u8]) {
    // Not `assert_eq`, which would print megabytes.
    assert!(
        buffer.to_vec().unwrap() == expected,
        "{buffer:?} holds other bytes"
    );
}
