//! The batch call, which came with CUDA 12.8 and lost an argument in 13.

use std::slice;

use crate::{copy::Piece, stream::Stream, *};

/// The driver has crashed a little above this.
const MAX_PIECES: usize = 50_000;
const ACCESS_IN_STREAM_ORDER: u32 = 1;
const PREFER_OVERLAP_WITH_COMPUTE: u32 = 1;

/// A `CUmemcpyAttributes`.
#[repr(C)]
struct Attributes {
    source_access_order: u32,
    _location_hints: [u32; 4],
    flags: u32,
}

/// `firsts` has the index of the first piece to which each set of attributes applies.
fn check(attributes: &[Attributes], firsts: &[usize], count: usize) -> Result<(), Status> {
    let is_known = |it: &Attributes| {
        it.source_access_order == ACCESS_IN_STREAM_ORDER
            && it.flags & !PREFER_OVERLAP_WITH_COMPUTE == 0
    };
    let rises = firsts.iter().chain([&count]).is_sorted_by(|a, b| a < b);
    let is_valid = firsts[0] == 0 && rises && attributes.iter().all(is_known);
    require(is_valid, INVALID_VALUE)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyBatchAsync(
    targets: *const usize,
    sources: *const usize,
    lens: *const usize,
    count: usize,
    attributes: *const Attributes,
    firsts: *const usize,
    attribute_count: usize,
    failed_index: &mut usize,
    stream: usize,
) -> Status {
    *failed_index = usize::MAX;
    call(|| {
        require(!refuses("batch"), NOT_SUPPORTED)?;
        require(!stream::is_legacy(stream), INVALID_VALUE)?;
        require((1..=count).contains(&attribute_count), INVALID_VALUE)?;
        assert!(count <= MAX_PIECES, "a batch of {count} pieces");
        let stream = Stream::non_blocking(stream)?;
        // SAFETY: both arrays hold `attribute_count` entries.
        let (attributes, firsts) = unsafe {
            let attributes = slice::from_raw_parts(attributes, attribute_count);
            (attributes, slice::from_raw_parts(firsts, attribute_count))
        };
        check(attributes, firsts, count)?;

        let space = memory::space();
        let piece = |index| {
            // SAFETY: the arrays hold `count` entries, whose memory outlasts the batch.
            unsafe {
                Piece::new(
                    &space,
                    *targets.add(index),
                    *sources.add(index),
                    *lens.add(index),
                )
            }
            .inspect_err(|_| *failed_index = index)
        };
        let pieces = (0..count).map(piece).collect::<Result<_, _>>()?;
        drop(space);
        counts::BATCHES.add(1);
        copy::enqueue(stream, pieces);
        Ok(())
    })
}

#[cfg(not(before_cuda_13))]
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyBatchAsync_v2(
    targets: *const usize,
    sources: *const usize,
    lens: *const usize,
    count: usize,
    attributes: *const Attributes,
    firsts: *const usize,
    attribute_count: usize,
    stream: usize,
) -> Status {
    // SAFETY: the two calls have one contract.
    unsafe {
        cuMemcpyBatchAsync(
            targets,
            sources,
            lens,
            count,
            attributes,
            firsts,
            attribute_count,
            &mut 0,
            stream,
        )
    }
}
