//! Bytes that can be checked without keeping a copy: each word follows from a seed and its place.

use transfer_engine::{Buffer, TransferError};

/// Memory that cannot be borrowed goes through a scratch piece this long, a whole number of words.
const PIECE_LEN: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern(u64);

impl Pattern {
    pub(crate) fn new(seed: u64) -> Self {
        // Scrambled, so that the patterns of neighbouring seeds share no word.
        Self(fastrand::Rng::with_seed(seed).u64(..))
    }

    pub(crate) fn fill(self, buffer: &mut Buffer) -> Result<(), TransferError> {
        write_with(buffer, |offset, bytes| self.write(offset, bytes))
    }

    pub(crate) fn is_in(self, buffer: &Buffer) -> Result<bool, TransferError> {
        if let Some(bytes) = buffer.bytes() {
            return Ok(self.matches(0, bytes));
        }
        let mut scratch = vec![0; buffer.len().min(PIECE_LEN)];
        for offset in (0..buffer.len()).step_by(PIECE_LEN) {
            let piece = &mut scratch[..PIECE_LEN.min(buffer.len() - offset)];
            buffer.copy_out(offset, piece)?;
            if !self.matches(offset, piece) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Writes the part of the pattern that starts at `offset`, a whole number of words in.
    pub(crate) fn write(self, offset: usize, bytes: &mut [u8]) {
        let (words, tail) = bytes.as_chunks_mut();
        let first = offset / 8;
        tail.copy_from_slice(&self.word(first + words.len())[..tail.len()]);
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.word(first + index);
        }
    }

    pub(crate) fn matches(self, offset: usize, bytes: &[u8]) -> bool {
        let (words, tail) = bytes.as_chunks();
        let first = offset / 8;
        // No early exit, so that the loop vectorises.
        let differences = words
            .iter()
            .enumerate()
            .fold(0, |differences, (index, word)| {
                differences
                    | (u64::from_le_bytes(*word) ^ u64::from_le_bytes(self.word(first + index)))
            });
        differences == 0 && self.word(first + words.len()).starts_with(tail)
    }

    fn word(self, index: usize) -> [u8; 8] {
        const ODD_STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        self.0
            .wrapping_add(ODD_STEP.wrapping_mul(index as u64))
            .to_le_bytes()
    }
}

/// Sets every byte, which also faults the pages in.
pub(crate) fn flood(buffer: &mut Buffer, byte: u8) -> Result<(), TransferError> {
    write_with(buffer, |_, bytes| bytes.fill(byte))
}

fn write_with(buffer: &mut Buffer, write: impl Fn(usize, &mut [u8])) -> Result<(), TransferError> {
    if let Some(bytes) = buffer.bytes_mut() {
        write(0, bytes);
        return Ok(());
    }
    let mut scratch = vec![0; buffer.len().min(PIECE_LEN)];
    for offset in (0..buffer.len()).step_by(PIECE_LEN) {
        let piece = &mut scratch[..PIECE_LEN.min(buffer.len() - offset)];
        write(offset, piece);
        buffer.copy_in(offset, piece)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use transfer_engine::Access;

    use super::*;

    #[test]
    fn one_wrong_byte_anywhere_is_noticed() {
        const LEN: usize = PIECE_LEN + 13;
        for access in [Access::Local, Access::ReadWrite] {
            let mut buffer = Buffer::allocate(LEN, access).unwrap();
            for offset in [0, PIECE_LEN, LEN - 1] {
                Pattern::new(1).fill(&mut buffer).unwrap();
                assert!(Pattern::new(1).is_in(&buffer).unwrap());
                assert!(!Pattern::new(2).is_in(&buffer).unwrap());
                let flipped = buffer.to_vec().unwrap()[offset] ^ 1;
                buffer.copy_in(offset, &[flipped]).unwrap();
                assert!(!Pattern::new(1).is_in(&buffer).unwrap());
            }
        }
    }
}
