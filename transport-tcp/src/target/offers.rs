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
use transport_core::{BufferDescriptor, Region, Result, provider::RegionTable};

use crate::{vectored::Lent, wire::Header};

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

/// A checked range of an offered region.
pub(super) struct OfferedRange {
    pub(super) offer: Arc<Offer>,
    pub(super) addr: u64,
    pub(super) len: usize,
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

    /// Withdraws every region. Copies outlast their sessions, so this too has to wait.
    pub(crate) async fn clear(&self) {
        let regions: Vec<_> = {
            let table = self.table.read();
            table.by_age().into_iter().map(|it| it.0.clone()).collect()
        };
        for region in regions {
            // It fails only if the region has been withdrawn meanwhile.
            let _ = self.withdraw(&[region]).await;
        }
    }

    pub(crate) fn describe(&self) -> Vec<BufferDescriptor> {
        let table = self.table.read();
        let regions = table.by_age().into_iter();
        regions
            .filter_map(|(region, _)| BufferDescriptor::of(region))
            .collect()
    }

    /// The range of `header`, if one region holds all of it and allows its operation.
    pub(super) fn find(&self, header: &Header) -> Option<OfferedRange> {
        let table = self.table.read();
        let (region, offer) = table.containing(header.addr, header.len)?;
        (header.len > 0 && region.access().allows(header.operation)).then(|| OfferedRange {
            offer: offer.clone(),
            addr: header.addr,
            // It fits a region, and so a `usize`.
            len: header.len as usize,
        })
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

impl OfferedRange {
    /// The first `len` bytes.
    pub(super) fn lend<const WRITABLE: bool>(&self, len: usize) -> Lent<'_, WRITABLE> {
        Lent::of_region(&self.offer.region, self.addr, len)
    }

    /// Leaves out the first `len` bytes.
    pub(super) fn advance(&mut self, len: usize) {
        self.addr += len as u64;
        self.len -= len;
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
