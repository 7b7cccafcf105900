//! Nodes to test with, and the scenarios that run on every transport.

pub(crate) mod endurance;
pub(crate) mod landing;
mod logs;
pub(crate) mod ranges;
pub(crate) mod restarts;
pub(crate) mod scale;
mod setup;
#[allow(unsafe_code)]
mod target;

use te_testkit::{assert_pattern, pattern};
use transfer_engine::{
    Access, Buffer, Engine, Operation, Outcome, Peer, Protocol, Request, Span, TransferError,
};

pub(crate) use self::{
    logs::{capture_logs, logged},
    setup::Setup,
    target::{Offer, Order, POOL, Pages, Target, UNTOUCHED},
};

/// The two ends of a test, and the transport that must carry every request between them.
#[derive(Clone, Debug)]
pub(crate) struct Rig {
    pub(crate) near: Setup,
    pub(crate) far: Setup,
    pub(crate) protocol: Protocol,
}

impl Rig {
    /// An engine in this process, and its handle to a target in another.
    pub(crate) async fn connect(&self) -> (Initiator, Target, Peer) {
        let (initiator, target) = (self.initiator().await, Target::start(&self.far));
        let peer = initiator.open(&target).await;
        (initiator, target, peer)
    }

    pub(crate) async fn initiator(&self) -> Initiator {
        Initiator {
            engine: Engine::start(self.near.config()).await.unwrap(),
            page: self.far.page,
            protocol: self.protocol,
        }
    }
}

/// Makes requests for the pages of a [`Target`], and checks their outcomes.
#[derive(Clone, Debug)]
pub(crate) struct Initiator {
    pub(crate) engine: Engine,
    pub(crate) page: usize,
    pub(crate) protocol: Protocol,
}

impl Initiator {
    pub(crate) async fn open(&self, target: &Target) -> Peer {
        self.engine.open(&target.name).await.unwrap()
    }

    /// Where a page is in every target.
    pub(crate) fn addr(&self, page: usize) -> u64 {
        target::BASE + (page * self.page) as u64
    }

    /// A registered buffer with what `pages` hold once they are filled from `seed`.
    pub(crate) async fn buffer(&self, seed: u64, pages: Pages) -> Buffer {
        let mut buffer = self.blank(pages.len() * self.page).await;
        pattern(seed, self.addr(pages.start), buffer.bytes_mut().unwrap());
        buffer
    }

    pub(crate) async fn blank(&self, len: usize) -> Buffer {
        self.engine.allocate(len, Access::Local).await.unwrap()
    }

    pub(crate) async fn write(&self, seed: u64, pages: Pages) -> Request {
        let addr = self.addr(pages.start);
        Request::write(self.buffer(seed, pages).await, addr)
    }

    pub(crate) async fn read(&self, pages: Pages) -> Request {
        let buffer = self.blank(pages.len() * self.page).await;
        Request::read(buffer, self.addr(pages.start))
    }

    /// A request that moves the start of the pool over and over, for longer than any test waits.
    pub(crate) fn endless(&self, operation: Operation, buffer: Buffer) -> Request {
        let span = Span::new(0, self.addr(POOL.start), buffer.len());
        Request::with_spans(operation, buffer, std::iter::repeat_n(span, 1 << 14))
    }

    #[track_caller]
    pub(crate) fn landed(&self, outcome: Outcome) -> Buffer {
        outcome.result().unwrap();
        assert_eq!(outcome.protocol(), Some(self.protocol));
        outcome.into_buffer()
    }

    /// The error of a request that the transport has had.
    #[track_caller]
    pub(crate) fn failed(&self, outcome: &Outcome) -> TransferError {
        let error = outcome.result().unwrap_err().clone();
        assert_eq!(outcome.protocol(), Some(self.protocol), "{error}");
        error
    }

    pub(crate) async fn assert_writes(&self, peer: &Peer, seed: u64, pages: Pages) {
        self.landed(run(peer, self.write(seed, pages).await).await);
    }

    pub(crate) async fn assert_reads(&self, peer: &Peer, seed: u64, pages: Pages) {
        let addr = self.addr(pages.start);
        let buffer = self.landed(run(peer, self.read(pages).await).await);
        assert_pattern(seed, addr, buffer.bytes().unwrap());
    }
}

pub(crate) async fn run(peer: &Peer, request: Request) -> Outcome {
    peer.submit(vec![request]).await.remove(0)
}

macro_rules! assert_matches {
    ($value:expr, $pattern:pat) => {
        match &$value {
            value => assert!(matches!(value, $pattern), "{value:?}"),
        }
    };
}
pub(crate) use assert_matches;

/// Makes a test of each scenario, on the rig given.
macro_rules! scenarios {
    ($(#[$attribute:meta])? on $rig:expr) => {
        $crate::common::scenarios! { @each [$(#[$attribute])?] $rig;
            endurance::small_transfers_leave_nothing_behind,
            endurance::registrations_leave_nothing_behind,
            endurance::restarts_of_a_peer_leave_nothing_behind,
            scale::a_batch_longer_than_any_queue_waits_for_room,
            scale::very_many_regions_are_reached_and_the_last_costs_what_the_first_did,
            landing::a_write_has_landed_when_it_completes_or_is_announced,
            landing::dead_and_frozen_peers_do_not_hold_up_a_healthy_one,
            landing::a_fenced_token_lands_nothing_more,
            ranges::bad_ranges_fail_alone_and_touch_nothing,
            ranges::regions_come_and_go_under_an_open_handle,
            ranges::unregistering_cuts_off_a_write_in_flight,
            restarts::a_restart_on_the_same_ports_is_noticed,
            restarts::a_restart_on_another_data_port_is_noticed,
            restarts::a_restart_under_a_name_is_noticed_on_any_ports
        }
    };
    (@each $attributes:tt $rig:expr; $($module:ident::$name:ident),*) => {
        $($crate::common::scenarios! { @one $attributes $rig; $module::$name })*
    };
    (@one [$($attribute:tt)*] $rig:expr; $module:ident::$name:ident) => {
        #[tokio::test(flavor = "multi_thread")]
        $($attribute)*
        async fn $name() {
            $crate::common::$module::$name($rig).await;
        }
    };
}
pub(crate) use scenarios;
