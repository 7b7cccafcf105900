//! The bytes in which writers [seal](store_protocol::Prepare) their puts.

use store_protocol::Extent;
use transfer_engine::{Access, Buffer, Engine, Region};

/// The puts that can be prepared here at once. Further ones wait for their commits.
const SEALS: usize = 4096;

/// A region of its own, so that all of the lent memory is left for objects.
#[derive(Default)]
pub(super) struct Seals(Option<Buffer>);

impl Seals {
    /// With none, the donor works all the same.
    pub(super) async fn register(engine: &Engine) -> Self {
        let seals = engine.allocate(SEALS, Access::ReadWrite).await;
        if let Err(error) = &seals {
            tracing::warn!(%error, "cannot register a page, so puts here take a further round trip");
        }
        Self(seals.ok())
    }

    pub(super) fn region(&self) -> Option<&Region> {
        self.0.as_ref().map(Buffer::region)
    }

    pub(super) fn extent(&self) -> Extent {
        self.0.as_ref().map_or_else(Extent::default, |it| Extent {
            addr: it.addr(),
            len: SEALS as u64,
        })
    }

    pub(super) fn read(&self) -> Vec<u8> {
        let read = |it: &Buffer| it.to_vec().expect("it is host memory");
        self.0.as_ref().map(read).unwrap_or_default()
    }

    pub(super) fn clear(&mut self, seal: u32) {
        self.write(seal as usize, &[0]);
    }

    pub(super) fn clear_all(&mut self) {
        self.write(0, &[0; SEALS]);
    }

    fn write(&mut self, at: usize, bytes: &[u8]) {
        if let Some(seals) = &mut self.0 {
            // It fails only for a seal that does not exist.
            let _ = seals.copy_in(at, bytes);
        }
    }
}
