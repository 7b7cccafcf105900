use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{sync::watch, time};
use tokio_util::sync::CancellationToken;
use tracing::debug;
use transport_core::{BufferDescriptor, Error, Region, Result, provider::RegionTable};

use crate::{staging::Claim, wire::Header};

/// How long frames in flight may keep a withdrawn region before their connections are cut.
const GRACE: Duration = Duration::from_millis(250);

/// The registered regions.
#[derive(Debug, Default)]
pub(crate) struct Offers {
    table: RwLock<RegionTable<Arc<Offer>>>,
    revocations: watch::Sender<()>,
}

/// A region, as each frame in flight holds it.
#[derive(Debug)]
pub(super) struct Offer {
    pub(super) region: Region,
    is_revoked: AtomicBool,
    released: CancellationToken,
}

impl Offers {
    pub(crate) fn add(&self, regions: &[Region]) -> Result<()> {
        self.table.write().insert(regions.iter().map(|region| {
            let offer = Offer {
                region: region.clone(),
                is_revoked: AtomicBool::new(false),
                released: CancellationToken::new(),
            };
            (region.clone(), Arc::new(offer))
        }))
    }

    /// Returns once no frame holds any of `regions`.
    pub(crate) async fn withdraw(&self, regions: &[Region]) -> Result<()> {
        let offers = self.table.write().remove(regions)?;
        let signals: Vec<_> = offers.iter().map(|offer| offer.released.clone()).collect();
        let released = || async {
            for signal in &signals {
                signal.cancelled().await;
            }
        };
        let revocation = Revocation {
            offers: offers
                .into_iter()
                .map(|offer| Arc::downgrade(&offer))
                .collect(),
            sessions: &self.revocations,
        };
        let _ = time::timeout(GRACE, released()).await;
        drop(revocation);
        released().await;
        Ok(())
    }

    pub(crate) fn clear(&self) {
        *self.table.write() = RegionTable::default();
    }

    pub(crate) fn describe(&self) -> Vec<BufferDescriptor> {
        let table = self.table.read();
        let regions = table.by_age().into_iter();
        regions
            .filter_map(|(region, _)| BufferDescriptor::of(region))
            .collect()
    }

    /// The region that holds the whole range of `header` and allows its operation.
    pub(super) fn find(&self, header: &Header) -> Option<Arc<Offer>> {
        let table = self.table.read();
        let (region, offer) = table.containing(header.addr, header.len)?;
        (header.len > 0 && region.access().allows(header.operation)).then(|| offer.clone())
    }

    /// Changes whenever an offer is revoked.
    pub(super) fn revocations(&self) -> watch::Receiver<()> {
        self.revocations.subscribe()
    }
}

impl Offer {
    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }
}

impl Claim for Arc<Offer> {
    fn copy_in_failed(&self, error: &Error) {
        debug!(%error, region = self.region.addr(), "a peer's write did not land");
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.released.cancel();
    }
}

/// Cuts off whoever still holds the offers when it is dropped, as it is with an abandoned call.
struct Revocation<'a> {
    offers: Vec<Weak<Offer>>,
    sessions: &'a watch::Sender<()>,
}

impl Drop for Revocation<'_> {
    fn drop(&mut self) {
        let held = self.offers.iter().filter_map(Weak::upgrade);
        if held
            .inspect(|offer| offer.is_revoked.store(true, Ordering::Relaxed))
            .count()
            > 0
        {
            self.sessions.send_replace(());
        }
    }
}
