//! The space that a donor's manifest lists, while it is being reported.

use store_protocol::Extent;

use super::allocator::Allocator;

/// Which space is free shows only at the manifest's end.
pub(crate) struct Claims {
    /// `None` once claims have overlapped, or lain outside the donor's space.
    unclaimed: Option<Allocator>,
    taken_bytes: u64,
}

impl Claims {
    pub(crate) fn new(whole: Extent) -> Self {
        Self {
            unclaimed: Some(Allocator::new(whole)),
            taken_bytes: 0,
        }
    }

    /// Includes what has been freed since.
    pub(crate) fn taken_bytes(&self) -> u64 {
        self.taken_bytes
    }

    pub(crate) fn take(&mut self, extents: &[Extent]) {
        for &extent in extents {
            self.taken_bytes = self.taken_bytes.saturating_add(extent.len);
            self.unclaimed.take_if(|it| !it.take(extent));
        }
    }

    /// Takes back the space of a reported copy that is retired before the manifest ends.
    pub(crate) fn free(&mut self, extents: &[Extent]) {
        if let Some(unclaimed) = &mut self.unclaimed {
            unclaimed.free(extents);
        }
    }

    /// What is free, unless the claims were impossible.
    pub(crate) fn settle(&mut self) -> Option<Allocator> {
        self.unclaimed.take()
    }
}
