//! CRC-64/NVME, which guards everything on a disk.

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod fused;

use crc_fast::{CrcAlgorithm, Digest};
use transfer_engine::Buffer;

const ALGORITHM: CrcAlgorithm = CrcAlgorithm::Crc64Nvme;

/// What is copied and then summed at a time, so that the sum finds it in the CPU's cache.
const CACHED_BYTES: usize = 32 << 10;

pub(super) fn checksum(parts: &[&[u8]]) -> u64 {
    let mut digest = Digest::new(ALGORITHM);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize()
}

/// Copies bytes, and takes the checksum of them all on the way.
pub(super) struct Copier(Digest);

impl Copier {
    pub(super) fn new() -> Self {
        Self(Digest::new(ALGORITHM))
    }

    /// `bytes` must fit into `target` from `offset` on.
    pub(super) fn copy(&mut self, target: &mut Buffer, offset: usize, bytes: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(body) = fused::body(target, offset, bytes.len()) {
            self.copy_then_sum(target, offset, &bytes[..body.start]);
            let state = self.0.get_state();
            let residue = fused::copy(target, offset + body.start, &bytes[body.clone()], state);
            self.0 = Digest::new_with_init_state(ALGORITHM, 0);
            self.0.update(&residue);
            return self.copy_then_sum(target, offset + body.end, &bytes[body.end..]);
        }
        self.copy_then_sum(target, offset, bytes);
    }

    pub(super) fn checksum(&self) -> u64 {
        self.0.finalize()
    }

    fn copy_then_sum(&mut self, target: &mut Buffer, mut offset: usize, bytes: &[u8]) {
        for part in bytes.chunks(CACHED_BYTES) {
            target.copy_in(offset, part).expect("the bytes fit");
            self.0.update(part);
            offset += part.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{RngAlgorithm, TestRng};
    use transfer_engine::Access;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn a_copier_sums_and_writes_just_its_bytes_however_they_are_cut_and_aligned(
            start in 0..200_usize,
            lens in vec(prop_oneof![0..300_usize, 0..3 * CACHED_BYTES], 1..4),
            seed: [u8; 32],
        ) {
            let end = start + lens.iter().sum::<usize>();
            let mut expected = vec![0; end + 200];
            TestRng::from_seed(RngAlgorithm::ChaCha, &seed).fill_bytes(&mut expected[start..end]);
            let mut target = Buffer::allocate(expected.len(), Access::ReadWrite).unwrap();
            let (mut copier, mut at) = (Copier::new(), start);
            for len in lens {
                copier.copy(&mut target, at, &expected[at..][..len]);
                at += len;
            }
            prop_assert_eq!(copier.checksum(), checksum(&[&expected[start..end]]));
            prop_assert!(target.to_vec().unwrap() == expected);
        }
    }
}
