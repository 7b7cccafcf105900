//! Copying values in this process into the buffers of many objects, all in one list. So a device's
//! default stream is waited for once, and not for each key.

use std::mem;
use std::ops::Range;

use transport_core::{Error, Result};

use crate::Buffers;
use crate::hot_cache::CachedValue;

/// What the buffers of one object are to get.
pub(super) struct LocalCopy<'a> {
    /// The position of the object's buffers.
    pub(super) key: usize,
    pub(super) value: CachedValue,
    /// Where in the value each buffer starts, if not after the one before.
    pub(super) offsets: Option<&'a [usize]>,
}

/// Copies here, or on a thread that may block if the copy waits for a device.
pub(super) async fn scatter(objects: &mut [Buffers], copies: &[LocalCopy<'_>]) -> Result<()> {
    let (mut sources, mut counts) = (Vec::new(), Vec::new());
    for copy in copies {
        let buffers = &objects[copy.key];
        let ranges = ranges(buffers, copy.value.len(), copy.offsets);
        sources.extend(ranges.map(|range| (copy.value.clone(), range)));
        counts.push(buffers.len());
    }
    let all = copies.iter().flat_map(|it| mem::take(&mut objects[it.key]));
    let mut all: Buffers = all.collect();
    let is_on_device = all.is_on_device();
    let run = move || {
        let sources = sources.iter().map(|(value, range)| &value[range.clone()]);
        (all.scatter(sources), all)
    };
    let (result, all) = match is_on_device {
        true => (tokio::task::spawn_blocking(run).await).or(Err(Error::Closed))?,
        false => run(),
    };
    let mut all = all.into_iter();
    for (copy, count) in copies.iter().zip(counts) {
        objects[copy.key] = all.by_ref().take(count).collect();
    }
    result
}

/// The part of a value of `len` bytes that belongs in each of `buffers`.
fn ranges(
    buffers: &Buffers,
    len: usize,
    offsets: Option<&[usize]>,
) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    buffers.iter().enumerate().map(move |(nth, buffer)| {
        let start = offsets.map_or(end, |offsets| offsets[nth]);
        end = len.min(start + buffer.len());
        start..end
    })
}
