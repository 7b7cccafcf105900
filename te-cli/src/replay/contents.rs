//! Writes and checks the bytes of equally long buffers, in host memory or in a GPU's.

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;
use transfer_engine::Buffer;

use super::{calls::Piece, pool::join_neighbours};
use crate::pattern::Pattern;

/// Each copy costs a round trip to the GPU, so neighbouring buffers share one up to this length.
const LONGEST_COPY: usize = 16 << 20;

pub(super) async fn clear(buffers: Vec<Buffer>) -> Result<Vec<Buffer>> {
    write(buffers, |bytes| bytes.fill(0)).await
}

/// Gives each buffer the pattern of its piece.
pub(super) async fn fill(buffers: Vec<Buffer>, pieces: Vec<Piece>) -> Result<Vec<Buffer>> {
    let mut patterns = pieces.into_iter().map(pattern_of);
    write(buffers, move |bytes| {
        let pattern = patterns.next().expect("each buffer has a piece");
        pattern.write(0, bytes);
    })
    .await
}

/// Fails unless each buffer holds the pattern of its piece.
pub(super) async fn check(buffers: Vec<Buffer>, pieces: Vec<Piece>) -> Result<Vec<Buffer>> {
    let mut pieces = pieces.into_iter();
    let mut check = move |bytes: &[u8]| {
        let piece = pieces.next().expect("each buffer has a piece");
        let (id, is_right) = (piece.block, pattern_of(piece).matches(0, bytes));
        ensure!(is_right, "the store returned wrong bytes for block {id}");
        Ok(())
    };
    for_each_run(buffers, move |run, piece_size| match run.bytes() {
        Some(bytes) => check(bytes),
        None => run.to_vec()?.chunks(piece_size).try_for_each(&mut check),
    })
    .await
}

/// Differs between the pieces of a block too, so that one rank's bytes do not pass for another's.
fn pattern_of(piece: Piece) -> Pattern {
    Pattern::new(piece.block ^ (piece.index as u64).reverse_bits())
}

async fn write(
    buffers: Vec<Buffer>,
    mut write: impl FnMut(&mut [u8]) + Send + 'static,
) -> Result<Vec<Buffer>> {
    for_each_run(buffers, move |run, piece_size| {
        if let Some(bytes) = run.bytes_mut() {
            write(bytes);
            return Ok(());
        }
        let mut bytes = vec![0; run.len()];
        bytes.chunks_mut(piece_size).for_each(&mut write);
        Ok(run.copy_in(0, &bytes)?)
    })
    .await
}

/// Visits `buffers` in order and hands them back. The host's come one by one. A GPU's come joined
/// into runs, on a thread that may block.
async fn for_each_run(
    mut buffers: Vec<Buffer>,
    mut visit: impl FnMut(&mut Buffer, usize) -> Result<()> + Send + 'static,
) -> Result<Vec<Buffer>> {
    let Some(first) = buffers.first() else {
        return Ok(buffers);
    };
    let piece_size = first.len();
    if first.region().device().is_none() {
        for buffer in &mut buffers {
            visit(buffer, piece_size)?;
        }
        return Ok(buffers);
    }
    spawn_blocking(move || {
        let mut visited = Vec::with_capacity(buffers.len());
        for mut run in join_neighbours(buffers, LONGEST_COPY) {
            visit(&mut run, piece_size)?;
            visited.extend(run.into_chunks(piece_size));
        }
        Ok(visited)
    })
    .await?
}

#[cfg(test)]
mod tests {
    use memory_cuda::Cuda;
    use transfer_engine::{Access, Memory};

    use super::*;

    const PIECE: usize = 100;

    /// Two runs of two buffers.
    fn buffers_with_a_gap(memory: Memory) -> Vec<Buffer> {
        let whole = Buffer::new(memory, Access::Local);
        let mut buffers: Vec<_> = whole.into_chunks(PIECE).collect();
        buffers.remove(2);
        buffers
    }

    #[tokio::test]
    async fn a_wrong_byte_is_blamed_on_its_block_in_either_memory() {
        te_testkit::gpu::install();
        let on_host = || Memory::allocate(5 * PIECE).unwrap();
        let on_gpu = || Cuda::load().unwrap().allocate(0, 5 * PIECE).unwrap();
        let pieces = || Vec::from_iter((10..14).map(|block| Piece { block, index: 1 }));
        for allocate in [on_host, on_gpu] {
            for (index, Piece { block: id, .. }) in pieces().into_iter().enumerate() {
                let buffers = fill(buffers_with_a_gap(allocate()), pieces())
                    .await
                    .unwrap();
                let mut buffers = check(buffers, pieces()).await.unwrap();
                let flipped = buffers[index].to_vec().unwrap()[PIECE - 1] ^ 1;
                buffers[index].copy_in(PIECE - 1, &[flipped]).unwrap();
                let error = check(buffers, pieces()).await.unwrap_err().to_string();
                assert!(error.ends_with(&format!("block {id}")), "{error}");
            }

            let buffers = fill(buffers_with_a_gap(allocate()), pieces())
                .await
                .unwrap();
            let buffers = clear(buffers).await.unwrap();
            let bytes: Vec<_> = buffers.iter().map(|it| it.to_vec().unwrap()).collect();
            assert_eq!(bytes, [[0; PIECE]; 4]);
        }
    }
}
