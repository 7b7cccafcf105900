//! Writes and checks the bytes of equally long blocks, in host memory or in a GPU's.

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;
use transfer_engine::Buffer;

use super::pool::join_neighbours;
use crate::pattern::Pattern;

/// Each copy costs a round trip to the GPU, so neighbouring blocks share one up to this length.
const LONGEST_COPY: usize = 16 << 20;

pub(super) async fn clear(blocks: Vec<Buffer>) -> Result<Vec<Buffer>> {
    write(blocks, |block| block.fill(0)).await
}

/// Gives each block the pattern of its id.
pub(super) async fn fill(blocks: Vec<Buffer>, ids: Vec<u64>) -> Result<Vec<Buffer>> {
    let mut patterns = ids.into_iter().map(Pattern::new);
    write(blocks, move |block| {
        let pattern = patterns.next().expect("each block has an id");
        pattern.write(0, block);
    })
    .await
}

/// Fails unless each block holds the pattern of its id.
pub(super) async fn check(blocks: Vec<Buffer>, ids: Vec<u64>) -> Result<Vec<Buffer>> {
    let mut ids = ids.into_iter();
    let mut check = move |block: &[u8]| {
        let id = ids.next().expect("each block has an id");
        let is_right = Pattern::new(id).matches(0, block);
        ensure!(is_right, "the store returned wrong bytes for block {id}");
        Ok(())
    };
    for_each_run(blocks, move |run, block_size| match run.bytes() {
        Some(block) => check(block),
        None => run.to_vec()?.chunks(block_size).try_for_each(&mut check),
    })
    .await
}

async fn write(
    blocks: Vec<Buffer>,
    mut write: impl FnMut(&mut [u8]) + Send + 'static,
) -> Result<Vec<Buffer>> {
    for_each_run(blocks, move |run, block_size| {
        if let Some(block) = run.bytes_mut() {
            write(block);
            return Ok(());
        }
        let mut bytes = vec![0; run.len()];
        bytes.chunks_mut(block_size).for_each(&mut write);
        Ok(run.copy_in(0, &bytes)?)
    })
    .await
}

/// Visits `blocks` in order and hands them back. The host's come one by one. A GPU's come joined
/// into runs, on a thread that may block.
async fn for_each_run(
    mut blocks: Vec<Buffer>,
    mut visit: impl FnMut(&mut Buffer, usize) -> Result<()> + Send + 'static,
) -> Result<Vec<Buffer>> {
    let Some(first) = blocks.first() else {
        return Ok(blocks);
    };
    let block_size = first.len();
    if first.region().device().is_none() {
        for block in &mut blocks {
            visit(block, block_size)?;
        }
        return Ok(blocks);
    }
    spawn_blocking(move || {
        let mut visited = Vec::with_capacity(blocks.len());
        for mut run in join_neighbours(blocks, LONGEST_COPY) {
            visit(&mut run, block_size)?;
            visited.extend(run.into_chunks(block_size));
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

    const BLOCK: usize = 100;

    /// Two runs of two blocks.
    fn blocks_with_a_gap(memory: Memory) -> Vec<Buffer> {
        let whole = Buffer::new(memory, Access::Local);
        let mut blocks: Vec<_> = whole.into_chunks(BLOCK).collect();
        blocks.remove(2);
        blocks
    }

    #[tokio::test]
    async fn a_wrong_byte_is_blamed_on_its_block_in_either_memory() {
        te_testkit::gpu::install();
        let on_host = || Memory::allocate(5 * BLOCK).unwrap();
        let on_gpu = || Cuda::load().unwrap().allocate(0, 5 * BLOCK).unwrap();
        let ids = || vec![10, 11, 12, 13];
        for allocate in [on_host, on_gpu] {
            for (index, id) in ids().into_iter().enumerate() {
                let blocks = fill(blocks_with_a_gap(allocate()), ids()).await.unwrap();
                let mut blocks = check(blocks, ids()).await.unwrap();
                let flipped = blocks[index].to_vec().unwrap()[BLOCK - 1] ^ 1;
                blocks[index].copy_in(BLOCK - 1, &[flipped]).unwrap();
                let error = check(blocks, ids()).await.unwrap_err().to_string();
                assert!(error.ends_with(&format!("block {id}")), "{error}");
            }

            let blocks = fill(blocks_with_a_gap(allocate()), ids()).await.unwrap();
            let blocks = clear(blocks).await.unwrap();
            let bytes: Vec<_> = blocks.iter().map(|it| it.to_vec().unwrap()).collect();
            assert_eq!(bytes, [[0; BLOCK]; 4]);
        }
    }
}
