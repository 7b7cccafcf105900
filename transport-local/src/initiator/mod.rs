//! The end that submits requests: a link, which chooses the way for each batch.

mod channel;
mod channels;
mod dial;
#[allow(unsafe_code)]
mod job;
mod layout;
mod mapping;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use tokio::time;
use transport_core::{
    Error, Link, LinkToken, MemoryLocation, Operation, Protocol, Remote, Result, SegmentDescriptor,
    copy::CopyQueue,
    provider::{Backlog, Batch, InFlight, Tasks, Turns},
};

use self::{
    channel::Channel,
    channels::{Channels, DEVICE_CHANNELS, DeviceChannels, HOST_CHANNELS},
    dial::Dialer,
    job::{Job, Reach},
    layout::{Layout, Regions},
    mapping::Mappings,
};
use crate::{LocalConfig, errors::unsupported, target::Target};

/// How long a link leaves batches to other transports after it has failed to connect.
const REST: Duration = Duration::from_secs(10);
/// As many as a device has threads.
const DEVICE_COPIERS: usize = 8;

#[derive(Debug)]
pub(crate) struct LocalLink(Arc<Peer>);

impl LocalLink {
    /// `here` is the target of the transport that opens the link.
    pub(crate) fn open(remote: &Remote, config: &LocalConfig, here: &Arc<Target>) -> Result<Self> {
        Peer::open(remote, config, here).map(Self)
    }
}

impl Link for LocalLink {
    fn submit(&self, batch: Batch) {
        let way = self.0.way_for(&batch);
        let batch = batch.start(Protocol::Local, te_metrics::record_batch);
        match way {
            Some(way) => self.0.carry(batch, way),
            None => batch.fail_rest(unsupported(
                "a batch must only write, or only read shared memory or between two GPUs",
            )),
        }
    }

    fn takes(&self, batch: &Batch) -> bool {
        !self.0.is_resting() && self.0.way_for(batch).is_some()
    }

    fn update(&self, descriptor: Arc<SegmentDescriptor>) {
        *self.0.layout.write() = Layout::of(&descriptor);
    }
}

/// The ways to one life of one peer. Its link and its batches keep it.
#[derive(Debug)]
pub(crate) struct Peer {
    dialer: Dialer,
    token: Option<LinkToken>,
    /// If the peer is this very transport.
    own: Option<Arc<Target>>,
    layout: RwLock<Layout>,
    mappings: Mappings,
    channels: Channels,
    /// By the device here and the device there.
    device_channels: Mutex<HashMap<[MemoryLocation; 2], Arc<DeviceChannels>>>,
    backlog: Backlog,
    failed_at: Mutex<Option<Instant>>,
    queue: CopyQueue,
    host_copiers: usize,
    timeout: Duration,
    tasks: Tasks,
}

/// How a batch gets to the peer's memory.
enum Way {
    /// In place, in the shared memory of this very transport.
    Own(Arc<Target>),
    /// Reads, from mappings of these.
    Mapped(Regions),
    /// Writes, through stages in host memory.
    Channels,
    /// Through stages on a device, to the peer's device that has this address.
    DeviceChannels(Arc<DeviceChannels>, u64, Operation),
}

impl Peer {
    /// `here` is the target of the transport that opens the link.
    pub(crate) fn open(
        remote: &Remote,
        config: &LocalConfig,
        here: &Arc<Target>,
    ) -> Result<Arc<Self>> {
        let dialer = Dialer::find(remote, config.secret.clone())?;
        Ok(Arc::new(Self {
            own: (*dialer.address() == here.address).then(|| here.clone()),
            dialer,
            token: remote.token,
            layout: RwLock::new(Layout::of(&remote.descriptor)),
            mappings: Mappings::new(),
            channels: Channels::new(HOST_CHANNELS),
            device_channels: Mutex::default(),
            backlog: Backlog::default(),
            failed_at: Mutex::default(),
            queue: here.queue.clone(),
            host_copiers: config.copiers.get(),
            timeout: config.timeout,
            tasks: here.tasks.clone(),
        }))
    }

    fn way_for(&self, batch: &Batch) -> Option<Way> {
        let operation = batch.pending().next()?.operation();
        let is_uniform = batch.pending().all(|it| it.operation() == operation);
        let layout = self.layout.read();
        // A mapping can neither be written nor fenced.
        let may_map = is_uniform && operation == Operation::Read && self.token.is_none();
        if (may_map || self.own.is_some())
            && let Some(regions) = layout.shared_regions(batch)
        {
            return Some(self.own.clone().map_or(Way::Mapped(regions), Way::Own));
        }
        if !is_uniform {
            return None;
        }
        match self.device_channels_for(batch, &layout) {
            Some((channels, near)) => Some(Way::DeviceChannels(channels, near, operation)),
            None => (operation == Operation::Write).then_some(Way::Channels),
        }
    }

    /// For a batch between one device here and one there, unless they cannot share a stage.
    fn device_channels_for(
        &self,
        batch: &Batch,
        layout: &Layout,
    ) -> Option<(Arc<DeviceChannels>, u64)> {
        let queue = batch.device().filter(|_| self.own.is_none())?;
        let (there, near) = layout.device(batch)?;
        let mut buffers = batch.pending().flat_map(|request| request.buffers().iter());
        let here = batch
            .pending()
            .next()?
            .buffers()
            .first()?
            .region()
            .location();
        if !buffers.all(|buffer| buffer.region().queue() == Some(queue)) {
            return None;
        }
        let mut known = self.device_channels.lock();
        let channels =
            (known.entry([here, there])).or_insert_with(|| Arc::new(DeviceChannels::new(queue)));
        (!channels.is_refused()).then(|| (channels.clone(), near))
    }

    fn carry(self: &Arc<Self>, batch: InFlight, way: Way) {
        let Some(turns) = self.backlog.admit(batch) else {
            return;
        };
        let tasks = |most| 0..turns.batch().len().div_ceil(turns.usual_len()).min(most);
        match way {
            Way::Own(target) => self.clone().copy_in_place(turns, Reach::Own(target)),
            Way::Mapped(regions) => self.clone().read(turns, regions),
            Way::Channels => {
                tasks(HOST_CHANNELS)
                    .for_each(|_| self.tasks.spawn(self.clone().write(turns.clone())));
            }
            Way::DeviceChannels(channels, near, operation) => {
                for _ in tasks(DEVICE_CHANNELS) {
                    let (peer, channels, turns) = (self.clone(), channels.clone(), turns.clone());
                    self.tasks.spawn(async move {
                        match (channels.carry(&peer, &turns, near).await, operation) {
                            (Ok(()), _) => {}
                            (Err(_), Operation::Write) => peer.write(turns).await,
                            (Err(error), Operation::Read) => turns.abort(for_fallback(error)),
                        }
                    });
                }
            }
        }
    }

    fn copy_in_place(self: Arc<Self>, turns: Arc<Turns>, reach: Reach) {
        let peer = self;
        Job { reach, peer, turns }.start();
    }

    fn read(self: Arc<Self>, turns: Arc<Turns>, regions: Regions) {
        let known = |region: &_| Some((Clone::clone(region), Ok(self.mappings.known(region)?)));
        if let Some(sources) = regions.iter().map(known).collect() {
            return self.copy_in_place(turns, Reach::Mapped(sources));
        }
        self.tasks.clone().spawn(async move {
            let (mut sources, started) = (SmallVec::new(), Instant::now());
            for region in regions {
                let mapping = self.mappings.map(&region, &self.dialer, &self.tasks);
                let left = self.timeout.saturating_sub(started.elapsed());
                let mapping = self.within(left, &turns, mapping).await.flatten();
                sources.push((region, mapping.map_err(|error| self.rest_after(error))));
            }
            self.copy_in_place(turns, Reach::Mapped(sources));
        });
    }

    async fn write(self: Arc<Self>, turns: Arc<Turns>) {
        let carried = self.channels.carry(&self, &turns, || Channel::open(&self));
        if let Err(error) = carried.await {
            turns.abort(for_fallback(self.rest_after(error)));
        }
    }

    fn copiers(&self, batch: &InFlight) -> usize {
        batch.device().map_or(self.host_copiers, |_| DEVICE_COPIERS)
    }

    /// Waits for `work`, unless the batch is cancelled or the peer takes too long.
    async fn within_deadline<T>(&self, turns: &Turns, work: impl Future<Output = T>) -> Result<T> {
        self.within(self.timeout, turns, work).await
    }

    async fn within<T>(
        &self,
        left: Duration,
        turns: &Turns,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            done = time::timeout(left, work) => done.map_err(|_| self.dialer.timed_out(self.timeout)),
            () = turns.batch().cancelled() => Err(Error::Cancelled),
        }
    }

    /// Takes a failure to connect. Any process of this host may have taken the name of a distant
    /// peer's socket, so the next batches go another way.
    fn rest_after(&self, error: Error) -> Error {
        if !matches!(error, Error::Cancelled | Error::OutOfRange { .. }) {
            *self.failed_at.lock() = Some(Instant::now());
        }
        error
    }

    fn is_resting(&self) -> bool {
        self.failed_at.lock().is_some_and(|at| at.elapsed() < REST)
    }
}

/// A stage that cannot be made is no reason to fail a request that another transport can carry.
fn for_fallback(error: Error) -> Error {
    match error {
        Error::Io { .. } => unsupported(error),
        _ => error,
    }
}
