//! How many hits an object of each class and age is likely to give for the time that it stays.

use smallvec::SmallVec;

use super::{CLASSES, Class};

/// Ages are told apart to half an octave.
const AGES: usize = 64;

/// Counts halve in the time that the store and its ghosts take to turn over this often.
const HALF_LIFE: f64 = 2.0;

/// Each class counts as having this many average members more, which steadies one that has few.
const PRIOR: f64 = 1000.0;

pub(super) struct Odds {
    histories: [History; CLASSES],
    /// The bits of hit densities, which order as those do.
    ranks: [[u32; AGES]; CLASSES],
}

#[derive(Clone, Copy)]
struct History {
    entries: f64,
    reuses: [f64; AGES],
}

impl Default for Odds {
    /// All ranks are equal, so the least recently used object goes first.
    fn default() -> Self {
        Self {
            histories: [History::EMPTY; CLASSES],
            ranks: [[0; AGES]; CLASSES],
        }
    }
}

impl Odds {
    pub(super) fn note_entry(&mut self, class: Class) {
        self.histories[class as usize].entries += 1.0;
    }

    pub(super) fn note_reuse(&mut self, class: Class, age: u32) {
        self.histories[class as usize].reuses[bucket_of(age)] += 1.0;
    }

    /// Higher for an object that is more worth keeping. It never rises with age.
    pub(super) fn rank(&self, class: Class, age: u32) -> u32 {
        self.ranks[class as usize][bucket_of(age)]
    }

    /// Works the ranks out anew, after some `turnovers` of the store and its ghosts.
    pub(super) fn review(&mut self, turnovers: f64) {
        let kept = 0.5_f64.powf(turnovers / HALF_LIFE);
        let mut all = History::EMPTY;
        for history in &mut self.histories {
            *history = History::EMPTY.plus(history, kept);
            all = all.plus(history, 1.0);
        }
        let weight = PRIOR / all.entries.max(PRIOR);
        self.ranks = (self.histories).map(|history| history.plus(&all, weight).ranks());
    }
}

impl History {
    const EMPTY: Self = Self {
        entries: 0.0,
        reuses: [0.0; AGES],
    };

    fn plus(mut self, other: &Self, weight: f64) -> Self {
        self.entries += other.entries * weight;
        for (own, other) in self.reuses.iter_mut().zip(other.reuses) {
            *own += other * weight;
        }
        self
    }

    /// The hits for each unit of room and time, by age. A lean age that leads to a rich one is
    /// worth waiting through, so the two are pooled.
    fn ranks(&self) -> [u32; AGES] {
        let mut stretches = SmallVec::<[Stretch; AGES]>::new();
        let mut waiting = self.entries;
        for (bucket, &hits) in self.reuses.iter().enumerate() {
            let cost = (waiting - hits / 2.0).max(1.0) * width_of(bucket);
            waiting -= hits;
            let mut stretch = Stretch {
                first: bucket,
                hits,
                cost,
            };
            while let Some(&earlier) = stretches.last()
                && earlier.density() <= stretch.density()
            {
                stretches.pop();
                stretch.first = earlier.first;
                stretch.hits += earlier.hits;
                stretch.cost += earlier.cost;
            }
            stretches.push(stretch);
        }
        let mut ranks = [0; AGES];
        for stretch in stretches {
            ranks[stretch.first..].fill((stretch.density() as f32).to_bits());
        }
        ranks
    }
}

/// Neighbouring ages that share a rank.
#[derive(Clone, Copy)]
struct Stretch {
    first: usize,
    hits: f64,
    cost: f64,
}

impl Stretch {
    fn density(self) -> f64 {
        self.hits / self.cost
    }
}

fn bucket_of(age: u32) -> usize {
    let age = u64::from(age).max(1);
    (age * age).ilog2() as usize
}

fn width_of(bucket: usize) -> f64 {
    (std::f64::consts::SQRT_2 - 1.0) * (bucket as f64 / 2.0).exp2()
}
