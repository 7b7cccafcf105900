//! The processes, the clock, and the queue of what happens next.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use store_protocol::Amendment;

use crate::client::{Client, ClientEvent};
use crate::disk::Disk;
use crate::donor::{Donor, DonorEvent};
use crate::election::{Registry, Term};
use crate::engine::{Engines, Piece, SubBatch, TransferId};
use crate::exam::Exam;
use crate::master::{Master, MasterEvent};
use crate::network::{ConnectionId, Network};
use crate::oracle::Oracle;
use crate::scenario::{Scenario, Weather};
use crate::{Checked, Coverage, Options, Safeguard, Seen, Violation};

/// How long faults go on.
const STORM: Duration = ms(20_000);

/// A hundred times what a seed takes, so only a livelock gets there.
const MAX_STEPS: u64 = 500_000;

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) struct World {
    pub(crate) scenario: Scenario,
    options: Options,
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    /// By time, and then in the order of scheduling.
    queue: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    processes: BTreeMap<Node, Process>,
    pub(crate) network: Network,
    pub(crate) engines: Engines,
    pub(crate) disks: Vec<Disk>,
    pub(crate) registry: Registry,
    pub(crate) masters: Vec<Master>,
    pub(crate) donors: Vec<Donor>,
    pub(crate) clients: Vec<Client>,
    pub(crate) oracle: Oracle,
    /// Starts when the faults end.
    pub(crate) exam: Option<Exam>,
    pub(crate) coverage: Coverage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node {
    Master(usize),
    Donor(usize),
    Client(usize),
    /// Where the election is held and the roster is kept.
    Registry,
}

#[derive(Debug, Default)]
pub(crate) struct Process {
    /// Counts its deaths, each of which voids the events that were on their way to it.
    pub(crate) incarnation: u32,
    pub(crate) is_up: bool,
    pub(crate) stalled_until: Duration,
}

impl Process {
    pub(crate) fn runs_at(&self, now: Duration) -> bool {
        self.is_up && self.stalled_until <= now
    }
}

#[derive(Debug)]
pub(crate) enum Event {
    /// For one incarnation of a process, once that is not stalled.
    For(Node, u32, Input),
    Start(Node),
    /// Needs no help from either process.
    Land(Piece),
    /// Waits for the writer or the donor, whichever has the next move.
    Pull(SubBatch),
    Save(usize, Term, Box<Amendment>),
    Fault,
    /// Freezes or kills a process.
    Strike(Node),
    Calm,
    Examine,
}

#[derive(Debug)]
pub(crate) enum Input {
    Readable(ConnectionId),
    TransferEnded(TransferId),
    /// What is left to copy of a read on one host.
    Mapped(Piece),
    Master(MasterEvent),
    Donor(DonorEvent),
    Client(ClientEvent),
}

impl World {
    pub(crate) fn new(seed: u64, options: Options) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::draw(&mut rng);
        let masters = (0..scenario.masters()).map(Node::Master);
        let donors = (0..scenario.donors).map(Node::Donor);
        let clients = (0..scenario.clients()).map(Node::Client);
        let nodes = masters.chain(donors).chain(clients);
        Self {
            options,
            rng,
            now: Duration::ZERO,
            queue: BTreeMap::new(),
            scheduled: 0,
            processes: nodes.map(|node| (node, Process::default())).collect(),
            network: Network::default(),
            engines: Engines::new(scenario.donors),
            disks: scenario
                .disk_blocks
                .iter()
                .copied()
                .map(Disk::new)
                .collect(),
            registry: Registry::default(),
            masters: defaults(scenario.masters()),
            donors: defaults(scenario.donors),
            clients: defaults(scenario.clients()),
            oracle: Oracle::new(&scenario),
            exam: None,
            coverage: Coverage::default(),
            scenario,
        }
    }

    pub(crate) fn run(&mut self) -> Checked {
        self.trace(format_args!("{:?}", self.scenario));
        for node in self.nodes() {
            self.after(Duration::ZERO, Event::Start(node));
        }
        self.after(ms(1000), Event::Fault);
        self.after(STORM, Event::Calm);
        while !self.exam.as_ref().is_some_and(Exam::is_passed) {
            let ((now, _), event) = self.queue.pop_first().expect("masters tick for ever");
            self.now = now;
            self.oracle.advance(now);
            if self.oracle.step > MAX_STEPS {
                return Err(Violation::Stuck("the steps do not end".into()));
            }
            self.step(event)?;
        }
        self.coverage[Seen::Step] = self.oracle.step;
        Ok(())
    }

    fn step(&mut self, event: Event) -> Checked {
        match event {
            Event::For(node, incarnation, input) => {
                let process = &self.processes[&node];
                if process.incarnation != incarnation {
                    return Ok(());
                } else if process.stalled_until <= self.now {
                    return self.take(node, input);
                }
                // A process that wakes finds its timers and sockets ready in any order.
                let left = process.stalled_until - self.now + self.latency();
                self.tell(node, left, input);
            }
            Event::Start(node) => self.start(node),
            Event::Land(piece) => return self.land(piece),
            Event::Pull(sub_batch) => return self.advance_pull(sub_batch),
            Event::Save(master, term, amendment) => self.save_arrives(master, term, *amendment),
            Event::Fault => self.inject_fault(),
            Event::Strike(node) if self.exam.is_none() => self.freeze_or_kill(node),
            Event::Strike(_) => {}
            Event::Calm => self.begin_exam(),
            Event::Examine => return self.examine(),
        }
        Ok(())
    }

    fn take(&mut self, node: Node, input: Input) -> Checked {
        if let Input::Mapped(unread) = input {
            return self.read_mapped(node, unread);
        }
        match node {
            Node::Master(at) => self.master_takes(at, input),
            Node::Donor(at) => self.donor_takes(at, input),
            Node::Client(at) => self.client_takes(at, input),
            Node::Registry => unreachable!("the registry is no process"),
        }
    }

    pub(crate) fn start(&mut self, node: Node) {
        if std::mem::replace(&mut self.process(node).is_up, true) {
            return;
        }
        self.trace(format_args!("{node:?} starts"));
        match node {
            Node::Master(at) => self.start_master(at),
            Node::Donor(at) => self.start_donor(at),
            Node::Client(at) => self.start_client(at),
            Node::Registry => unreachable!("the registry is no process"),
        }
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.processes.keys().copied().collect()
    }

    pub(crate) fn process(&mut self, node: Node) -> &mut Process {
        self.processes.get_mut(&node).expect("a process")
    }

    pub(crate) fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), event);
    }

    pub(crate) fn tell(&mut self, node: Node, delay: Duration, input: Input) {
        self.after(
            delay,
            Event::For(node, self.processes[&node].incarnation, input),
        );
    }

    pub(crate) fn up_to(&mut self, limit: Duration) -> Duration {
        Duration::from_micros(self.rng.u64(..=limit.as_micros() as u64))
    }

    pub(crate) fn latency(&mut self) -> Duration {
        Duration::from_micros(self.rng.u64(50..4000))
    }

    /// Whether something goes wrong here, where that is `weight` times as likely as for a frame.
    pub(crate) fn mishap(&mut self, weight: u32) -> bool {
        self.exam.is_none()
            && self.scenario.weather == Weather::Everything
            && self.rng.u32(..self.scenario.mishap_odds) < weight
    }

    pub(crate) fn has(&self, safeguard: Safeguard) -> bool {
        self.options.without != Some(safeguard)
    }

    pub(crate) fn trace(&self, what: fmt::Arguments<'_>) {
        if self.options.trace {
            println!("{} {:.4} {what}", self.oracle.step, self.now.as_secs_f64());
        }
    }
}

fn defaults<T: Default>(count: usize) -> Vec<T> {
    (0..count).map(|_| T::default()).collect()
}
