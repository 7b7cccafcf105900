//! What a block's past says of its next use.

/// Blocks with like rhythms share a class, and the policy learns when each class is used again.
pub(super) type Class = usize;

pub(super) const CLASSES: usize = 62;
pub(super) const UNKNOWN: Class = 0;
const LAST_OF_PROMPT: Class = 1;
/// The classes from here on are those of gaps, half an octave each.
pub(super) const FIRST_OF_GAPS: Class = 7;

/// Prompts that are seen for the first time are told apart by size, two octaves at a time.
const SIZES: u16 = (FIRST_OF_GAPS - LAST_OF_PROMPT - 1) as u16;
const STEPS_PER_OCTAVE: u16 = 32;
const SHORTEST_GAP_OCTAVES: u16 = 4;

const VALUE_BITS: u32 = 10;
const VALUE: u16 = (1 << VALUE_BITS) - 1;
const IS_LAST: u16 = 1 << VALUE_BITS;
const REUSES_SHIFT: u32 = VALUE_BITS + 1;
/// The gap is a mean over about this many.
const MAX_REUSES: u16 = 7;

/// A count of reuses, whether the block ends its prompt, and a value: the mean logarithm of the
/// gaps between its uses, or before any, its prompt's size. Packed, since every ghost has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rhythm(pub(super) u16);

impl Rhythm {
    pub(super) const BITS: u32 = REUSES_SHIFT + 3;

    /// That of a prompt of `keys` keys that has no past.
    pub(crate) fn of_new(keys: usize) -> Self {
        let size = (keys.max(2) - 1).ilog2() as u16 / 2;
        Self(SIZES.min(size + 1))
    }

    /// Whether it comes from uses that were seen.
    pub(crate) fn is_measured(self) -> bool {
        self.reuses() > 0
    }

    /// The end of a prompt is the likeliest part to differ next time.
    pub(crate) fn with_last(self, is_last: bool) -> Self {
        Self(self.0 & !IS_LAST | if is_last { IS_LAST } else { 0 })
    }

    /// What it becomes with a use that comes `gap` after the one before. A mean of logarithms is
    /// not thrown by the one long pause among an agent's quick turns.
    pub(super) fn after(self, gap: u64) -> Self {
        let reuses = MAX_REUSES.min(self.reuses() + 1);
        let (mean, latest) = (f32::from(self.0 & VALUE), steps_of(gap));
        let mean = mean + (latest - mean) / f32::from(reuses);
        Self(reuses << REUSES_SHIFT | VALUE.min((mean + 0.5) as u16))
    }

    pub(super) fn class(self) -> Class {
        let value = self.0 & VALUE;
        if self.0 & IS_LAST != 0 {
            LAST_OF_PROMPT
        } else if self.is_measured() {
            let halves = (value / (STEPS_PER_OCTAVE / 2)).saturating_sub(2 * SHORTEST_GAP_OCTAVES);
            (FIRST_OF_GAPS + Class::from(halves)).min(CLASSES - 1)
        } else if value == 0 {
            UNKNOWN
        } else {
            LAST_OF_PROMPT + Class::from(value)
        }
    }

    fn reuses(self) -> u16 {
        self.0 >> REUSES_SHIFT
    }
}

/// The logarithm, straight between powers of two, as a float's bits give it.
fn steps_of(gap: u64) -> f32 {
    let above_one = (gap.max(1) as f32).to_bits() - 1_f32.to_bits();
    above_one as f32 * (f32::from(STEPS_PER_OCTAVE) / (1 << (f32::MANTISSA_DIGITS - 1)) as f32)
}
