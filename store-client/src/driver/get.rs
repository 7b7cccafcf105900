//! Runs a [`core::Get`] against the master, the donors and the hot cache.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, mem};

use te_metrics::store::InFlight;
use tokio_util::task::AbortOnDropHandle;
use transport_core::Operation;

use super::Driver;
use super::cache_fill::CacheFill;
use super::local_copies::{self, LocalCopy};
use crate::batch::{Batch, ValueRanges};
use crate::core::{self, Action, ReadTarget};
use crate::donors::TransferPlan;
use crate::hot_cache::CachedValue;
use crate::shared::Shared;
use crate::{Buffers, Error, Found, Outcome, Result, Source};

/// Both phases in the caller's own task.
pub(crate) async fn run(client: Arc<Shared>, batch: Batch) -> Vec<Outcome<Found>> {
    GetDriver::new(client, batch).read().await.finish()
}

/// A batch get between its two phases. Its transfers run, and its guards are renewed and released,
/// whether or not anything is polled.
///
/// Dropping it cancels the get and frees its guards and buffers.
#[must_use = "dropping it cancels the get"]
pub struct BatchGetState {
    outcomes: usize,
    /// In a task, so that reads are judged by when they ended and not by when the caller came back.
    reading: AbortOnDropHandle<GetDriver>,
}

impl BatchGetState {
    pub(crate) async fn submit(client: &Arc<Shared>, batch: Batch) -> Self {
        let mut get = GetDriver::new(client.clone(), batch);
        while get.step().await == Step::Called {}
        Self {
            outcomes: get.targets.len(),
            reading: AbortOnDropHandle::new(client.runtime.spawn(get.read())),
        }
    }

    /// Whether every key has its result, so that completing does not wait.
    pub fn is_ready(&self) -> bool {
        self.reading.is_finished()
    }

    pub(crate) async fn complete(self) -> Vec<Outcome<Found>> {
        match self.reading.await {
            Ok(get) => get.finish(),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Outcome::all_closed(self.outcomes),
        }
    }
}

impl fmt::Debug for BatchGetState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchGetState")
            .field("keys", &self.outcomes)
            .field("is_ready", &self.is_ready())
            .finish_non_exhaustive()
    }
}

/// A batch get, from its first lookup to its outcomes.
struct GetDriver {
    core: core::Get,
    driver: Driver,
    /// Each key's buffers, which are empty while a transfer has them.
    targets: Vec<Buffers>,
    /// Each key's ranges, unless the get is of whole values.
    ranges: Vec<Result<ValueRanges>>,
    cache_fill: CacheFill,
    /// The values that keys get by a copy within this process, and how that went.
    local: BTreeMap<usize, CachedValue>,
    copied: Result<()>,
    started: Duration,
    _in_flight: InFlight,
}

#[derive(PartialEq, Eq)]
enum Step {
    Called,
    Acted,
    Finished,
}

impl GetDriver {
    fn new(client: Arc<Shared>, batch: Batch) -> Self {
        let target = |(key, buffers): (usize, &Buffers)| {
            batch.validity.clone()?;
            Ok(match batch.ranges.get(key) {
                Some(ranges) => ranges.as_ref().map_err(Error::clone)?.target(buffers),
                None => ReadTarget::Whole(buffers.total_len()),
            })
        };
        let targets = batch.buffers.iter().enumerate().map(target);
        let started = client.master.now();
        Self {
            core: core::Get::new(started, batch.keys, targets, client.config.timeout),
            driver: Driver::new(client),
            targets: batch.buffers,
            ranges: batch.ranges,
            cache_fill: CacheFill::default(),
            local: BTreeMap::new(),
            copied: Ok(()),
            started,
            _in_flight: InFlight::begin(),
        }
    }

    async fn read(mut self) -> Self {
        while self.step().await != Step::Finished {}
        self.driver.release();
        self.copy_local_values().await;
        self
    }

    async fn step(&mut self) -> Step {
        match self.core.poll_action(self.driver.now()) {
            Action::Call(call) => {
                let reply = self.driver.call(call).await;
                self.core.handle_reply(self.driver.now(), reply);
                return Step::Called;
            }
            Action::Transfer => self.start_reads().await,
            Action::Wait(until) => self.await_reads(until).await,
            Action::Renew => self.driver.renew(),
            Action::Release => self.driver.release(),
            Action::MarkUnhealthy(site, health) => self.driver.mark_unhealthy(site, health),
            Action::Finish => return Step::Finished,
        }
        Step::Acted
    }

    async fn start_reads(&mut self) {
        let client = &*self.driver.client;
        self.driver.routes = client.routes.to(self.core.sites());
        let distances = self.driver.routes.iter().map(|route| route.distance());
        let unhealthy = client.routes.unhealthy();
        let reads = self
            .core
            .poll_transfers(distances, &unhealthy, |key, object| {
                let value = (client.hot_cache.as_ref()).and_then(|it| it.get(object.version));
                let value = value.filter(|it| it.len() as u64 == object.len);
                value.map(|value| self.local.insert(key, value)).is_some()
            });
        if self.ranges.is_empty() {
            self.cache_fill.select(client, &reads).await;
        }

        let mut plan = TransferPlan::new(Operation::Read, &self.driver.routes);
        for read in reads {
            let target = &mut self.targets[read.key];
            let buffers = mem::take(self.cache_fill.buffers(read.key).unwrap_or(target));
            match offsets(&self.ranges, read.key) {
                Some(offsets) => plan.add_ranges(read, buffers, offsets),
                None => plan.add(read, buffers),
            }
        }
        self.driver.transfers = self.driver.submit(plan);
    }

    async fn await_reads(&mut self, until: Duration) {
        if let Some(results) = self.driver.wait(until).await {
            let now = self.driver.now();
            results.for_each(|key, buffers, result| {
                *self
                    .cache_fill
                    .buffers(key)
                    .unwrap_or(&mut self.targets[key]) = buffers;
                self.core.handle_transfer(now, key, result);
            });
        }
    }

    /// Fills the buffers of the keys whose values the hot cache had, or has now.
    async fn copy_local_values(&mut self) {
        let is_read = |key| {
            let found = self.core.result(key).and_then(|it| it.as_ref().ok());
            found.is_some_and(|it| it.source != Source::HotCache)
        };
        let admitted = mem::take(&mut self.cache_fill).admit(&self.driver.client, is_read);
        self.local.extend(admitted);
        let copy = |(&key, value): (&usize, &CachedValue)| LocalCopy {
            key,
            value: value.clone(),
            offsets: offsets(&self.ranges, key),
        };
        let copies: Vec<_> = self.local.iter().map(copy).collect();
        if !copies.is_empty() {
            let copied = local_copies::scatter(&mut self.targets, &copies).await;
            self.copied = copied.map_err(Error::from);
        }
    }

    fn finish(self) -> Vec<Outcome<Found>> {
        let loaded = self.core.loaded_keys() as u64;
        (self.driver.client.disk_reads).fetch_add(loaded, Ordering::Relaxed);
        let (mut hits, mut hot_hits, mut misses, mut bytes) = (0, 0, 0, 0);
        let results = self.core.into_results().zip(self.targets).enumerate();
        let outcomes = results.map(|(key, (result, buffers))| {
            let result = match &self.copied {
                Err(error) if self.local.contains_key(&key) => Err(error.clone()),
                _ => result,
            };
            misses += u64::from(matches!(result, Err(Error::NotFound)));
            if let Ok(found) = result {
                hits += 1;
                bytes += found.len as u64;
                hot_hits += u64::from(found.source == Source::HotCache);
            }
            Outcome { result, buffers }
        });
        let outcomes = outcomes.collect();
        let took = self.driver.now() - self.started;
        te_metrics::store::record_get(hits, hot_hits, misses, bytes, took);
        outcomes
    }
}

fn offsets(ranges: &[Result<ValueRanges>], key: usize) -> Option<&[usize]> {
    Some(&ranges.get(key)?.as_ref().ok()?.offsets)
}
