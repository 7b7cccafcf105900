//! Copies within the host that store past the CPU's cache.
//!
//! `memcpy` does that only for a single piece that is about as large as the cache.

use super::Piece;

/// # Safety
///
/// As for [`Piece::copy_in_host`], of each piece.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn copy(pieces: &[Piece]) {
    use std::{
        arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128},
        ptr,
    };

    /// Such a store is cheap only if it fills a line of the cache.
    const LINE_LEN: u64 = 64;

    for piece in pieces {
        let is_apart = piece.from.abs_diff(piece.to) >= piece.len;
        let (head, rest) = piece.split_at(match is_apart {
            true => piece.len.min(piece.to.wrapping_neg() % LINE_LEN),
            false => piece.len,
        });
        let (lines, tail) = rest.split_at(rest.len - rest.len % LINE_LEN);
        let from = ptr::with_exposed_provenance::<__m128i>(lines.from as usize);
        let to = ptr::with_exposed_provenance_mut::<__m128i>(lines.to as usize);
        // SAFETY: the caller vouches for the three parts. The lines are aligned at the destination
        // and overlap no source, and every x86-64 CPU has these instructions.
        unsafe {
            head.copy_in_host();
            for nth in 0..lines.len as usize / size_of::<__m128i>() {
                _mm_stream_si128(to.add(nth), _mm_loadu_si128(from.add(nth)));
            }
            tail.copy_in_host();
        }
    }
    // SAFETY: every x86-64 CPU has it. Nothing else orders those stores before the copy's result.
    unsafe { _mm_sfence() };
}

/// Arm's server CPUs notice a stream of stores by themselves.
///
/// # Safety
///
/// As for [`Piece::copy_in_host`], of each piece.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn copy(pieces: &[Piece]) {
    // SAFETY: the caller vouches for them.
    (pieces.iter()).for_each(|piece| unsafe { piece.copy_in_host() });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_moves_what_memmove_would(from in 0..700_usize, to in 0..700_usize, len in 0..300_usize) {
            let mut bytes = Vec::from_iter((0..1000).map(|at| (at % 251) as u8));
            let mut expected = bytes.clone();
            expected.copy_within(from..from + len, to);

            let start = bytes.as_mut_ptr().expose_provenance();
            let [from, to, len] = [start + from, start + to, len].map(|it| it as u64);
            // SAFETY: both ranges lie in `bytes`, which is not borrowed meanwhile.
            unsafe { copy(&[Piece { from, to, len }]) };
            prop_assert_eq!(bytes, expected);
        }
    }
}
