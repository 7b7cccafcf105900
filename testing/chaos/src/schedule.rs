//! The faults of a run: rounds that each hold every fault once, in an order that the seed decides.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use te_testkit::Redis;

use crate::board::Counter;
use crate::cluster::{Cluster, LEADER_LEASE, Topology};
use crate::member::Member;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Master,
    Donor,
    Writer,
    Reader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Signal {
    Kill,
    Terminate,
    Freeze,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    Signal(Kind, Signal),
    /// A donor is frozen until the master has given it up.
    LongFreeze,
    /// A donor is killed or frozen, and a writer calls `remove_all` meanwhile.
    Sweep,
    /// redis restarts with nothing.
    ElectionLost,
    /// The master is killed, and restarts with an empty folder.
    StateLost,
    /// The master is killed, and until it is killed again has an empty folder that it can only read.
    StateUnwritable,
    /// All servers are killed, and restart in any order.
    PowerCut,
}

const OF_BOTH: [Fault; 7] = [
    Fault::Signal(Kind::Master, Signal::Kill),
    Fault::Signal(Kind::Master, Signal::Terminate),
    Fault::Signal(Kind::Master, Signal::Freeze),
    Fault::Signal(Kind::Donor, Signal::Kill),
    Fault::Signal(Kind::Donor, Signal::Terminate),
    Fault::Signal(Kind::Donor, Signal::Freeze),
    Fault::Sweep,
];
/// Clients handle no signal, so to them SIGTERM is a kill.
const OF_ELECTED: [Fault; 5] = [
    Fault::Signal(Kind::Writer, Signal::Kill),
    Fault::Signal(Kind::Writer, Signal::Freeze),
    Fault::Signal(Kind::Reader, Signal::Kill),
    Fault::Signal(Kind::Reader, Signal::Freeze),
    Fault::ElectionLost,
];
const OF_LONE: [Fault; 3] = [Fault::StateLost, Fault::StateUnwritable, Fault::PowerCut];

/// Milliseconds, from less than a guard to more than a leader's lease.
const OUTAGE: Range<u64> = 100..4000;
/// Longer than the default `donor_timeout`.
const LONG_OUTAGE: Range<u64> = 12_500..15_000;
const PAUSE: Range<u64> = 0..2500;

pub(crate) struct Schedule {
    rng: Rng,
    faults: Vec<Fault>,
    /// The rest of the round, last first.
    round: Vec<Fault>,
    due: Instant,
    pub(crate) dealt: BTreeMap<Fault, u64>,
    /// How many faults came just after a put of a long value had begun.
    pub(crate) aimed: u64,
}

impl Schedule {
    pub(crate) fn new(rng: Rng, topology: Topology) -> Self {
        let faults = match topology {
            Topology::Elected => [&OF_BOTH[..], &OF_ELECTED].concat(),
            Topology::Lone => [&OF_BOTH[..], &OF_LONE].concat(),
        };
        Self {
            rng,
            round: Vec::new(),
            due: Instant::now(),
            dealt: faults.iter().map(|&fault| (fault, 0)).collect(),
            faults,
            aimed: 0,
        }
    }

    /// How often the rarest fault has been dealt.
    pub(crate) fn rounds(&self) -> u64 {
        self.dealt.values().copied().min().unwrap_or(0)
    }

    /// Deals the next fault, if it is due and has a victim. Faults overlap, and each comes with
    /// damage to a disk.
    pub(crate) fn advance(&mut self, cluster: &mut Cluster) -> Result<()> {
        if Instant::now() < self.due {
            return Ok(());
        }
        if self.round.is_empty() {
            self.round = self.faults.clone();
            self.rng.shuffle(&mut self.round);
            // First, so that the others fall into it.
            self.round.push(Fault::LongFreeze);
        }
        let fault = *self.round.last().expect("it was just filled");
        let Some(dealt) = self.deal(fault, cluster)? else {
            return Ok(());
        };
        self.round.pop_if(|fault| *fault == dealt);
        *self.dealt.entry(dealt).or_default() += 1;
        self.due = Instant::now() + self.millis(PAUSE);
        let flipped = cluster.disks.flip_bits(&mut self.rng)?;
        cluster.board.flipped_bits.add(flipped);
        Ok(())
    }

    /// Returns what it has dealt, which is another fault if this one needs that first.
    fn deal(&mut self, fault: Fault, cluster: &mut Cluster) -> Result<Option<Fault>> {
        let (kind, signal, outage) = match fault {
            Fault::Signal(kind, signal) => (kind, signal, OUTAGE),
            Fault::LongFreeze => (Kind::Donor, Signal::Freeze, LONG_OUTAGE),
            Fault::Sweep if self.rng.bool() => (Kind::Donor, Signal::Kill, 3000..OUTAGE.end),
            Fault::Sweep => (Kind::Donor, Signal::Freeze, 3000..OUTAGE.end),
            Fault::StateLost | Fault::StateUnwritable => (Kind::Master, Signal::Kill, OUTAGE),
            Fault::ElectionLost => {
                cluster.members[0].note("ElectionLost");
                cluster.redis.iter_mut().for_each(Redis::restart);
                return Ok(Some(fault));
            }
            Fault::PowerCut => return self.cut_power(cluster).map(|()| Some(fault)),
        };
        let (board, mut length) = (cluster.board, self.millis(outage));
        if (cluster.topology, kind) == (Topology::Lone, Kind::Master) {
            // With no standby, little would be left of the run.
            length /= 3;
        }
        let mut victims = cluster.targets(kind);
        victims.retain(|it| signal == Signal::Freeze || kind == Kind::Master || !it.is_survivor);
        if victims.is_empty() {
            return Ok(None);
        }
        let victim = victims.swap_remove(self.rng.usize(..victims.len()));
        if victim.is_survivor && signal != Signal::Freeze {
            // This leader must live, so it is deposed, and the signal waits for the next leader.
            victim.signal(Signal::Freeze, length.max(LEADER_LEASE * 3 / 2))?;
            return Ok(Some(Fault::Signal(kind, Signal::Freeze)));
        }
        match kind {
            Kind::Writer => self.aim_at(&board.long_puts[victim.index..=victim.index]),
            Kind::Donor => self.aim_at(&board.long_puts),
            Kind::Master | Kind::Reader => {}
        }
        victim.note(&format!("{fault:?}"));
        victim.signal(signal, length)?;
        if (kind, signal) == (Kind::Donor, Signal::Kill) {
            board.kills[victim.index].add(1);
        }
        match fault {
            Fault::Sweep => board.sweeps_due.add(1),
            Fault::StateLost => cluster.state.erase(),
            Fault::StateUnwritable => {
                cluster.state.erase();
                cluster.state.set_writable(false);
            }
            Fault::Signal(Kind::Master, Signal::Kill) => cluster.state.set_writable(true),
            _ => {}
        }
        Ok(Some(fault))
    }

    fn cut_power(&mut self, cluster: &mut Cluster) -> Result<()> {
        let is_server = |it: &&mut Member| matches!(it.kind, Kind::Master | Kind::Donor);
        for server in cluster.members.iter_mut().filter(is_server) {
            server.note("PowerCut");
            server.signal(Signal::Kill, self.millis(OUTAGE) / 2)?;
        }
        cluster.board.kills.iter().for_each(|kills| kills.add(1));
        cluster.state.set_writable(true);
        Ok(())
    }

    fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.u64(range))
    }

    /// Waits until one of `long_puts` is under way. Writers spend most of their time on making
    /// values, so a fault at a random moment would seldom meet a copy.
    fn aim_at(&mut self, long_puts: &[Counter]) {
        const TIMEOUT: Duration = Duration::from_secs(1);
        const POLL: Duration = Duration::from_micros(200);
        // About as long as the reservation and the copy take.
        let lag = Duration::from_micros(self.rng.u64(..3000));
        let begun = || long_puts.iter().map(Counter::get).sum::<u64>();
        let (start, before) = (Instant::now(), begun());
        while start.elapsed() < TIMEOUT {
            thread::sleep(POLL);
            if begun() > before {
                self.aimed += 1;
                return thread::sleep(lag);
            }
        }
    }
}
