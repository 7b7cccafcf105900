//! Keeping a handover's spills to the speed of each disk.
//!
//! A donor drops the spills for which its buffer has no room. So they go in windows that the buffer
//! holds, each once the donor has said that the one before is written.

use std::collections::BTreeMap;

use store_protocol::Id;

use crate::core::catalog::Catalog;
use crate::core::donors::ID_BYTES;
use crate::core::ids::{DonorId, SessionId};
use crate::core::space::disk_footprint;

/// A quarter of a donor's buffer, which leaves room for the spills of puts and loads.
const WINDOW_BYTES: u64 = 64 << 20;

/// By connection, since a flush ends with that.
#[derive(Default)]
pub(crate) struct SpillThrottle(BTreeMap<SessionId, Window>);

enum Window {
    /// So many bytes have been spilled since the last flush.
    Open(u64),
    Flushing(Id),
}

impl SpillThrottle {
    /// Whether `donor` may spill `bytes` now. If not, a flush is under way. The first window follows
    /// a flush too, since puts may have filled the buffer.
    pub(crate) fn admit(&mut self, catalog: &mut Catalog, donor: DonorId, bytes: u64) -> bool {
        match self.0.get_mut(&catalog.donors[donor].join.session) {
            Some(Window::Open(spilled))
                if *spilled == 0 || *spilled + disk_footprint(bytes) <= WINDOW_BYTES =>
            {
                *spilled += disk_footprint(bytes);
                return true;
            }
            Some(Window::Open(_)) | None => self.flush(catalog, donor),
            Some(Window::Flushing(_)) => {}
        }
        false
    }

    /// Whether all that was admitted for `donor` is written. If not, a flush is under way.
    pub(crate) fn drain(&mut self, catalog: &mut Catalog, donor: DonorId) -> bool {
        match self.0.get(&catalog.donors[donor].join.session) {
            Some(Window::Open(0)) | None => return true,
            Some(Window::Open(_)) => self.flush(catalog, donor),
            Some(Window::Flushing(_)) => {}
        }
        false
    }

    /// Opens the next window if the donor's flush is among those that have `landed`, and says so.
    pub(super) fn end_flush(&mut self, donor: SessionId, landed: &[Id]) -> bool {
        let has_landed =
            |it: &&mut Window| matches!(it, Window::Flushing(id) if landed.contains(id));
        let window = self.0.get_mut(&donor).filter(has_landed);
        window.map(|window| *window = Window::Open(0)).is_some()
    }

    fn flush(&mut self, catalog: &mut Catalog, donor: DonorId) {
        let id = catalog.ids.issue();
        catalog.donors.stream(donor).orders(ID_BYTES).flush = Some(id);
        self.0
            .insert(catalog.donors[donor].join.session, Window::Flushing(id));
    }
}
