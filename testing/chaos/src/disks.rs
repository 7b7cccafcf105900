//! The donors' disks: damage to their files, and the evidence that objects come back from them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::Result;
use fastrand::Rng;
use tempfile::TempDir;

use crate::cluster::DONORS;

/// All donors but the last have one.
const DISKS: usize = DONORS - 1;

pub(crate) struct Disks(TempDir);

impl Disks {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(TempDir::with_prefix("store-chaos-")?))
    }

    pub(crate) fn folder_of(&self, donor: usize) -> Option<PathBuf> {
        (donor < DISKS).then(|| self.0.path().join(donor.to_string()))
    }

    /// Damages one disk, whether its donor runs or not. Returns how many bits it has flipped.
    pub(crate) fn flip_bits(&self, rng: &mut Rng) -> Result<u64> {
        let folder = self
            .0
            .path()
            .join(format!("{}/kvferry-0", rng.usize(..DISKS)));
        // A damaged state costs all objects, which leaves little else to see.
        let in_state = u64::from(rng.u8(..16) == 0);
        let mut flipped = 0;
        for (name, bits) in [("data", 16), ("journal", 4), ("state", in_state)] {
            let file = File::options()
                .read(true)
                .write(true)
                .open(folder.join(name))?;
            let len = file.metadata()?.len();
            for _ in 0..bits {
                let (at, mask, mut byte) = (rng.u64(..) % len.max(1), 1 << rng.u8(..8), [0_u8]);
                if file.read_at(&mut byte, at)? == 1 {
                    file.write_all_at(&[byte[0] ^ mask], at)?;
                    flipped += 1;
                }
            }
        }
        Ok(flipped)
    }
}

/// The donor that had a version's only copy, and how often it had been killed by then.
///
/// If that donor serves the version after a further kill, it has found it on its disk.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct SoleCopy(AtomicU64);

impl SoleCopy {
    pub(crate) fn note(&self, version: u64, donor: usize, kills: u64) {
        self.0
            .store((version << 24) | (kills << 4) | donor as u64, SeqCst);
    }

    /// The holder of `version`, if `kills` of each donor say that it has been killed since.
    pub(crate) fn killed_holder(&self, version: u64, kills: &[u64; DONORS]) -> Option<usize> {
        let word = self.0.load(SeqCst);
        let (donor, kills_then) = (word as usize & 0xf, (word >> 4) & 0xf_ffff);
        (word >> 24 == version && kills[donor] > kills_then).then_some(donor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_kill_of_the_versions_holder_counts() {
        let copy = SoleCopy::default();
        assert_eq!(copy.killed_holder(1, &[9; DONORS]), None);
        copy.note(7, 2, 3);
        assert_eq!(copy.killed_holder(7, &[9, 9, 3, 9]), None);
        assert_eq!(copy.killed_holder(8, &[0, 0, 4, 0]), None);
        assert_eq!(copy.killed_holder(7, &[0, 0, 4, 0]), Some(2));
    }
}
