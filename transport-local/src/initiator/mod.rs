//! The end that submits requests: a link, which chooses the mode for each batch.

mod channel;
mod channels;
mod dial;
#[allow(unsafe_code)]
mod direct;
mod layout;
mod mapping;
mod peer;

use std::{collections::HashMap, sync::Arc, time::Instant};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use transport_core::{
    Error, Link, MemoryLocation, Operation, Protocol, Remote, Result, SegmentDescriptor,
    provider::{Batch, BatchLimit, InFlight, SubBatches},
};

use self::{
    channel::Channel,
    channels::{Channels, DEVICE_CHANNELS, DeviceChannels, HOST_CHANNELS},
    dial::Dialer,
    direct::{DirectCopy, TargetMemory},
    layout::{Layout, Regions},
    mapping::Mappings,
    peer::Peer,
};
use crate::{LocalConfig, errors::unsupported, target::Target};

#[derive(Debug)]
pub(crate) struct LocalLink(Arc<LinkState>);

impl LocalLink {
    /// `here` is the target of the transport that opens the link.
    pub(crate) fn open(remote: &Remote, config: &LocalConfig, here: &Arc<Target>) -> Result<Self> {
        let dialer = Dialer::find(remote, config.secret.clone())?;
        Ok(Self(Arc::new(LinkState {
            own: (*dialer.address() == here.address).then(|| here.clone()),
            peer: Arc::new(Peer::new(dialer, remote.token, config, here)),
            layout: RwLock::new(Layout::of(&remote.descriptor)),
            mappings: Mappings::new(),
            channels: Channels::new(HOST_CHANNELS),
            device_channels: Mutex::default(),
            batch_limit: BatchLimit::default(),
        })))
    }
}

impl Link for LocalLink {
    fn submit(&self, batch: Batch) {
        let mode = self.0.mode_for(&batch);
        let batch = batch.start(Protocol::Local, te_metrics::record_batch);
        match mode {
            Some(mode) => self.0.carry(batch, mode),
            None => batch.fail_rest(unsupported(
                "a batch must only write, or only read shared memory or between two GPUs",
            )),
        }
    }

    fn takes(&self, batch: &Batch) -> bool {
        !self.0.peer.is_backing_off() && self.0.mode_for(batch).is_some()
    }

    fn update(&self, descriptor: Arc<SegmentDescriptor>) {
        *self.0.layout.write() = Layout::of(&descriptor);
    }
}

/// The link and its batches keep it.
#[derive(Debug)]
struct LinkState {
    peer: Arc<Peer>,
    /// If the peer is this very transport.
    own: Option<Arc<Target>>,
    layout: RwLock<Layout>,
    mappings: Mappings,
    channels: Channels,
    /// By the device here and the device there.
    device_channels: Mutex<HashMap<[MemoryLocation; 2], Arc<DeviceChannels>>>,
    batch_limit: BatchLimit,
}

/// How a batch gets to the peer's memory.
enum Mode {
    /// In place, in the shared memory of this very transport.
    Own(Arc<Target>),
    /// Reads, from mappings of these.
    Mapped(Regions),
    /// Writes, through stages in host memory.
    Channels,
    /// Through stages on a device, to the peer's device that has this address.
    DeviceChannels(Arc<DeviceChannels>, u64, Operation),
}

impl LinkState {
    fn mode_for(&self, batch: &Batch) -> Option<Mode> {
        let operation = batch.pending().next()?.operation();
        let is_uniform = batch.pending().all(|it| it.operation() == operation);
        let layout = self.layout.read();
        // A mapping can neither be written nor fenced.
        let may_map = is_uniform && operation == Operation::Read && self.peer.token.is_none();
        if (may_map || self.own.is_some())
            && let Some(regions) = layout.shared_regions(batch)
        {
            return Some(self.own.clone().map_or(Mode::Mapped(regions), Mode::Own));
        }
        if !is_uniform {
            return None;
        }
        match self.device_channels_for(batch, &layout) {
            Some((channels, near)) => Some(Mode::DeviceChannels(channels, near, operation)),
            None => (operation == Operation::Write).then_some(Mode::Channels),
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
        let first = batch.pending().next()?.buffers().first()?;
        let here = first.region().location();
        if !buffers.all(|buffer| buffer.region().queue() == Some(queue)) {
            return None;
        }
        let mut known = self.device_channels.lock();
        let channels =
            (known.entry([here, there])).or_insert_with(|| Arc::new(DeviceChannels::new(queue)));
        (!channels.is_refused()).then(|| (channels.clone(), near))
    }

    fn carry(self: &Arc<Self>, batch: InFlight, mode: Mode) {
        let Some(work) = self.batch_limit.admit(batch) else {
            return;
        };
        let tasks = |most| 0..work.batch().len().div_ceil(work.usual_len()).min(most);
        match mode {
            Mode::Own(target) => self.copy_in_place(work, TargetMemory::Own(target)),
            Mode::Mapped(regions) => self.read(work, regions),
            Mode::Channels => {
                for _ in tasks(HOST_CHANNELS) {
                    self.peer.tasks.spawn(self.clone().write(work.clone()));
                }
            }
            Mode::DeviceChannels(channels, near, operation) => {
                for _ in tasks(DEVICE_CHANNELS) {
                    let (link, channels, work) = (self.clone(), channels.clone(), work.clone());
                    self.peer.tasks.spawn(async move {
                        let carried = channels.carry(&link.peer, &work, near).await;
                        match (carried, operation) {
                            (Ok(()), _) => {}
                            (Err(_), Operation::Write) => link.write(work).await,
                            (Err(error), Operation::Read) => work.abort(for_fallback(error)),
                        }
                    });
                }
            }
        }
    }

    fn copy_in_place(&self, work: Arc<SubBatches>, memory: TargetMemory) {
        let peer = self.peer.clone();
        DirectCopy { memory, peer, work }.start();
    }

    fn read(self: &Arc<Self>, work: Arc<SubBatches>, regions: Regions) {
        let known = |region: &_| Some((Clone::clone(region), Ok(self.mappings.known(region)?)));
        if let Some(sources) = regions.iter().map(known).collect() {
            return self.copy_in_place(work, TargetMemory::Mapped(sources));
        }
        let link = self.clone();
        self.peer.tasks.spawn(async move {
            let peer = &link.peer;
            let (mut sources, started) = (SmallVec::new(), Instant::now());
            for region in regions {
                let mapping = link.mappings.map(&region, &peer.dialer, &peer.tasks);
                let left = peer.timeout.saturating_sub(started.elapsed());
                let mapping = peer.within(left, &work, mapping).await.flatten();
                sources.push((region, mapping.map_err(|error| peer.back_off_after(error))));
            }
            link.copy_in_place(work, TargetMemory::Mapped(sources));
        });
    }

    async fn write(self: Arc<Self>, work: Arc<SubBatches>) {
        let open = || Channel::open(&self.peer);
        if let Err(error) = self.channels.carry(&self.peer, &work, open).await {
            work.abort(for_fallback(self.peer.back_off_after(error)));
        }
    }
}

/// A stage that cannot be made is no reason to fail a request that another transport can carry.
fn for_fallback(error: Error) -> Error {
    match error {
        Error::Io { .. } => unsupported(error),
        _ => error,
    }
}
