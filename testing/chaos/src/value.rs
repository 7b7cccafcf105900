//! A value is its version, then a pattern. The key and the version decide its length and bytes.

use anyhow::{Context, Result, ensure};
use te_testkit::{check_pattern, pattern};

pub(crate) const KEYS: usize = 1024;
pub(crate) const LONGEST: usize = 3 * TURN;
/// The most that a write on one host copies at once.
const TURN: usize = 1 << 20;
const HEADER: usize = size_of::<u64>();

pub(crate) fn name(key: usize) -> String {
    format!("key-{key}")
}

/// Whether every value of `key` takes several turns, so that a fault can fall between them.
pub(crate) fn is_long(key: usize) -> bool {
    key.is_multiple_of(64)
}

/// The most that a value of `key` takes: unless it is long, a power of two from 32 bytes up.
pub(crate) fn room(key: usize) -> usize {
    match is_long(key) {
        true => LONGEST,
        false => TURN >> (key % 16),
    }
}

pub(crate) fn len(key: usize, version: u64) -> usize {
    fastrand::Rng::with_seed(seed(key, version)).usize(room(key) / 2..=room(key))
}

pub(crate) fn write(key: usize, version: u64, bytes: &mut [u8]) {
    let (header, body) = bytes.split_at_mut(HEADER);
    header.copy_from_slice(&version.to_le_bytes());
    pattern(seed(key, version), 0, body);
}

/// The version of `key` that `bytes` are, in full.
pub(crate) fn identify(key: usize, bytes: &[u8]) -> Result<u64> {
    let (header, body) = bytes.split_first_chunk().context("it has no header")?;
    let version = u64::from_le_bytes(*header);
    let (found, expected) = (bytes.len(), len(key, version));
    ensure!(
        found == expected,
        "it has {found} bytes, but version {version} has {expected}"
    );
    check_pattern(seed(key, version), 0, body)
        .with_context(|| format!("the body of version {version} is wrong"))?;
    Ok(version)
}

fn seed(key: usize, version: u64) -> u64 {
    version.rotate_left(KEYS.ilog2()) ^ key as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(key: usize, version: u64) -> Vec<u8> {
        let mut bytes = vec![0; len(key, version)];
        write(key, version, &mut bytes);
        bytes
    }

    #[test]
    fn every_wrong_byte_is_caught() {
        let right = value(12, 7);
        assert_eq!(identify(12, &right).unwrap(), 7);
        for at in 0..right.len() {
            let mut wrong = right.clone();
            wrong[at] ^= 1;
            assert!(identify(12, &wrong).is_err(), "byte {at} flipped");
            assert!(identify(12, &right[..at]).is_err(), "cut at byte {at}");
        }
    }

    #[test]
    fn another_keys_value_and_half_a_write_are_caught() {
        assert!(identify(12, &value(28, 7)).is_err());
        let mut torn = value(12, 7);
        torn[..64].copy_from_slice(&value(12, 8)[..64]);
        assert!(identify(12, &torn).is_err());
    }
}
