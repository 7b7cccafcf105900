//! Faulting pages in ahead of the devices, which would do it on one thread.

use std::{iter, ops::Range, ptr};

use rustix::mm::{Advice, madvise};
use transport_core::Region;

/// A multiple of the huge page, so that no two threads fault the same one. And short, since a
/// thread that maps memory meanwhile waits for the shares under way.
const SHARE_BYTES: u64 = 4 << 20;

/// The addresses of those `regions` that are host memory, in pieces for one thread each.
pub(super) fn shares(regions: &[Region]) -> impl Iterator<Item = Range<u64>> + Send {
    let on_host = regions.iter().filter(|region| region.device().is_none());
    on_host.flat_map(|region| cut(region, |start| (start + 1).next_multiple_of(SHARE_BYTES)))
}

/// Does what a write to each page of `share` would, but for the write.
pub(super) fn fault_in(share: Range<u64>) {
    let start = share.start as usize & !(rustix::param::page_size() - 1);
    let (addr, len) = (
        ptr::without_provenance_mut(start),
        share.end as usize - start,
    );
    // Only a head start: the device faults in what is left, or reports why it cannot.
    // SAFETY: this advice reads and writes no byte, and changes no mapping's contents.
    let _ = unsafe { madvise(addr, len, Advice::LinuxPopulateWrite) };
}

/// The addresses of `region` in pieces, each of which goes no further than `limit` of its start.
pub(super) fn cut(
    region: &Region,
    limit: impl Fn(u64) -> u64 + Copy + Send,
) -> impl Iterator<Item = Range<u64>> + Clone + Send {
    let end = region.addr() + region.len() as u64;
    let from = move |start| start..end.min(limit(start));
    iter::successors(Some(from(region.addr())), move |last| {
        (last.end < end).then(|| from(last.end))
    })
}
