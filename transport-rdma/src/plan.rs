//! Turns a batch into slices, each inside one memory region on either side.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Instant,
};

use tokio_util::task::task_tracker::TaskTrackerToken;
use transport_core::{
    Error, MemoryLocation, Operation, Region, Result, SegmentDescriptor,
    provider::{InFlight, Slicer},
};

use crate::{
    device::WorkRequest,
    nic_set::{Affinity, NicSet, PathId},
    registry::RegionKeys,
};

/// The most slices under one doorbell and one completion.
pub(crate) const CHAIN_SLICES: usize = 64;

/// Slices of one batch that wait, or travel, together.
#[derive(Debug)]
pub(crate) struct Work {
    pub job: Arc<Job>,
    pub slices: VecDeque<Slice>,
}

/// What the slices of a batch share. Holding it keeps their memory valid and registered.
#[derive(Debug)]
pub(crate) struct Job {
    sources: Vec<Source>,
    targets: Arc<Targets>,
    _counted: TaskTrackerToken,
    pub submitted: Instant,
    pub batch: InFlight,
}

#[derive(Debug)]
struct Source {
    keys: Arc<RegionKeys>,
    preferred: NicSet,
}

/// A run of bytes that one pair of keys covers. It is cut to size when a rail takes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slice {
    pub request: usize,
    pub len: usize,
    pub operation: Operation,
    /// How many connections have broken under it. After one it shares no work request, so that
    /// the next refusal names its culprit.
    pub failures: u8,
    local: u64,
    remote: u64,
    source: u32,
    chunk: u32,
    target: u32,
}

impl Work {
    /// Plans the pending requests of `batch`. One that cannot be carried out in full is failed,
    /// and gets no slice.
    pub(crate) fn plan(
        batch: InFlight,
        keys_of: &dyn Fn(&Region) -> Result<Arc<RegionKeys>>,
        preferred: impl Fn(MemoryLocation) -> NicSet,
        targets: Arc<Targets>,
        counted: TaskTrackerToken,
        now: Instant,
    ) -> Self {
        let mut slices = VecDeque::<Slice>::new();
        let mut sources = Vec::new();
        let (mut last_region, mut last_chunk) = (None, 0..0);
        let mut cursor = Slicer::default();
        while let Some(rest) = cursor.peek(&batch) {
            let mut cut = || {
                let region = rest.region(&batch);
                if last_region != Some(region.id()) || !last_chunk.contains(&rest.local) {
                    let keys = keys_of(region)?;
                    let chunk = &keys.chunks[keys.chunk_at(rest.local)];
                    (last_region, last_chunk) = (Some(region.id()), chunk.range.clone());
                    let preferred = preferred(chunk.location);
                    sources.push(Source { keys, preferred });
                }
                let source = sources.len() - 1;
                let chunk = sources[source].keys.chunk_at(rest.local);
                let target = targets.find(rest.remote, rest.operation);
                let target = target.ok_or_else(|| rest.out_of_range())?;
                let local_room = last_chunk.end - rest.local;
                let remote_room = targets.buffers[target].range.end - rest.remote;
                Ok(Slice {
                    request: rest.request,
                    len: (rest.len as u64).min(local_room).min(remote_room) as usize,
                    operation: rest.operation,
                    failures: 0,
                    local: rest.local,
                    remote: rest.remote,
                    source: source as u32,
                    chunk: chunk as u32,
                    target: target as u32,
                })
            };
            match cut() {
                Ok(slice) => {
                    cursor.advance(slice.len);
                    slices.push_back(slice);
                }
                Err(error) => {
                    while slices.pop_back_if(|s| s.request == rest.request).is_some() {}
                    batch.fail(rest.request, error);
                    cursor.skip_request();
                }
            }
        }
        let job = Arc::new(Job {
            sources,
            targets,
            _counted: counted,
            submitted: now,
            batch,
        });
        Self { job, slices }
    }

    /// Divides the slices by the NICs that they prefer. As a rule they all agree.
    pub(crate) fn by_affinity(mut self, mut each: impl FnMut(Affinity, Self)) {
        let job = self.job.clone();
        while let Some(affinity) = self.slices.front().map(|first| job.affinity(first)) {
            let agrees = |slice: &Slice| job.affinity(slice) == affinity;
            match self.slices.iter().all(agrees) {
                true => return each(affinity, self),
                false => each(affinity, self.split_off(agrees)),
            }
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.slices.iter().map(|slice| slice.len as u64).sum()
    }

    /// Takes out the slices that `select` picks.
    pub(crate) fn split_off(&mut self, mut select: impl FnMut(&Slice) -> bool) -> Self {
        let (picked, kept) = self.slices.iter().partition(|slice| select(slice));
        self.slices = kept;
        Self {
            job: self.job.clone(),
            slices: picked,
        }
    }

    /// Fails every request that has a slice here.
    pub(crate) fn fail(&self, error: &Error) {
        for slice in &self.slices {
            self.job.batch.fail(slice.request, error.clone());
        }
    }
}

impl Job {
    /// Fills `requests` with `chain`, for `path`. Slices that are neighbours in the peer share a
    /// work request, of up to `max_len` bytes in `max_gather` local ranges. Returns whether any do.
    pub(crate) fn encode(
        &self,
        chain: &[Slice],
        path: PathId,
        max_len: usize,
        max_gather: usize,
        requests: &mut Vec<WorkRequest>,
    ) -> bool {
        requests.clear();
        let (mut len, mut ranges, mut is_merged) = (0, 0, false);
        let mut previous: Option<&Slice> = None;
        for slice in chain {
            let mut request = self.work_request(slice, path.local, path.remote);
            let follows = previous.replace(slice).is_some_and(|it| it.precedes(slice));
            len += slice.len;
            if follows
                && len <= max_len
                && let Some(last) = requests.last_mut()
            {
                let end = last.local_addr + u64::from(last.len);
                if (end, last.local_key) == (request.local_addr, request.local_key) {
                    (last.len, is_merged) = (last.len + request.len, true);
                    continue;
                }
                request.continues = ranges < max_gather;
            }
            match request.continues {
                true => (ranges, is_merged) = (ranges + 1, true),
                false => (len, ranges) = (slice.len, 1),
            }
            requests.push(request);
        }
        is_merged
    }

    /// `slice`, which must be this job's and at most 4 GiB, for the path between two NICs.
    fn work_request(&self, slice: &Slice, local: usize, remote: usize) -> WorkRequest {
        let source = &self.sources[slice.source as usize].keys.chunks[slice.chunk as usize];
        WorkRequest {
            operation: slice.operation,
            continues: false,
            len: slice.len as u32,
            local_addr: slice.local,
            local_key: source.keys[local].local(),
            remote_addr: slice.remote,
            remote_key: self.remote_key(slice, remote),
        }
    }

    fn affinity(&self, slice: &Slice) -> Affinity {
        Affinity {
            local: self.sources[slice.source as usize].preferred,
            remote: self.targets.buffers[slice.target as usize].preferred,
        }
    }

    pub(crate) fn remote_key(&self, slice: &Slice, remote: usize) -> u32 {
        self.targets.buffers[slice.target as usize].keys[remote]
    }
}

impl Slice {
    /// Takes off and returns the first `len` bytes, or all if there are fewer.
    pub(crate) fn split_to(&mut self, len: usize) -> Self {
        let len = len.min(self.len);
        let front = Self { len, ..*self };
        self.local += len as u64;
        self.remote += len as u64;
        self.len -= len;
        front
    }

    /// Whether `next` may follow this in one work request.
    fn precedes(&self, next: &Self) -> bool {
        self.remote + self.len as u64 == next.remote
            && (self.target, self.operation) == (next.target, next.operation)
            && (self.failures, next.failures) == (0, 0)
    }

    /// Whether two slices of one job lie in the same buffer of the peer.
    pub(crate) fn shares_target(&self, other: &Self) -> bool {
        self.target == other.target
    }

    pub(crate) fn out_of_range(&self) -> Error {
        Error::out_of_range(self.remote, self.len)
    }
}

/// The memory that a peer offers, by address.
#[derive(Debug)]
pub(crate) struct Targets {
    buffers: Vec<Target>,
}

#[derive(Debug)]
struct Target {
    range: Range<u64>,
    read_only: bool,
    preferred: NicSet,
    /// By remote NIC.
    keys: Vec<u32>,
}

impl Targets {
    /// The buffers of `descriptor` that have a key for each of `nics`.
    pub(crate) fn new<'a>(
        descriptor: &SegmentDescriptor,
        nics: impl Iterator<Item = &'a str>,
    ) -> Self {
        let position = |name| descriptor.devices.iter().position(|nic| nic.name == name);
        let nics: Vec<_> = nics.collect();
        let positions: Vec<_> = nics.iter().copied().map(position).collect();
        let mut preferences = HashMap::new();
        let usable = descriptor.buffers.iter().filter_map(|buffer| {
            let keys = positions.iter().map(|&nic| buffer.rkey.get(nic?).copied());
            let rank = || NicSet::preferred(&descriptor.priority_matrix, &buffer.name, &nics);
            Some(Target {
                preferred: *preferences.entry(&buffer.name).or_insert_with(rank),
                range: buffer.addr..buffer.addr.checked_add(buffer.length)?,
                read_only: buffer.read_only,
                keys: keys.collect::<Option<_>>()?,
            })
        });
        let mut buffers: Vec<_> = usable.collect();
        buffers.sort_unstable_by_key(|buffer| (buffer.range.start, buffer.range.end));
        Self { buffers }
    }

    fn find(&self, addr: u64, operation: Operation) -> Option<usize> {
        let after = self.buffers.partition_point(|b| b.range.start <= addr);
        let index = after.checked_sub(1)?;
        let buffer = &self.buffers[index];
        let allowed = operation == Operation::Read || !buffer.read_only;
        (allowed && buffer.range.contains(&addr)).then_some(index)
    }
}
