//! The faults that hit whole processes and links. Smaller mishaps are where they happen.

use std::time::Duration;

use crate::Seen;
use crate::scenario::{Weather, pick};
use crate::world::{Event, Node, World, ms};

impl World {
    pub(crate) fn inject_fault(&mut self) {
        if self.exam.is_some() {
            return;
        }
        let mut gap = self.up_to(self.scenario.fault_gap);
        // The narrowest windows open while the store recovers from the fault before.
        if self.rng.u8(..4) == 0 {
            gap /= 20;
        }
        self.after(gap, Event::Fault);

        let leader = Node::Master(self.registry.leader);
        if self.scenario.weather == Weather::MasterKills {
            return self.crash(leader);
        }
        if self.rng.u8(..25) == 0 {
            return self.cut_power();
        }
        let donor = self.rng.usize(..self.donors.len());
        let client = Node::Client(self.rng.usize(..self.clients.len()));
        let anyone = pick(&mut self.rng, [leader, Node::Donor(donor), client]);
        let has_disk = self.disks[donor].bytes() > 0;
        match self.rng.u8(..if has_disk { 17 } else { 12 }) {
            0 | 1 => self.crash(leader),
            2 | 3 => self.crash(anyone),
            4 | 5 => drop(self.stall(anyone)),
            6 => self.ask_to_leave(donor),
            7 => {
                let open = self.network.open_at(anyone);
                if let Some(connection) = self.rng.choice(open) {
                    self.sever(connection);
                }
            }
            8 => self.partition(Node::Donor(donor), |it| matches!(it, Node::Master(_))),
            9 => self.partition(leader, |it| it == Node::Registry),
            10 | 11 => {
                let mut coin = self.rng.fork();
                self.partition(anyone, |_| coin.u8(..3) > 0);
            }
            12 | 13 => self.crash(Node::Donor(donor)),
            14 | 15 => self.ask_to_leave(donor),
            _ => self.spoil_a_copy(donor),
        }
    }

    /// From a blink to longer than most timeouts.
    pub(crate) fn a_while(&mut self) -> Duration {
        let limit = pick(&mut self.rng, [20, 500, 3000, 7000]);
        self.up_to(ms(limit))
    }

    /// Freezes a process, and returns for how long.
    pub(crate) fn stall(&mut self, node: Node) -> Duration {
        let length = self.a_while();
        self.trace(format_args!("{node:?} stalls for {length:?}"));
        self.coverage.count(Seen::Stall);
        self.process(node).stalled_until = self.now + length;
        length
    }

    /// How much longer a process is frozen.
    pub(crate) fn stalled_for(&mut self, node: Node) -> Duration {
        let now = self.now;
        self.process(node).stalled_until.saturating_sub(now)
    }

    pub(crate) fn freeze_or_kill(&mut self, node: Node) {
        match self.rng.u8(..3) {
            0 => self.crash(node),
            _ => drop(self.stall(node)),
        }
    }

    /// The steps of a put follow so closely that faults at random times would seldom part them.
    pub(crate) fn inject_fault_mid_put(&mut self, writer: usize, donor: usize) {
        if self.mishap(3) {
            let leader = Node::Master(self.registry.leader);
            for node in [leader, Node::Client(writer), Node::Donor(donor)] {
                if self.rng.bool() {
                    let delay = self.latency() * self.rng.u32(..3);
                    self.after(delay, Event::Strike(node));
                }
            }
        }
    }

    fn partition(&mut self, node: Node, mut is_cut_off: impl FnMut(Node) -> bool) {
        let length = self.a_while() + self.a_while();
        self.coverage.count(Seen::Partition);
        for other in self.nodes().into_iter().chain([Node::Registry]) {
            if other != node && is_cut_off(other) {
                self.trace(format_args!("{node:?} loses {other:?} for {length:?}"));
                self.network.cut(node, other, self.now + length);
            }
        }
    }

    /// Every host goes down at once, and each comes back in its own time.
    fn cut_power(&mut self) {
        self.coverage.count(Seen::PowerCut);
        for node in self.nodes() {
            self.sever_all(node);
        }
        self.nodes().into_iter().for_each(|it| self.crash(it));
    }

    fn sever_all(&mut self, node: Node) {
        for connection in self.network.open_at(node) {
            self.sever(connection);
        }
    }

    fn crash(&mut self, node: Node) {
        if !self.process(node).is_up {
            return;
        }
        self.trace(format_args!("{node:?} crashes"));
        // A host that loses power closes nothing.
        if self.scenario.weather == Weather::Everything && self.rng.u8(..3) == 0 {
            self.sever_all(node);
        }
        match node {
            Node::Master(at) => {
                self.coverage.count(Seen::MasterCrash);
                self.end_reign(at);
            }
            Node::Donor(at) => {
                self.coverage.count(Seen::DonorCrash);
                self.end_fetches(at);
                self.engines[at].crash();
                self.crash_disk(at);
            }
            Node::Client(_) | Node::Registry => self.coverage.count(Seen::ClientCrash),
        }
        let downtime = self.a_while() / 2;
        self.exit(node, downtime);
    }

    /// Ends a process, and starts it again after `downtime`.
    pub(crate) fn exit(&mut self, node: Node, downtime: Duration) {
        for connection in self.network.open_at(node) {
            self.close(node, connection);
        }
        let process = self.process(node);
        process.incarnation += 1;
        process.is_up = false;
        process.stalled_until = Duration::ZERO;
        self.after(downtime, Event::Start(node));
    }
}
