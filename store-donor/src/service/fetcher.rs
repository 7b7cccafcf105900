//! Copying objects from other donors, and from the disk, into the lent memory, in the background.

use std::collections::HashMap;
use std::panic;
use std::time::{Duration, Instant};

use store_protocol::{Extent, Fetch, Fetched, Id, Load, Site};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use transfer_engine::{Buffer, Engine, Operation, Peer, Region, Request, Span, TransferError};

use crate::disk::Disk;
use crate::memory::LentMemory;

/// Batches in flight, past which fetches fail at once.
const MAX_BATCHES: usize = 1 << 14;

/// How long the connections to a source are kept for further fetches.
const IDLE_SOURCE: Duration = Duration::from_secs(5);

pub(super) struct Fetcher {
    engine: Engine,
    memory: LentMemory,
    batches: JoinSet<FetchResult>,
    cancel: CancellationToken,
    /// By incarnation, with the time of the last use.
    sources: HashMap<u64, (Peer, Instant)>,
}

/// The fetches of some orders that have one source.
struct FetchBatch {
    source: Site,
    /// Each placement, and how many of the requests are its own.
    copies: Vec<(Id, usize)>,
    requests: Vec<Request>,
}

#[derive(Default)]
struct FetchResult {
    fetched: Fetched,
    buffers: Vec<Buffer>,
    source: Option<(u64, Peer)>,
}

impl Fetcher {
    pub(super) fn new(engine: Engine, memory: Buffer) -> Self {
        Self {
            engine,
            memory: LentMemory::new(memory),
            batches: JoinSet::new(),
            cancel: CancellationToken::new(),
            sources: HashMap::new(),
        }
    }

    pub(super) fn region(&self) -> &Region {
        self.memory.region()
    }

    /// Starts `fetches`, and returns those that cannot be started.
    pub(super) fn start(&mut self, fetches: Vec<Fetch>) -> Vec<Id> {
        self.sources
            .retain(|_, (_, used_at)| used_at.elapsed() < IDLE_SOURCE);
        let (mut batches, mut refused) = (HashMap::new(), Vec::new());
        for fetch in fetches {
            let has_room = self.batches.len() + batches.len() < MAX_BATCHES;
            let Some(requests) = has_room.then(|| self.requests_for(&fetch)).flatten() else {
                refused.push(fetch.placement);
                continue;
            };
            let batch = batches
                .entry(fetch.source.incarnation)
                .or_insert(FetchBatch {
                    source: fetch.source,
                    copies: Vec::new(),
                    requests: Vec::new(),
                });
            batch.copies.push((fetch.placement, requests.len()));
            batch.requests.extend(requests);
        }
        for batch in batches.into_values() {
            let run = batch.run(self.engine.clone(), self.cancel.clone());
            self.batches.spawn(run);
        }
        refused
    }

    /// Starts `loads`, and returns those that cannot be started.
    pub(super) fn start_loads(&mut self, disk: Option<&Disk>, loads: Vec<Load>) -> Vec<Id> {
        let mut refused = Vec::new();
        for load in loads {
            let disk = disk.filter(|_| self.batches.len() < MAX_BATCHES);
            let placement = load.placement;
            let Some((disk, target)) =
                disk.and_then(|it| Some((it, self.memory.take_object(&load.into, load.len)?)))
            else {
                refused.push(placement);
                continue;
            };
            let loading = disk.load(load, target, self.cancel.clone());
            self.batches.spawn(async move {
                let (target, has_landed) = loading.await;
                FetchResult::local(placement, has_landed, target.0)
            });
        }
        refused
    }

    /// Has `id` land once the disk has written what it has buffered.
    pub(super) fn start_flush(&mut self, disk: Option<&Disk>, id: Id) {
        let flushed = disk.map(Disk::flush);
        let cancel = self.cancel.clone();
        self.batches.spawn(async move {
            if let Some(flushed) = flushed {
                cancel.run_until_cancelled(flushed).await;
            }
            FetchResult::local(id, true, Vec::new())
        });
    }

    pub(super) fn memory(&mut self) -> &mut LentMemory {
        &mut self.memory
    }

    /// The next fetches to end, or `None` if none is under way. Dropping this future loses nothing.
    pub(super) async fn next(&mut self) -> Option<Fetched> {
        let (mut joined, mut fetched) = (Some(self.batches.join_next().await?), Fetched::default());
        while let Some(result) = joined {
            let result = match result {
                Ok(result) => result,
                Err(error) => panic::resume_unwind(error.try_into_panic().ok()?),
            };
            self.memory.give_back_all(result.buffers);
            if let Some((incarnation, peer)) = result.source {
                self.sources.insert(incarnation, (peer, Instant::now()));
            }
            fetched.landed.extend(result.fetched.landed);
            fetched.failed.extend(result.fetched.failed);
            joined = self.batches.try_join_next();
        }
        Some(fetched)
    }

    /// Returns once no fetch touches the memory any more.
    pub(super) async fn end_all(&mut self) {
        self.cancel.cancel();
        while self.next().await.is_some() {}
        self.cancel = CancellationToken::new();
        self.sources.clear();
    }

    fn requests_for(&mut self, fetch: &Fetch) -> Option<Vec<Request>> {
        let mut requests = Vec::new();
        for (range, spans) in pair_up(fetch)? {
            let Some(buffer) = self.memory.take(range) else {
                let taken = requests.into_iter().map(Request::into_buffer);
                taken.for_each(|buffer| self.memory.give_back(buffer));
                return None;
            };
            requests.push(Request::with_spans(Operation::Read, buffer, spans));
        }
        Some(requests)
    }
}

impl FetchResult {
    /// That of a load or a flush.
    fn local(id: Id, has_landed: bool, buffers: Vec<Buffer>) -> Self {
        let mut result = Self::default();
        match has_landed {
            true => result.fetched.landed.push(id),
            false => result.fetched.failed.push(id),
        }
        Self { buffers, ..result }
    }
}

impl FetchBatch {
    async fn run(self, engine: Engine, cancel: CancellationToken) -> FetchResult {
        let open = engine.open_exact(&self.source.address, self.source.incarnation.into());
        let opened = cancel.run_until_cancelled(open);
        let peer = match opened.await.unwrap_or(Err(TransferError::Cancelled.into())) {
            Ok(peer) => peer,
            Err(error) => return self.fail(&error),
        };
        let mut transfer = peer.submit(self.requests);
        let outcomes = match cancel.run_until_cancelled(&mut transfer).await {
            Some(outcomes) => outcomes,
            None => {
                transfer.cancel();
                transfer.await
            }
        };

        let mut results = outcomes.iter().map(|outcome| outcome.result());
        let mut fetched = Fetched::default();
        for (placement, requests) in self.copies {
            match results.by_ref().take(requests).fold(Ok(()), Result::and) {
                Ok(()) => fetched.landed.push(placement),
                Err(_) => fetched.failed.push(placement),
            }
        }
        if let Some(error) = outcomes.iter().find_map(|outcome| outcome.result().err()) {
            tracing::debug!(source = self.source.address, %error, "cannot fetch some copies");
        }
        FetchResult {
            fetched,
            buffers: outcomes.into_iter().map(|it| it.into_buffer()).collect(),
            source: Some((self.source.incarnation, peer)),
        }
    }

    fn fail(self, error: &transfer_engine::Error) -> FetchResult {
        tracing::debug!(source = self.source.address, %error, "cannot fetch any copy");
        let requests = self.requests.into_iter();
        FetchResult {
            fetched: Fetched {
                failed: self.copies.into_iter().map(|(id, _)| id).collect(),
                ..Fetched::default()
            },
            buffers: requests.map(Request::into_buffer).collect(),
            source: None,
        }
    }
}

/// Each local range that gets some of the object's bytes, with where the source has those. `None`
/// if the extents of either side cannot hold the object.
fn pair_up(fetch: &Fetch) -> Option<Vec<(Extent, Vec<Span>)>> {
    let (mut from, mut into) = (fetch.from.iter(), fetch.into.iter());
    let (mut source, mut left, mut pairs) = (Extent::default(), fetch.len, Vec::new());
    while left > 0 {
        let &Extent { addr, len } = into.next()?;
        let (len, mut offset, mut spans) = (len.min(left), 0, Vec::new());
        while offset < len {
            while source.len == 0 {
                source = *from.next()?;
            }
            let step = source.len.min(len - offset);
            spans.push(Span::new(offset as usize, source.addr, step as usize));
            (source.addr, source.len) = (source.addr.checked_add(step)?, source.len - step);
            offset += step;
        }
        pairs.push((Extent { addr, len }, spans));
        left -= len;
    }
    Some(pairs).filter(|pairs| !pairs.is_empty())
}

#[cfg(test)]
mod tests {
    use transfer_engine::{Access, EngineConfig, Protocol};

    use super::*;

    async fn engine() -> Engine {
        let mut config = EngineConfig::default();
        config.protocols = Protocol::Tcp.into();
        Engine::start(config).await.unwrap()
    }

    fn extents(base: u64, ranges: &[(u64, u64)]) -> Vec<Extent> {
        let extent = |&(offset, len): &(u64, u64)| Extent {
            addr: base + offset,
            len,
        };
        ranges.iter().map(extent).collect()
    }

    #[tokio::test]
    async fn only_a_fetch_from_the_right_incarnation_into_the_lent_memory_lands() {
        let (there, here) = (engine().await, engine().await);
        let mut theirs = there.allocate(16, Access::ReadWrite).await.unwrap();
        theirs.copy_in(0, b"defgh...abc.....").unwrap();
        let ours = here.allocate(16, Access::ReadWrite).await.unwrap();
        let (base, incarnation) = (ours.addr(), u64::from(there.incarnation()));
        let mut fetcher = Fetcher::new(here, ours);

        let id = |serial| Id { epoch: 1, serial };
        let fetch = |serial, incarnation, into: &[_]| Fetch {
            placement: id(serial),
            len: 7,
            source: Site {
                address: there.address().to_string(),
                incarnation,
                ..Site::default()
            },
            from: extents(theirs.addr(), &[(8, 3), (0, 5)]),
            into: extents(base, into),
        };
        let refused = fetcher.start(vec![
            fetch(1, incarnation, &[(8, 4), (14, 4)]),
            fetch(2, incarnation, &[(8, 6)]),
            fetch(3, incarnation, &[(6, 2), (0, 6)]),
            fetch(4, incarnation, &[(7, 7)]),
        ]);
        assert_eq!(refused, [1, 2, 4].map(id));
        assert_eq!(fetcher.next().await.unwrap().landed, [id(3)]);

        fetcher.start(vec![fetch(5, incarnation ^ 1, &[(8, 8)])]);
        assert_eq!(fetcher.next().await.unwrap().failed, [id(5)]);
        fetcher.start(vec![fetch(6, incarnation, &[(8, 8)])]);
        fetcher.end_all().await;

        let whole = fetcher.memory.take(extents(base, &[(0, 16)])[0]).unwrap();
        assert_eq!(whole.to_vec().unwrap(), b"cdefg\0ab\0\0\0\0\0\0\0\0");
    }
}
