//! A copy and its checksum in one pass, on CPUs with AVX2 and VPCLMULQDQ.
//!
//! The multiplications run while the loads wait for memory. The stores go past the cache, so the
//! target's old bytes are never fetched.
//!
//! A CRC is the remainder of a polynomial. So a block can be multiplied by the remainder of its
//! distance to the next, and added to that one, until one block is left that has the CRC of them all.

use std::arch::x86_64::{
    __m256i, _mm_sfence, _mm256_clmulepi64_epi128, _mm256_loadu_si256, _mm256_set_epi64x,
    _mm256_stream_si256, _mm256_xor_si256,
};
use std::ops::Range;
use std::{mem, ptr};

use transfer_engine::Buffer;

/// Enough to keep the multiplier busy.
const LANES: usize = 4;
const BLOCK_BYTES: usize = LANES * size_of::<__m256i>();

/// A store past the cache is cheap only if it fills a line.
const LINE_BYTES: usize = 64;

/// Less gains nothing, and is better left in the cache for its reader.
const MIN_BYTES: usize = 8 << 10;

/// Bit-reversed, as all polynomials here: the highest bit stands for 1.
const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;

/// What moves the first and the second half of 16 bytes on by a block. The product of reversed
/// polynomials comes out one place too far, which these make up for.
const FACTORS: [u64; 2] = [power(8 * BLOCK_BYTES + 63), power(8 * BLOCK_BYTES - 1)];

/// The part of `len` bytes for `target` at `offset` that [`copy`] should take, if any.
pub(super) fn body(target: &Buffer, offset: usize, len: usize) -> Option<Range<usize>> {
    let start = (target.addr() as usize + offset).wrapping_neg() % LINE_BYTES;
    (len >= MIN_BYTES && can_write(target)).then(|| start..len - (len - start) % BLOCK_BYTES)
}

/// Copies a [`body`]. Returns a block that takes a CRC's state from zero to where `bytes` take it
/// from `state`.
pub(super) fn copy(
    target: &mut Buffer,
    offset: usize,
    bytes: &[u8],
    state: u64,
) -> [u8; BLOCK_BYTES] {
    assert!(can_write(target) && offset <= target.len() && bytes.len() <= target.len() - offset);
    let (addr, (blocks, rest)) = (target.addr() as usize + offset, bytes.as_chunks());
    assert!(addr.is_multiple_of(LINE_BYTES) && rest.is_empty());
    target.region().prepare(addr as u64, bytes.len());
    // SAFETY: the CPU has the features, and the range is aligned host memory inside `target`, whose
    // exclusive borrow rules out any reference to it, `bytes` included.
    unsafe { fold(blocks, ptr::with_exposed_provenance_mut(addr), state) }
}

fn can_write(target: &Buffer) -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("vpclmulqdq")
        && target.region().device().is_none()
}

/// # Safety
///
/// `to` must be aligned, and valid for writes of as many bytes as `blocks` has, none of them those.
#[target_feature(enable = "avx2,vpclmulqdq")]
unsafe fn fold(blocks: &[[u8; BLOCK_BYTES]], to: *mut __m256i, state: u64) -> [u8; BLOCK_BYTES] {
    let [first, second] = FACTORS.map(u64::cast_signed);
    let factors = _mm256_set_epi64x(second, first, second, first);
    // What the bytes so far add to the next block. A state counts as part of the first eight bytes.
    let mut carried = [state, 0, 0, 0].map(|it| _mm256_set_epi64x(0, 0, 0, it.cast_signed()));
    let mut sums = carried;
    for (nth, block) in blocks.iter().enumerate() {
        for lane in 0..LANES {
            // SAFETY: the lane lies in its block, and the caller vouches for its place at `to`.
            let bytes = unsafe {
                let bytes = _mm256_loadu_si256(block.as_ptr().cast::<__m256i>().add(lane));
                _mm256_stream_si256(to.add(nth * LANES + lane), bytes);
                bytes
            };
            sums[lane] = _mm256_xor_si256(carried[lane], bytes);
            carried[lane] = _mm256_xor_si256(
                _mm256_clmulepi64_epi128::<0x00>(sums[lane], factors),
                _mm256_clmulepi64_epi128::<0x11>(sums[lane], factors),
            );
        }
    }
    // Nothing else orders such stores before the word that they have landed.
    _mm_sfence();
    // SAFETY: the sizes are equal, and all bits are valid bytes.
    unsafe { mem::transmute::<[__m256i; LANES], [u8; BLOCK_BYTES]>(sums) }
}

/// The remainder of x to the `exponent`.
const fn power(mut exponent: usize) -> u64 {
    let mut remainder = 1 << 63;
    while exponent > 0 {
        remainder = (remainder >> 1) ^ ((remainder & 1) * POLYNOMIAL);
        exponent -= 1;
    }
    remainder
}
