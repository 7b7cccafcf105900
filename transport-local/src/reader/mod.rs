//! The end that submits requests: a link, which sorts batches, and its mappings of one peer.

mod dial;
mod job;
#[allow(unsafe_code)]
mod mapping;

use std::{
    num::NonZero,
    ops::Range,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::{sync::Semaphore, time};
use tokio_util::sync::{CancellationToken, DropGuard};
use transport_core::{
    Error, Link, Operation, Protocol, Remote, Result, SegmentDescriptor,
    provider::{Batch, InFlight},
};

use self::{
    dial::Dialer,
    job::{Job, Source},
    mapping::Mapping,
};
use crate::{LocalConfig, tasks::Tasks};

/// The most batches that one link has under way.
const MAX_BATCHES: usize = 1 << 16;
/// Copying this much takes the submitter less time than waking another thread would.
const MAX_INLINE_LEN: usize = 256 << 10;
/// How long a link leaves batches to other transports after it has failed to map a region.
const REST: Duration = Duration::from_secs(10);
/// How often a batch that waits for a mapping looks whether it was cancelled.
const CANCEL_TICK: Duration = Duration::from_millis(20);

/// The addresses of the regions that a batch reads.
type Regions = SmallVec<[Range<u64>; 2]>;

#[derive(Debug)]
pub(crate) struct LocalLink {
    pub(crate) reader: Arc<Reader>,
    pub(crate) carrier: Option<Arc<dyn Link>>,
}

impl Link for LocalLink {
    fn submit(&self, batch: Batch) {
        let start = |batch: Batch| batch.start(Protocol::Local, te_metrics::record_batch);
        match (self.reader.regions_of(&batch), &self.carrier) {
            (_, Some(carrier)) if self.reader.is_resting() => carrier.submit(batch),
            (Some(regions), _) => {
                let batch = start(batch);
                if let Err(error) = self.reader.read(&batch, regions) {
                    batch.fail_rest(error);
                }
            }
            (None, Some(carrier)) => carrier.submit(batch),
            (None, None) => start(batch).fail_rest(Error::Unsupported {
                protocol: Protocol::Local,
                reason: "it only reads memory that it can map, into host memory".to_owned(),
            }),
        }
    }

    fn takes(&self, batch: &Batch) -> bool {
        self.carrier.is_some()
            || !self.reader.is_resting() && self.reader.regions_of(batch).is_some()
    }

    fn update(&self, descriptor: Arc<SegmentDescriptor>) {
        *self.reader.shared.write() = shared_of(&descriptor);
        if let Some(carrier) = &self.carrier {
            carrier.update(descriptor);
        }
    }

    fn health(&self) -> Result<()> {
        self.carrier.as_deref().map_or(Ok(()), Link::health)
    }
}

/// Reads the shared memory of one life of one peer. Its link and its batches keep it.
#[derive(Debug)]
pub(crate) struct Reader {
    dialer: Dialer,
    /// By address.
    shared: RwLock<Vec<Range<u64>>>,
    /// A task keeps each, until its lease lapses or the reader is dropped.
    mappings: Mutex<Vec<Weak<Mapping>>>,
    /// Held while a region is being mapped, so that batches share the result.
    dialing: tokio::sync::Mutex<()>,
    failed_at: Mutex<Option<Instant>>,
    room: Arc<Semaphore>,
    copiers: NonZero<usize>,
    timeout: Duration,
    tasks: Tasks,
    alive: DropGuard,
}

impl Reader {
    pub(crate) fn open(remote: &Remote, config: &LocalConfig, tasks: &Tasks) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            dialer: Dialer::find(remote, config.secret.clone())?,
            shared: RwLock::new(shared_of(&remote.descriptor)),
            mappings: Mutex::default(),
            dialing: tokio::sync::Mutex::default(),
            failed_at: Mutex::default(),
            room: Arc::new(Semaphore::new(MAX_BATCHES)),
            copiers: config.copiers,
            timeout: config.timeout,
            tasks: tasks.clone(),
            alive: CancellationToken::new().drop_guard(),
        }))
    }

    fn is_resting(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < REST)
    }

    /// `None` unless mappings can serve all of `batch`.
    fn regions_of(&self, batch: &Batch) -> Option<Regions> {
        let (shared, mut regions) = (self.shared.read(), Regions::new());
        for request in batch.pending() {
            let is_on_device = request.buffer().region().device().is_some();
            if request.operation() != Operation::Read || is_on_device {
                return None;
            }
            for span in request.spans().filter(|span| span.len > 0) {
                let region = shared.get(shared.partition_point(|it| it.end <= span.remote))?;
                if span.remote < region.start || span.remote + span.len as u64 > region.end {
                    return None;
                }
                if !regions.contains(region) {
                    regions.push(region.clone());
                }
            }
        }
        (!regions.is_empty()).then_some(regions)
    }

    fn read(self: &Arc<Self>, batch: &InFlight, regions: Regions) -> Result<()> {
        let _running = self.tasks.enter()?;
        let place = self.room.clone().try_acquire_owned();
        let place = place.map_err(|_| Error::Limit {
            what: "batches under way on one link",
            limit: MAX_BATCHES,
        })?;

        let known = |region: &Range<u64>| Some((region.clone(), Ok(self.known(region)?)));
        if let Some(sources) = regions.iter().map(known).collect() {
            let job = Job::new(batch.clone(), sources, place);
            match batch.len() {
                ..=MAX_INLINE_LEN => job.run_here(),
                _ => job.spawn(self.copiers, &self.tasks),
            }
            return Ok(());
        }
        let (reader, batch) = (self.clone(), batch.clone());
        self.tasks.spawn(async move {
            let sources = tokio::select! {
                sources = reader.map_all(regions) => sources,
                () = cancelled(&batch) => return,
            };
            Job::new(batch, sources, place).spawn(reader.copiers, &reader.tasks);
        });
        Ok(())
    }

    /// The lease is checked, since another region may have the same addresses by now.
    fn known(&self, region: &Range<u64>) -> Option<Arc<Mapping>> {
        let mappings = self.mappings.lock();
        let mut kept = mappings.iter().rev().filter_map(Weak::upgrade);
        let latest = kept.find(|mapping| mapping.region() == region)?;
        drop(mappings);
        latest.lease().check().is_ok().then_some(latest)
    }

    async fn map_all(&self, regions: Regions) -> SmallVec<[Source; 2]> {
        let (started, mut sources) = (Instant::now(), SmallVec::new());
        for region in regions {
            let left = self.timeout.saturating_sub(started.elapsed());
            let mapping = time::timeout(left, self.map(&region)).await;
            let mapping = mapping.unwrap_or_else(|_| Err(self.dialer.timed_out(self.timeout)));
            // Any process of this host may have taken the name of a distant peer's socket.
            if !matches!(mapping, Ok(_) | Err(Error::OutOfRange { .. })) {
                *self.failed_at.lock() = Some(Instant::now());
            }
            sources.push((region, mapping));
        }
        sources
    }

    async fn map(&self, region: &Range<u64>) -> Result<Arc<Mapping>> {
        let _turn = self.dialing.lock().await;
        if let Some(mapping) = self.known(region) {
            return Ok(mapping);
        }
        let mapping = Arc::new(self.dialer.fetch(region).await?);
        let mut mappings = self.mappings.lock();
        mappings.retain(|mapping| mapping.strong_count() > 0);
        mappings.push(Arc::downgrade(&mapping));

        let (kept, alive) = (mapping.clone(), self.alive.token().clone());
        self.tasks.spawn(async move {
            alive.run_until_cancelled(kept.lease().lapsed()).await;
        });
        Ok(mapping)
    }
}

/// Ranges that a peer made up may be empty or overlap, and would then mislead a search.
fn shared_of(descriptor: &SegmentDescriptor) -> Vec<Range<u64>> {
    let mut shared = descriptor.shared.clone().unwrap_or_default();
    shared.retain(|region| !region.is_empty());
    shared.sort_unstable_by_key(|region| region.start);
    shared.dedup_by(|next, kept| next.start < kept.end);
    shared
}

async fn cancelled(batch: &InFlight) {
    while !batch.is_cancelled() {
        time::sleep(CANCEL_TICK).await;
    }
}
