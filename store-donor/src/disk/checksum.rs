use crc_fast::{CrcAlgorithm, Digest};

pub(super) fn digest() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Nvme)
}

pub(super) fn checksum(parts: &[&[u8]]) -> u64 {
    let mut digest = digest();
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize()
}
