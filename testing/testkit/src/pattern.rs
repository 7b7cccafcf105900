//! An endless stream of bytes for each seed, so that misplaced or foreign bytes never pass for right.

use std::fmt;

const WORD: usize = size_of::<u64>();

/// Fills `bytes` with the stream of `seed`, from position `offset` on.
pub fn pattern(seed: u64, offset: u64, bytes: &mut [u8]) {
    let stream = mix(seed);
    let word = |index: u64| mix(stream.wrapping_add(index)).to_le_bytes();
    let mut index = offset / WORD as u64;
    let skip = (offset % WORD as u64) as usize;

    let (head, rest) = bytes.split_at_mut(bytes.len().min(WORD - skip));
    head.copy_from_slice(&word(index)[skip..][..head.len()]);
    let (words, tail) = rest.as_chunks_mut::<WORD>();
    for slot in words {
        index += 1;
        *slot = word(index);
    }
    tail.copy_from_slice(&word(index + 1)[..tail.len()]);
}

/// Finds the first of `bytes` that differs from what [`pattern`] writes.
pub fn check_pattern(seed: u64, offset: u64, bytes: &[u8]) -> Result<(), Mismatch> {
    const STEP: usize = 4096;
    let mut expected = [0; STEP];
    for (start, found) in (0..).step_by(STEP).zip(bytes.chunks(STEP)) {
        let expected = &mut expected[..found.len()];
        pattern(seed, offset + start as u64, expected);
        if found != expected {
            let same = found.iter().zip(&*expected).take_while(|(a, b)| a == b);
            let at = same.count();
            return Err(Mismatch {
                index: start + at,
                expected: expected[at],
                found: found[at],
            });
        }
    }
    Ok(())
}

/// Panics unless `bytes` are what [`pattern`] writes.
#[track_caller]
pub fn assert_pattern(seed: u64, offset: u64, bytes: &[u8]) {
    if let Err(mismatch) = check_pattern(seed, offset, bytes) {
        panic!("not the pattern of seed {seed} at offset {offset}: {mismatch}");
    }
}

/// The first wrong byte of a slice.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mismatch {
    /// Its position in the slice.
    pub index: usize,
    /// What the pattern has there.
    pub expected: u8,
    /// What the slice has there.
    pub found: u8,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            index,
            expected,
            found,
        } = self;
        write!(f, "byte {index} is {found:#04x}, not {expected:#04x}")
    }
}

impl std::error::Error for Mismatch {}

/// A bijection that scatters neighbouring values. Inlined, since tests build without optimisation.
#[inline(always)]
fn mix(value: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let value = (value ^ ODD).wrapping_mul(ODD);
    let value = (value ^ (value >> 32)).wrapping_mul(ODD);
    value ^ (value >> 29)
}
