//! How inference servers differ in their keys, and in the batches that they make of them.

use std::ops::Range;

use anyhow::{Result, ensure};
use serde::Serialize;

const SGLANG_BATCH: usize = 128;
/// What one step of a chunked prefill computes, and so saves.
const VLLM_CHUNK: usize = 16;

/// Whose calls a replay makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Calls {
    /// One exists, one get and one put for each request
    Plain,
    /// One exists for all ranks, gets in rotated order, and saves of 16 blocks
    Vllm,
    /// Keys for K and V, which each rank asks for, gets and saves 128 blocks at a time
    Sglang,
}

impl Calls {
    /// The most blocks in one call of a look-up or a load.
    pub(super) fn read_batch(self) -> usize {
        match self {
            Self::Plain | Self::Vllm => usize::MAX,
            Self::Sglang => SGLANG_BATCH,
        }
    }

    /// The most blocks in one call of a save.
    pub(super) fn save_batch(self) -> usize {
        match self {
            Self::Plain => usize::MAX,
            Self::Vllm => VLLM_CHUNK,
            Self::Sglang => SGLANG_BATCH,
        }
    }

    /// The ends of the keys that one rank has for a block.
    fn suffixes(self) -> &'static [&'static str] {
        match self {
            Self::Plain | Self::Vllm => &[""],
            Self::Sglang => &["_k", "_v"],
        }
    }
}

/// How a block is split into equal pieces, each of which has a key.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeyLayout {
    pub(super) calls: Calls,
    pub(super) ranks: usize,
    pub(super) piece_size: usize,
    /// Keeps this run's keys apart from what a long-running store holds of earlier ones.
    run: u64,
}

/// One rank's share of a block, or the K or V of that share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) block: u64,
    /// Its place among the pieces of its block.
    pub(super) index: usize,
}

impl KeyLayout {
    pub(super) fn new(calls: Calls, ranks: usize, block_size: usize) -> Result<Self> {
        ensure!(
            calls != Calls::Plain || ranks == 1,
            "--ranks needs --calls vllm or --calls sglang"
        );
        let pieces = ranks * calls.suffixes().len();
        ensure!(
            block_size.is_multiple_of(pieces),
            "a block has {pieces} keys of one size, so --block-size must be a multiple of {pieces}"
        );
        Ok(Self {
            calls,
            ranks,
            piece_size: block_size / pieces,
            run: fastrand::u64(..),
        })
    }

    /// How many pieces of a block each rank has.
    pub(super) fn pieces_per_rank(&self) -> usize {
        self.calls.suffixes().len()
    }

    /// What `ranks` have of `blocks`, block by block.
    pub(super) fn pieces(&self, blocks: &[u64], ranks: Range<usize>) -> Vec<Piece> {
        let indices = ranks.start * self.pieces_per_rank()..ranks.end * self.pieces_per_rank();
        let of_block = |&block| indices.clone().map(move |index| Piece { block, index });
        blocks.iter().flat_map(of_block).collect()
    }

    pub(super) fn keys(&self, pieces: &[Piece]) -> Vec<String> {
        let (run, suffixes) = (self.run, self.calls.suffixes());
        let key = |&Piece { block, index }: &Piece| {
            let (rank, suffix) = (index / suffixes.len(), suffixes[index % suffixes.len()]);
            match self.calls {
                Calls::Plain => format!("replay_{run:016x}_{block}"),
                _ => format!("replay_{run:016x}_{block}_{rank}{suffix}"),
            }
        };
        pieces.iter().map(key).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_block_by_block_with_k_and_v_side_by_side() {
        let keys = |calls, ranks| {
            let layout = KeyLayout::new(calls, 2, 4096).unwrap();
            let keys = layout.keys(&layout.pieces(&[7, 8], ranks));
            let prefix = format!("replay_{:016x}_", layout.run);
            (keys.join(" ").replace(&prefix, ""), layout.piece_size)
        };
        assert_eq!(keys(Calls::Vllm, 0..2), ("7_0 7_1 8_0 8_1".into(), 2048));
        assert_eq!(
            keys(Calls::Sglang, 1..2),
            ("7_1_k 7_1_v 8_1_k 8_1_v".into(), 1024)
        );
    }
}
