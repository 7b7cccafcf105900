//! The one path of every get.
//!
//! A get goes in rounds: a lookup, then reads under that lookup's guard. One round is the rule. A
//! key goes into another if it was still on disk, or its read failed or ended after the guard did.
//! Placement ids are never
//! reused, so a late read was good if the next lookup still names its placement.

use std::time::{Duration, Instant};
use std::{fmt, mem};

use store_protocol::limits::MAX_REPLICAS;
use store_protocol::{Call, Id, Keys, Lookup, Object, Placement, Site, Status};
use te_metrics::store::InFlight;
use tokio_util::task::AbortOnDropHandle;
use transport_core::Operation;

use crate::client::{Batch, Shared};
use crate::hot_cache::Value;
use crate::local_copies::{self, Fill};
use crate::ranges::Ranges;
use crate::routes::Distance;
use crate::session::Ticket;
use crate::transfers::{Landed, Plan, Transfers, is_local_fault, is_stall};
use crate::{Buffers, Client, Error, Found, Outcome, Result, Source};

/// Enough to try every copy of an object, and of one that replaces it meanwhile.
const MAX_READS: u32 = 2 * MAX_REPLICAS;

/// The pause before asking again about a donor that the master has not heard from lately.
const DOUBT_PAUSE: Duration = Duration::from_millis(25);

/// A batch get between its two phases. Its transfers run, and its guards are renewed and released,
/// whether or not anything is polled.
///
/// Dropping it cancels the get and frees its guards and buffers.
#[must_use = "dropping it cancels the get"]
pub struct BatchGetState {
    outcomes: usize,
    /// In a task, so that reads are judged by when they ended and not by when the caller came back.
    reading: AbortOnDropHandle<Get>,
}

/// A batch get, from its first lookup to its outcomes.
pub(crate) struct Get {
    client: Client,
    keys: Keys,
    entries: Vec<Entry>,
    round: Option<Round>,
    /// Whether the last lookup found keys that are on their way from disk.
    awaits_disk: bool,
    /// Whether its keys have been looked up, by an earlier round or by their read session.
    is_repeat: bool,
    started: Instant,
    _in_flight: InFlight,
}

/// One key of the batch.
struct Entry {
    /// Empty while a transfer has them.
    buffers: Buffers,
    /// What they are to get, if not the whole of whichever value the key has.
    ranges: Option<Ranges>,
    progress: Progress,
    /// The object as it was last read, or is being read.
    version: Id,
    len: usize,
    /// How long the guard of that read lasts, from the lookup.
    guard: Duration,
    /// The placements that could not be read.
    failed: Vec<Id>,
    /// The placement of each read that was given up for its donor's silence.
    stalled: Vec<Id>,
}

enum Progress {
    /// Has the error to give if no copy is left to try.
    Unread(Error),
    /// Found in the hot cache, and not yet copied from there.
    Cached(Value),
    /// Read, but after the guard had ended.
    Unconfirmed(Id, Found),
    Done(Result<Found>),
}

struct Round {
    guard: Ticket,
    transfers: Transfers,
}

impl BatchGetState {
    pub(crate) async fn submit(client: &Client, batch: Batch) -> Self {
        let get = Get::start(client.clone(), batch, Vec::new()).await;
        Self {
            outcomes: get.entries.len(),
            reading: AbortOnDropHandle::new(client.0.runtime.spawn(get.read())),
        }
    }

    /// Whether every key has its result, so that completing does not wait.
    pub fn is_ready(&self) -> bool {
        self.reading.is_finished()
    }

    pub(crate) async fn complete(self) -> Vec<Outcome<Found>> {
        match self.reading.await {
            Ok(get) => get.conclude(),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(_) => Outcome::all_closed(self.outcomes),
        }
    }
}

impl Get {
    /// Both phases in the caller's own task.
    pub(crate) async fn run(client: Client, batch: Batch) -> Vec<Outcome<Found>> {
        Self::run_ranged(client, batch, Vec::new()).await
    }

    /// Like [`run`](Self::run), with the ranges of each key, or why it is not to be read.
    pub(crate) async fn run_ranged(
        client: Client,
        batch: Batch,
        ranges: Vec<Result<Ranges>>,
    ) -> Vec<Outcome<Found>> {
        Self::start(client, batch, ranges)
            .await
            .read()
            .await
            .conclude()
    }

    async fn start(client: Client, batch: Batch, ranges: Vec<Result<Ranges>>) -> Self {
        let mut state = Self {
            client,
            keys: batch.keys,
            entries: batch.buffers.into_iter().map(Entry::new).collect(),
            round: None,
            awaits_disk: false,
            is_repeat: !ranges.is_empty(),
            started: Instant::now(),
            _in_flight: InFlight::begin(),
        };
        for (entry, ranges) in state.entries.iter_mut().zip(ranges) {
            match ranges {
                Ok(ranges) => entry.ranges = Some(ranges),
                Err(error) => entry.progress = Progress::Done(Err(error)),
            }
        }
        match batch.validity {
            Ok(()) => state.start_round().await,
            Err(error) => state.fail_the_rest(&error),
        }
        state
    }

    /// Goes through rounds until every key is done, or is not worth another.
    async fn read(mut self) -> Self {
        let (mut reads, mut read_at, mut open) = (0, Instant::now(), self.entries.len());
        while let Some(Round { guard, transfers }) = self.round.take() {
            let has_read = !transfers.is_empty();
            let entries = &mut self.entries;
            let land = |_: &_, landed: Landed| {
                let has_time = self.started.elapsed() < self.client.0.config.timeout;
                entries[landed.tag].land(landed, guard.age(), has_time);
            };
            guard
                .hold_during(transfers.finish(&self.client.0.routes, land))
                .await;
            self.copy_from_hot_cache().await;
            let were_open = mem::replace(
                &mut open,
                self.entries.iter().filter(|it| !it.is_done()).count(),
            );
            if open == 0 {
                break;
            }

            // Otherwise the old guard is held until there is a new one, so nothing is evicted between.
            let needs_room = self.awaits_disk && !self.entries.iter().any(Entry::is_unconfirmed);
            let _guard = (!needs_room).then_some(guard);
            if self.awaits_disk && open < were_open {
                read_at = Instant::now();
            } else if has_read {
                (reads, read_at) = (reads + 1, Instant::now());
            } else if !needs_room {
                tokio::time::sleep(DOUBT_PAUSE).await;
            }
            if reads < MAX_READS && read_at.elapsed() < self.client.0.config.timeout {
                self.start_round().await;
            }
        }
        self.offer_to_hot_cache().await;
        self
    }

    async fn copy_from_hot_cache(&mut self) {
        let fills: Vec<_> = self.entries.iter_mut().filter_map(Entry::fill).collect();
        if fills.is_empty() {
            return;
        }
        let copied = local_copies::scatter(fills).await.map_err(Error::from);
        for entry in &mut self.entries {
            if let Progress::Cached(_) = entry.progress {
                let found = entry.found(Source::HotCache);
                entry.progress = Progress::Done(copied.clone().map(|()| found));
            }
        }
    }

    async fn offer_to_hot_cache(&mut self) {
        let Some(hot_cache) = &self.client.0.hot_cache else {
            return;
        };
        let wanted = self.entries.iter_mut().filter(|entry| {
            let is_read = matches!(entry.progress, Progress::Done(Ok(found)) if found.source != Source::HotCache);
            is_read && entry.ranges.is_none() && hot_cache.wants(entry.version, entry.len)
        });
        let (versions, objects): (Vec<_>, _) = wanted
            .map(|it| (it.version, (&mut it.buffers, it.len)))
            .unzip();
        let values = local_copies::gather(objects).await.unwrap_or_default();
        for (version, bytes) in versions.into_iter().zip(values) {
            hot_cache.insert(version, bytes);
        }
    }

    /// Looks up the keys that are not done, and starts reading those that need it.
    async fn start_round(&mut self) {
        let is_open = |&at: &usize| !self.entries[at].is_done();
        let positions: Vec<_> = (0..self.entries.len()).filter(is_open).collect();
        if positions.is_empty() {
            return;
        }
        let client = &*self.client.0;
        let verb = if self.awaits_disk {
            Call::AwaitLookup
        } else {
            Call::Lookup
        };
        let lookup = Lookup {
            keys: self.keys.select(&positions),
            is_repeat: mem::replace(&mut self.is_repeat, true),
        };
        let (located, guard) = match client.master.lookup(verb, lookup).await {
            Ok(answer) => answer,
            Err(error) => return self.fail_the_rest(&error),
        };
        self.awaits_disk = located
            .objects
            .iter()
            .any(|it| it.status == Status::Loading);

        let routes = client.routes.to(&located.sites);
        let suspects = client.routes.suspects();
        let ranks = located.sites.iter().zip(&routes).map(|(site, route)| Rank {
            is_ailing: site.guard_micros == 0 || suspects.contains(&site.donor),
            distance: route.distance(),
        });
        let ranks: Vec<_> = ranks.collect();
        let mut plan = Plan::new(Operation::Read, &routes);
        for (at, object) in positions.into_iter().zip(&located.objects) {
            let entry = &mut self.entries[at];
            if !entry.settle(client, object, &located.sites)
                && let Some(placement) = entry.choose(object, &ranks, &located.sites)
            {
                let buffers = mem::take(&mut entry.buffers);
                match &entry.ranges {
                    Some(ranges) => plan.add_ranges(at, buffers, placement, &ranges.offsets),
                    None => plan.add(at, buffers, placement, entry.len),
                }
            }
        }
        let transfers = plan.launch(client, None, guard.patience());
        self.round = Some(Round { guard, transfers });
    }

    fn fail_the_rest(&mut self, error: &Error) {
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_done()) {
            entry.progress = Progress::Done(Err(error.clone()));
        }
    }

    fn conclude(self) -> Vec<Outcome<Found>> {
        let (mut hits, mut hot_hits, mut misses, mut bytes) = (0, 0, 0, 0);
        let outcomes = self.entries.into_iter().map(|entry| {
            let result = match entry.progress {
                Progress::Unread(error) => Err(error),
                Progress::Cached(_) | Progress::Unconfirmed(..) => Err(Error::Lapsed),
                Progress::Done(result) => result,
            };
            misses += u64::from(matches!(result, Err(Error::NotFound)));
            if let Ok(found) = result {
                hits += 1;
                bytes += found.len as u64;
                hot_hits += u64::from(found.source == Source::HotCache);
            }
            let buffers = entry.buffers;
            Outcome { result, buffers }
        });
        let outcomes = outcomes.collect();
        te_metrics::store::record_get(hits, hot_hits, misses, bytes, self.started.elapsed());
        outcomes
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

/// Donors are read from in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_ailing: bool,
    distance: Distance,
}

impl Entry {
    fn new(buffers: Buffers) -> Self {
        Self {
            buffers,
            ranges: None,
            progress: Progress::Unread(Error::NotFound),
            version: Id::default(),
            len: 0,
            guard: Duration::ZERO,
            failed: Vec::new(),
            stalled: Vec::new(),
        }
    }

    fn is_done(&self) -> bool {
        matches!(self.progress, Progress::Done(_))
    }

    fn is_unconfirmed(&self) -> bool {
        matches!(self.progress, Progress::Unconfirmed(..))
    }

    /// Takes a lookup's answer, and says whether that spares the key a read in this round.
    fn settle(&mut self, client: &Shared, object: &Object, sites: &[Site]) -> bool {
        // With no word from the donor, this master cannot rule out that another took over.
        let is_vouched = |placement: &Placement| sites[placement.site as usize].guard_micros > 0;
        if let Progress::Unconfirmed(read, found) = self.progress {
            if let Some(placement) = object.placements.iter().find(|it| it.id == read) {
                if is_vouched(placement) {
                    self.progress = Progress::Done(Ok(found));
                }
                return true;
            }
            self.progress = Progress::Unread(Error::Lapsed);
        }

        if object.status == Status::Loading {
            let after = client.config.timeout;
            self.progress = Progress::Unread(Error::TimedOut { after });
            return true;
        }

        self.progress = match self.fit(object) {
            Ok(len) => {
                (self.version, self.len) = (object.version, len);
                let hot_cache = client.hot_cache.as_ref();
                let hot_cache = hot_cache.filter(|_| object.placements.iter().any(is_vouched));
                let bytes = hot_cache.and_then(|cache| cache.get(object.version));
                let Some(bytes) = bytes.filter(|it| it.len() as u64 == object.len) else {
                    return false;
                };
                Progress::Cached(bytes)
            }
            Err(error) => Progress::Done(Err(error)),
        };
        true
    }

    /// What is to be copied from the hot cache, if anything.
    fn fill(&mut self) -> Option<Fill<'_>> {
        let Progress::Cached(value) = &self.progress else {
            return None;
        };
        Some(Fill {
            buffers: &mut self.buffers,
            value: value.clone(),
            offsets: self.ranges.as_ref().map(|ranges| &ranges.offsets[..]),
        })
    }

    /// How many bytes of `object` the buffers get, or why they get none.
    fn fit(&self, object: &Object) -> Result<usize> {
        if let Some(ranges) = &self.ranges {
            return ranges.fit(object, &self.buffers);
        }
        let (needed, given) = (object.len, self.buffers.total_len());
        match object.status {
            Status::Done if needed > given as u64 => Err(Error::TargetTooSmall { needed, given }),
            Status::Done => Ok(needed as usize),
            status => Err(Error::from_status(status)),
        }
    }

    /// Picks the copy to read, or fails the key if every copy has been tried.
    fn choose<'a>(
        &mut self,
        object: &'a Object,
        ranks: &[Rank],
        sites: &[Site],
    ) -> Option<&'a Placement> {
        let untried = object
            .placements
            .iter()
            .filter(|it| !self.failed.contains(&it.id));
        let stalls = |id| self.stalled.iter().filter(|&&it| it == id).count();
        let best = untried.min_by_key(|it| (stalls(it.id), ranks[it.site as usize]));
        match (best, &self.progress) {
            (Some(placement), _) => {
                // The margin covers a clock here that runs slower than the master's.
                let guard = Duration::from_micros(sites[placement.site as usize].guard_micros);
                self.guard = guard - guard / 64;
            }
            (None, Progress::Unread(error)) => self.progress = Progress::Done(Err(error.clone())),
            (None, _) => {}
        }
        best
    }

    /// Takes the end of a read, which came at most `age` after its lookup was sent. A copy
    /// whose donor fell silent stays a candidate while the get `has_time`.
    fn land(&mut self, landed: Landed, age: Duration, has_time: bool) {
        self.buffers = landed.buffers;
        self.progress = match landed
            .result
            .map(|protocol| self.found(Source::Transport(protocol)))
        {
            Ok(found) if age < self.guard => Progress::Done(Ok(found)),
            Ok(found) => Progress::Unconfirmed(landed.placement, found),
            Err(error) if is_local_fault(&error) => Progress::Done(Err(error.into())),
            Err(error) => {
                match has_time && is_stall(&error) {
                    true => self.stalled.push(landed.placement),
                    false => self.failed.push(landed.placement),
                }
                Progress::Unread(error.into())
            }
        };
    }

    fn found(&self, source: Source) -> Found {
        Found {
            len: self.len,
            source,
        }
    }
}
