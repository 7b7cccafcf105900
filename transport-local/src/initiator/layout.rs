//! What kind of memory a peer's addresses name.

use std::ops::Range;

use smallvec::SmallVec;
use transport_core::{MemoryLocation, SegmentDescriptor, Span, provider::Batch};

/// The addresses of the shared regions that a batch reaches.
pub(super) type Regions = SmallVec<[Range<u64>; 2]>;

#[derive(Debug)]
pub(super) struct Layout {
    shared: Ranges<()>,
    on_devices: Ranges<MemoryLocation>,
}

/// By address. None is empty, and no two overlap.
#[derive(Debug)]
struct Ranges<T>(Vec<(Range<u64>, T)>);

impl Layout {
    pub(super) fn of(descriptor: &SegmentDescriptor) -> Self {
        let shared = descriptor.shared.iter().flatten();
        let on_devices = descriptor.buffers.iter().filter_map(|buffer| {
            let location @ MemoryLocation::Cuda(_) = buffer.name.parse().ok()? else {
                return None;
            };
            Some((
                buffer.addr..buffer.addr.checked_add(buffer.length)?,
                location,
            ))
        });
        Self {
            shared: Ranges::new(shared.map(|range| (range.clone(), ()))),
            on_devices: Ranges::new(on_devices),
        }
    }

    /// `None` unless all of `batch` lies in shared regions.
    pub(super) fn shared_regions(&self, batch: &Batch) -> Option<Regions> {
        let mut regions = Regions::new();
        for span in spans(batch) {
            let (region, ()) = self.shared.at(span.remote)?;
            if span.remote + span.len as u64 > region.end {
                return None;
            }
            if !regions.contains(region) {
                regions.push(region.clone());
            }
        }
        Some(regions)
    }

    /// The peer's device that all of `batch` is for, if there is one, and an address on it.
    pub(super) fn device(&self, batch: &Batch) -> Option<(MemoryLocation, u64)> {
        let device_of = |span: &Span| self.on_devices.at(span.remote).map(|it| it.1);
        let first = spans(batch).next()?;
        let device = device_of(&first)?;
        (spans(batch).all(|span| device_of(&span) == Some(device)))
            .then_some((device, first.remote))
    }
}

impl<T> Ranges<T> {
    /// Ranges that a peer made up may be empty or overlap, and would then mislead a search.
    fn new(ranges: impl Iterator<Item = (Range<u64>, T)>) -> Self {
        let mut ranges: Vec<_> = ranges.filter(|(range, _)| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|(range, _)| range.start);
        ranges.dedup_by(|(next, _), (kept, _)| next.start < kept.end);
        Self(ranges)
    }

    fn at(&self, addr: u64) -> Option<&(Range<u64>, T)> {
        let index = self.0.partition_point(|(range, _)| range.end <= addr);
        self.0.get(index).filter(|(range, _)| range.start <= addr)
    }
}

fn spans(batch: &Batch) -> impl Iterator<Item = Span> {
    let spans = batch.pending().flat_map(|request| request.spans());
    spans.filter(|span| span.len > 0)
}
