//! The faults of a run: rounds that each hold every fault once, in an order that the seed decides.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use crate::board::Counter;
use crate::cluster::{Cluster, LEADER_LEASE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Master,
    Donor,
    Writer,
    Reader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Blow {
    Kill,
    Terminate,
    Freeze,
}

/// Clients handle no signal, so to them SIGTERM is a kill.
const ROUND: [(Kind, Blow); 10] = [
    (Kind::Master, Blow::Kill),
    (Kind::Master, Blow::Terminate),
    (Kind::Master, Blow::Freeze),
    (Kind::Donor, Blow::Kill),
    (Kind::Donor, Blow::Terminate),
    (Kind::Donor, Blow::Freeze),
    (Kind::Writer, Blow::Kill),
    (Kind::Writer, Blow::Freeze),
    (Kind::Reader, Blow::Kill),
    (Kind::Reader, Blow::Freeze),
];

pub(crate) struct Schedule {
    rng: Rng,
    round: Vec<(Kind, Blow)>,
    due: Instant,
    pub(crate) dealt: BTreeMap<(Kind, Blow), u64>,
    /// How many faults came just after a put of a long value had begun.
    pub(crate) aimed: u64,
}

impl Schedule {
    pub(crate) fn new(rng: Rng) -> Self {
        Self {
            rng,
            round: Vec::new(),
            due: Instant::now(),
            dealt: ROUND.map(|fault| (fault, 0)).into(),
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
            self.round = ROUND.to_vec();
            self.rng.shuffle(&mut self.round);
        }
        let (kind, mut blow) = self.round[0];
        let long_puts = &cluster.board.long_puts;
        let mut victims = cluster.targets(kind);
        victims.retain(|it| blow == Blow::Freeze || kind == Kind::Master || !it.is_survivor());
        if victims.is_empty() {
            return Ok(());
        }
        let victim = victims.swap_remove(self.rng.u64(..) as usize % victims.len());
        // From less than a guard to more than the wait for an absent donor.
        let mut length = Duration::from_millis(self.rng.u64(100..4000));
        if victim.is_survivor() && blow != Blow::Freeze {
            // This leader must live, so it is deposed, and the blow waits for its successor.
            (blow, length) = (Blow::Freeze, length.max(2 * LEADER_LEASE));
        } else {
            self.round.remove(0);
        }
        *self.dealt.entry((kind, blow)).or_default() += 1;
        self.due = Instant::now() + Duration::from_millis(self.rng.u64(..3000));
        match kind {
            Kind::Writer => self.aim_at(&long_puts[victim.index..=victim.index]),
            Kind::Donor => self.aim_at(long_puts),
            Kind::Master | Kind::Reader => {}
        }
        victim.strike(blow, length)?;
        if (kind, blow) == (Kind::Donor, Blow::Kill) {
            let donor = victim.index;
            cluster.board.kills[donor].add(1);
        }
        let flipped = cluster.disks.flip_bits(&mut self.rng)?;
        cluster.board.flipped_bits.add(flipped);
        Ok(())
    }

    /// Waits until one of `long_puts` is under way. Writers spend most of their time on making
    /// values, so a fault at a random moment would seldom meet a copy.
    fn aim_at(&mut self, long_puts: &[Counter]) {
        const PATIENCE: Duration = Duration::from_secs(1);
        const POLL: Duration = Duration::from_micros(200);
        // About as long as the reservation and the copy take.
        let lag = Duration::from_micros(self.rng.u64(..3000));
        let begun = || long_puts.iter().map(Counter::get).sum::<u64>();
        let (start, before) = (Instant::now(), begun());
        while start.elapsed() < PATIENCE {
            thread::sleep(POLL);
            if begun() > before {
                self.aimed += 1;
                return thread::sleep(lag);
            }
        }
    }
}
