//! How many hits an object of each class and age is likely to give for the time that it stays.

use std::array;
use std::f32::consts::SQRT_2;

use smallvec::SmallVec;

use super::rhythm::{CLASSES, Class, FIRST_OF_GAPS};

/// Ages are told apart to half an octave.
const AGES: usize = 64;

/// Counts halve in the time that the store and its ghosts take to turn over this often.
const HALF_LIFE: f64 = 2.0;

/// Each class counts as having this many average members more, which steadies one that has few.
const PRIOR: f64 = 1000.0;

/// How much the classes of the next gaps count, by their distance. The blocks of a prompt return
/// together, so a class has far fewer observations than members.
const NEIGHBOURS: [f64; 2] = [0.5, 0.0625];

pub(super) struct HitDensity {
    histories: Box<[History; CLASSES]>,
    densities: Box<[[f32; AGES]; CLASSES]>,
}

#[derive(Clone, Copy)]
struct History {
    entries: f64,
    reuses: [f64; AGES],
}

impl Default for HitDensity {
    /// All are equal, so the least recently used object goes first.
    fn default() -> Self {
        Self {
            histories: Box::new([History::EMPTY; CLASSES]),
            densities: Box::new([[0.0; AGES]; CLASSES]),
        }
    }
}

impl HitDensity {
    pub(super) fn note_entry(&mut self, class: Class) {
        self.histories[class].entries += 1.0;
    }

    pub(super) fn undo_entry(&mut self, class: Class) {
        let entries = &mut self.histories[class].entries;
        *entries = (*entries - 1.0).max(0.0);
    }

    pub(super) fn note_reuse(&mut self, class: Class, age: u64) {
        self.histories[class].reuses[bucket_of(age)] += 1.0;
    }

    /// The hits for each tick of the clock. It rises toward the age at which the class returns.
    pub(super) fn density(&self, class: Class, age: u64) -> f32 {
        self.densities[class][bucket_of(age)]
    }

    /// Works the densities out anew, after some `turnovers` of the store and its ghosts.
    pub(super) fn review(&mut self, turnovers: f64) {
        let kept = 0.5_f64.powf(turnovers / HALF_LIFE);
        let mut all = History::EMPTY;
        for history in self.histories.iter_mut().filter(|it| it.entries > 0.0) {
            *history = history.times(kept);
            all.add(history, 1.0);
        }
        let prior = all.times(PRIOR / all.entries.max(PRIOR));
        let average = prior.densities();
        for class in 0..CLASSES {
            self.densities[class] = match self.histories[class].entries > 0.0 {
                true => self.with_neighbours(class, prior).densities(),
                false => average,
            };
        }
    }

    fn with_neighbours(&self, class: Class, mut sum: History) -> History {
        sum.add(&self.histories[class], 1.0);
        if class >= FIRST_OF_GAPS {
            for (weight, distance) in NEIGHBOURS.into_iter().zip(1..) {
                let neighbours = [class - distance, class + distance].into_iter();
                for neighbour in neighbours.filter(|it| (FIRST_OF_GAPS..CLASSES).contains(it)) {
                    sum.add(&self.histories[neighbour], weight);
                }
            }
        }
        sum
    }
}

impl History {
    const EMPTY: Self = Self {
        entries: 0.0,
        reuses: [0.0; AGES],
    };

    fn add(&mut self, other: &Self, weight: f64) {
        self.entries += other.entries * weight;
        for (own, other) in self.reuses.iter_mut().zip(&other.reuses) {
            *own += other * weight;
        }
    }

    fn times(&self, weight: f64) -> Self {
        let mut product = Self::EMPTY;
        product.add(self, weight);
        product
    }

    /// By age, the hits for each tick of the best stay that begins there: a lean age that leads to
    /// a rich one is worth waiting through.
    fn densities(&self) -> [f32; AGES] {
        let (mut waiting, mut width) = (self.entries as f32, SQRT_2 - 1.0);
        let stays: [Stay; AGES] = array::from_fn(|bucket| {
            let [before, after] = [bucket.saturating_sub(1), (bucket + 1).min(AGES - 1)];
            let blurred = self.reuses[before] + 2.0 * self.reuses[bucket] + self.reuses[after];
            let hits = blurred as f32 / 4.0;
            let ticks = (waiting - hits / 2.0).max(1.0) * width;
            (waiting, width) = (waiting - hits, width * SQRT_2);
            Stay { hits, ticks }
        });

        let (mut densities, mut later) = ([0.0; AGES], SmallVec::<[Stay; AGES]>::new());
        for (density, mut stay) in densities.iter_mut().zip(stays).rev() {
            while let Some(next) = later.last().filter(|it| it.density() >= stay.density()) {
                stay.hits += next.hits;
                stay.ticks += next.ticks;
                later.pop();
            }
            later.push(stay);
            *density = stay.density();
        }
        densities
    }
}

/// What a class gives and takes over some neighbouring ages.
#[derive(Clone, Copy)]
struct Stay {
    hits: f32,
    ticks: f32,
}

impl Stay {
    fn density(self) -> f32 {
        self.hits / self.ticks
    }
}

fn bucket_of(age: u64) -> usize {
    let age = age.clamp(1, u32::MAX.into());
    (age * age).ilog2() as usize
}
