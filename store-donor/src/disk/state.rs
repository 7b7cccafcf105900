//! The file `state`, which says whose a subfolder is.
//!
//! It is `kvferryD` and five little-endian `u64`: the format's version, the donor's id, its start
//! count, a flag, and the CRC-64/NVME of all before. It is overwritten in place, which works on a full
//! file system, and lies in one sector, which a disk writes whole or not at all.

use super::checksum::checksum;

const MAGIC: u64 = u64::from_le_bytes(*b"kvferryD");
/// Of all the files in the folder.
const VERSION: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FolderState {
    pub(super) donor: u64,
    pub(super) start_count: u64,
    /// Whether the contents are of format 1, and no master has accepted them yet.
    pub(super) is_migrated: bool,
}

/// Why a folder's contents cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unusable {
    #[error("it has the format {0} of a later release; upgrade, or delete it")]
    Later(u64),
    #[error("an earlier release did not close it, so it may list removed objects")]
    Unclosed,
    #[error("its state is damaged")]
    Damaged,
}

impl FolderState {
    pub(super) fn of_new_donor() -> Self {
        Self {
            donor: crate::random_id(),
            start_count: 0,
            is_migrated: false,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        seal(&[
            MAGIC,
            VERSION,
            self.donor,
            self.start_count,
            self.is_migrated.into(),
        ])
    }

    /// Format 1 recorded no forgets, and its flag says that it was closed. Its journal is then exact,
    /// and one of format 2 as it stands. So saving the state is the whole migration.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Unusable> {
        match intact_words(bytes).as_deref() {
            Some(&[MAGIC, version, ..]) if version > VERSION => Err(Unusable::Later(version)),
            // A longer file would keep its end when it is saved in place, and be damaged from then on.
            _ if !bytes.len().is_multiple_of(8) => Err(Unusable::Damaged),
            Some(&[MAGIC, 1, _, _, 0]) => Err(Unusable::Unclosed),
            Some(&[MAGIC, 1 | VERSION, donor, start_count, flag @ (0 | 1)]) => Ok(Self {
                donor,
                start_count,
                is_migrated: flag == 1,
            }),
            _ => Err(Unusable::Damaged),
        }
    }
}

fn seal(words: &[u64]) -> Vec<u8> {
    let mut bytes: Vec<_> = words.iter().flat_map(|it| it.to_le_bytes()).collect();
    bytes.extend(checksum(&[&bytes]).to_le_bytes());
    bytes
}

/// The words before the checksum, if that fits them.
fn intact_words(bytes: &[u8]) -> Option<Vec<u64>> {
    let (body, stated) = bytes.split_last_chunk()?;
    let words = body.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    (checksum(&[body]) == u64::from_le_bytes(*stated)).then(|| words.collect())
}

#[cfg(test)]
pub(super) fn of_a_later_release() -> Vec<u8> {
    seal(&[MAGIC, VERSION + 1])
}
