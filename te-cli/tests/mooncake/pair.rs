//! A kvferry node and a Mooncake node, and what each does to the other.

use te_testkit::{TIMEOUT, eventually, pattern};
use transfer_engine::{
    Access, Buffer, Engine, EngineConfig, Error, Operation, Peer, Protocol, Request, TransferError,
};

use crate::discovery::PEER_TO_PEER;
use crate::node::{Mooncake, OUR_DEVICE};

const POOL_LEN: usize = 3 << 20;

/// Text that JSON libraries escape in different ways.
const NOTIFY: (&str, &str) = ("request/1", "\"done\"\n\\ é 完 🦀");

pub(crate) struct Pair {
    pub(crate) ours: Engine,
    pub(crate) our_pool: Buffer,
    pub(crate) theirs: Mooncake,
    pub(crate) their_pool: u64,
    protocol: Protocol,
    seed: u64,
}

impl Pair {
    /// The `variables` are for Mooncake.
    pub(crate) async fn start(
        metadata: &str,
        protocol: Protocol,
        variables: &[(&str, &str)],
    ) -> Self {
        let mut theirs = Mooncake::start(metadata, protocol, variables);
        let mut config = EngineConfig::default();
        config.metadata = metadata.parse().unwrap();
        config.name = (metadata != PEER_TO_PEER).then(|| "kvferry-node".to_owned());
        config.timeout = TIMEOUT;
        config.directory.refresh_timeout = TIMEOUT;
        // A heartbeat would undo a test's edit of the descriptor.
        config.directory.heartbeat = 5 * TIMEOUT;
        config.directory.lease_ttl = 15 * TIMEOUT;
        config.rdma.devices = vec![OUR_DEVICE.to_owned()];
        // So that requests cross from one of our chunks to the next.
        config.rdma.max_region_bytes = 1 << 20;
        if protocol == Protocol::Tcp {
            config.protocols = "tcp".parse().unwrap();
        }
        let ours = Engine::start(config).await.unwrap();
        Self {
            our_pool: ours.allocate(POOL_LEN, Access::ReadWrite).await.unwrap(),
            ours,
            their_pool: theirs.allocate(POOL_LEN),
            theirs,
            protocol,
            seed: 0,
        }
    }

    /// Each node reads, writes, notifies and probes the other. They take turns, since over RDMA
    /// Mooncake uses one connection for both directions.
    pub(crate) async fn exchange_everything(&mut self) {
        let peer = self.open().await;
        assert_eq!(peer.incarnation(), None);
        // After a crash, Mooncake lists the buffers of its last incarnation before its own.
        let offered = &peer.descriptor().buffers;
        assert!(offered.iter().any(|buffer| buffer.addr == self.their_pool));
        assert_eq!(
            self.theirs.first_buffer(self.ours.name()),
            self.our_pool.addr()
        );

        for operation in [Operation::Write, Operation::Read] {
            self.kvferry_moves(&peer, operation).await;
            self.mooncake_moves(operation).await;
        }

        peer.notify(NOTIFY.0, NOTIFY.1).await.unwrap();
        assert_eq!(
            self.theirs.take_notifies(),
            [(NOTIFY.0.into(), NOTIFY.1.into())]
        );
        peer.probe().await.unwrap();
        assert!(self.theirs.probe(self.ours.name()));
    }

    pub(crate) async fn open(&self) -> Peer {
        self.ours.open(&self.theirs.name).await.unwrap()
    }

    pub(crate) async fn kvferry_moves(&mut self, peer: &Peer, operation: Operation) {
        let (local, remote) = (self.fresh_bytes(), self.fresh_bytes());
        self.theirs.load(self.their_pool, &remote);
        let mut rest = self.ours.allocate(POOL_LEN, Access::Local).await.unwrap();
        let region = rest.region().clone();
        rest.copy_in(0, &local).unwrap();

        let request = |piece: Piece| {
            let remote = self.their_pool + piece.remote as u64;
            Request::new(operation, rest.split_to(piece.len), remote)
        };
        let mut found = Vec::new();
        for outcome in peer.submit(pieces().map(request).collect()).await {
            assert_eq!(outcome.protocol(), Some(self.protocol));
            found.extend(outcome.into_result().unwrap().to_vec().unwrap());
        }
        found.extend(rest.to_vec().unwrap());
        let found = [found, self.theirs.bytes(self.their_pool)];
        assert_moved(operation, [local, remote], found);
        self.ours.unregister(&[region]).await.unwrap();
    }

    pub(crate) async fn mooncake_moves(&mut self, operation: Operation) {
        let (local, remote) = (self.fresh_bytes(), self.fresh_bytes());
        self.theirs.load(self.their_pool, &local);
        self.our_pool.copy_in(0, &remote).unwrap();

        let request = |piece: Piece| {
            let remote = self.our_pool.addr() + piece.remote as u64;
            (self.their_pool + piece.local as u64, remote, piece.len)
        };
        let requests: Vec<_> = pieces().map(request).collect();
        let name = self.ours.name();
        assert!(
            self.theirs
                .transfer(name, operation, &requests, Some(NOTIFY))
        );
        let notify = tokio::time::timeout(TIMEOUT, self.ours.next_notify());
        let notify = notify.await.unwrap().unwrap();
        assert_eq!((&*notify.name, &*notify.message), NOTIFY);

        if self.theirs.writes_unconfirmed && operation == Operation::Write {
            let [_, expected] = moved(operation, [local.clone(), remote.clone()]);
            eventually(TIMEOUT, || self.our_pool.to_vec().unwrap() == expected);
        }
        let found = [
            self.theirs.bytes(self.their_pool),
            self.our_pool.to_vec().unwrap(),
        ];
        assert_moved(operation, [local, remote], found);
    }

    /// On a new pair, this has both nodes connect to each other at about the same moment.
    pub(crate) async fn write_both_ways_at_once(&mut self) {
        let (from_us, from_them) = (self.fresh_bytes(), self.fresh_bytes());
        let mut source = self.ours.allocate(POOL_LEN, Access::Local).await.unwrap();
        source.copy_in(0, &from_us).unwrap();
        self.theirs.load(self.their_pool, &from_them);
        let (inbox, peer) = (self.theirs.allocate(POOL_LEN), self.open().await);

        let ours = peer.submit(vec![Request::write(source, inbox)]);
        let theirs = [(self.their_pool, self.our_pool.addr(), POOL_LEN)];
        assert!((self.theirs).transfer(self.ours.name(), Operation::Write, &theirs, None));
        ours.await.remove(0).into_result().unwrap();
        assert!(self.theirs.bytes(inbox) == from_us);
        assert!(self.our_pool.to_vec().unwrap() == from_them);
    }

    /// kvferry refuses a range that Mooncake does not offer, and finds one that it offers later.
    pub(crate) async fn reach_beyond_the_first_region(&mut self) {
        let peer = self.open().await;
        let write = async |pair: &Self, remote| {
            let mut page = pair.ours.allocate(4096, Access::Local).await.unwrap();
            page.copy_in(0, &[7; 4096]).unwrap();
            let mut outcomes = peer.submit(vec![Request::write(page, remote)]).await;
            outcomes.remove(0).into_result().map(drop)
        };
        let before = self.theirs.bytes(self.their_pool);
        let across_the_end = write(self, self.their_pool + POOL_LEN as u64 - 1).await;
        assert!(matches!(
            across_the_end,
            Err(TransferError::OutOfRange { .. })
        ));
        assert!(self.theirs.bytes(self.their_pool) == before);

        let later = self.theirs.allocate(4096);
        write(self, later).await.unwrap();
        assert_eq!(self.theirs.bytes(later), [7; 4096]);
    }

    /// Neither a probe nor a notify mistakes a killed Mooncake node for a live one.
    pub(crate) async fn outlive_mooncake(mut self) {
        let peer = self.open().await;
        self.theirs.kill();
        for result in [peer.probe().await, peer.notify("late", "news").await] {
            let error = result.unwrap_err();
            assert!(
                matches!(error, Error::Transfer(TransferError::Unreachable { .. })),
                "{error}"
            );
        }
        self.ours.shutdown().await;
    }

    fn fresh_bytes(&mut self) -> Vec<u8> {
        self.seed += 1;
        let mut bytes = vec![0; POOL_LEN];
        pattern(self.seed, 0, &mut bytes);
        bytes
    }
}

/// One request, as offsets into the initiator's pool and the target's.
struct Piece {
    local: usize,
    remote: usize,
    len: usize,
}

/// Lengths around both sides' slices and frames, and then many short ones. They are packed at the
/// initiator, and lie in reverse order with gaps at the target, the first at its very end.
fn pieces() -> impl Iterator<Item = Piece> {
    let edges = [
        1,
        4095,
        16 << 10,
        64 << 10,
        (64 << 10) + 1,
        (80 << 10) + 1,
        (2 << 20) + 7,
    ];
    let (mut local, mut remote_end) = (0, POOL_LEN);
    edges.into_iter().chain(500..600).map(move |len| {
        let remote = remote_end - len;
        let piece = Piece { local, remote, len };
        (local, remote_end) = (local + len, remote - 13);
        piece
    })
}

/// The initiator's pool and the target's, once all pieces have moved.
fn moved(operation: Operation, [mut initiator, mut target]: [Vec<u8>; 2]) -> [Vec<u8>; 2] {
    for Piece { local, remote, len } in pieces() {
        let (local, remote) = (&mut initiator[local..][..len], &mut target[remote..][..len]);
        match operation {
            Operation::Read => local.copy_from_slice(remote),
            Operation::Write => remote.copy_from_slice(local),
        }
    }
    [initiator, target]
}

/// Compares both pools whole, so a byte that changed outside the pieces counts too.
#[track_caller]
fn assert_moved(operation: Operation, before: [Vec<u8>; 2], found: [Vec<u8>; 2]) {
    let sides = ["initiator", "target"].into_iter();
    for ((side, expected), found) in sides.zip(moved(operation, before)).zip(found) {
        assert!(
            found == expected,
            "after a {operation:?}, the {side}'s pool is first wrong at byte {:?}",
            found.iter().zip(&expected).position(|(a, b)| a != b)
        );
    }
}
