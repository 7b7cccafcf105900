//! Reading objects in ranges: in one call, or over several that stay on one version.

use std::{fmt, mem};

use hashbrown::HashMap;
use parking_lot::Mutex;
use store_protocol::{Id, Object};
use te_metrics::store::InFlight;
use transport_core::Buffer;

use crate::batch::{Batch, ValueRanges};
use crate::driver::get;
use crate::error::MAX_SESSION_KEYS;
use crate::{Buffers, Client, Error, Found, Outcome, Result};

impl Client {
    /// Leases each key's value and notes its version, for reads of its ranges.
    pub async fn begin_reads(&self, keys: &[impl AsRef<[u8]>]) -> ReadSession {
        let mut session = ReadSession::new(self);
        session.results = session.add_up_to(keys, usize::MAX).await;
        session
    }

    /// Reads ranges of values in one batch, and leases the values. A range is a key, an offset in
    /// its value and the buffer to fill from there, and has its own outcome.
    ///
    /// The ranges of a key all come from one value. One that ends past it fails alone, as
    /// [`Error::InvalidRange`]. Dropping this future cancels the get and frees its guards and buffers.
    pub async fn get_ranges<K: AsRef<[u8]>>(
        &self,
        ranges: impl IntoIterator<Item = (K, usize, Buffer)>,
    ) -> Vec<Outcome<()>> {
        let (mut reads, mut outcomes) = KeyRanges::by_key(ranges);
        // Only a lookup tells a value's length. A key goes again without the ranges past that.
        while !reads.is_empty() {
            let keys: Vec<_> = reads.iter().map(|it| it.key.clone()).collect();
            let (targets, ranges): (Vec<_>, _) = reads
                .iter()
                .map(|it| it.take_buffers(&mut outcomes))
                .unzip();
            let mut batch = Batch::new(&keys, targets);
            batch.ranges = ranges;
            let got = get::run(self.0.clone(), batch).await;
            let settle = |(read, got): (KeyRanges, _)| read.settle(got, &mut outcomes);
            reads = reads.into_iter().zip(got).filter_map(settle).collect();
        }
        outcomes
    }
}

/// The ranges of one key in [`Client::get_ranges`].
struct KeyRanges {
    key: Box<[u8]>,
    /// The position of each in the call, and its offset in the value.
    ranges: Vec<(usize, usize)>,
}

impl KeyRanges {
    /// Also gives the outcomes, which hold the buffers between gets.
    fn by_key<K: AsRef<[u8]>>(
        ranges: impl IntoIterator<Item = (K, usize, Buffer)>,
    ) -> (Vec<Self>, Vec<Outcome<()>>) {
        let (mut reads, mut outcomes) = (Vec::new(), Vec::new());
        let mut positions = HashMap::<Vec<u8>, _>::new();
        for (at, (key, offset, buffer)) in ranges.into_iter().enumerate() {
            let nth = *positions.entry_ref(key.as_ref()).or_insert(reads.len());
            if nth == reads.len() {
                let (key, ranges) = (key.as_ref().into(), Vec::new());
                reads.push(Self { key, ranges });
            }
            reads[nth].ranges.push((at, offset));
            let (result, buffers) = (Ok(()), buffer.into());
            outcomes.push(Outcome { result, buffers });
        }
        (reads, outcomes)
    }

    fn take_buffers(&self, outcomes: &mut [Outcome<()>]) -> (Buffers, Result<ValueRanges>) {
        let take = |&(at, _): &(usize, _)| mem::take(&mut outcomes[at].buffers);
        let ranges = ValueRanges {
            version: None,
            offsets: self.ranges.iter().map(|&(_, offset)| offset).collect(),
        };
        (self.ranges.iter().flat_map(take).collect(), Ok(ranges))
    }

    /// Gives each range its buffer and its result, and returns those that have yet to be read.
    fn settle(mut self, got: Outcome<Found>, outcomes: &mut [Outcome<()>]) -> Option<Self> {
        let mut buffers = got.buffers.into_iter();
        self.ranges.retain(|&(at, offset)| {
            let buffers: Buffers = buffers.next().into_iter().collect();
            let len = buffers.total_len();
            let fits = matches!(got.result, Err(Error::InvalidRange { object_len })
                if offset.saturating_add(len) as u64 <= object_len);
            let result = match &got.result {
                Err(error) if !fits => Err(error.clone()),
                _ => Ok(()),
            };
            outcomes[at] = Outcome { result, buffers };
            fits && len > 0
        });
        (!self.ranges.is_empty()).then_some(self)
    }
}

/// The values that some keys had at [`Client::begin_reads`], to be read in ranges.
///
/// Every byte that it gives for a key belongs to that one value. It holds nothing but leases, which
/// each read renews, so it needs no ending and may be kept for any time.
pub struct ReadSession {
    client: Client,
    results: Vec<Result<usize>>,
    versions: Mutex<HashMap<Box<[u8]>, Id>>,
}

impl ReadSession {
    /// A session with no keys yet.
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            results: Vec::new(),
            versions: Mutex::default(),
        }
    }

    /// Ties each of `keys` to the value that it has now, or to none, and gives that value's length.
    /// A session takes further keys until it has about a million.
    pub async fn add(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<usize>> {
        self.add_up_to(keys, MAX_SESSION_KEYS).await
    }

    /// Ends the session for `keys`.
    pub fn remove(&self, keys: &[impl AsRef<[u8]>]) {
        let mut versions = self.versions.lock();
        (keys.iter()).for_each(|key| _ = versions.remove(key.as_ref()));
    }

    async fn add_up_to(&self, keys: &[impl AsRef<[u8]>], limit: usize) -> Vec<Result<usize>> {
        let _in_flight = InFlight::begin();
        let describe = |it: &Object, _: &_| (it.version, it.len as usize);
        let found = (self.client.0.master.stat(keys.iter().collect(), describe)).await;
        let mut versions = self.versions.lock();
        let note = |(key, found): (&[u8], Result<_>)| {
            versions.remove(key);
            let (version, len) = found?;
            if versions.len() >= limit {
                return Err(Error::SessionFull);
            }
            versions.insert(key.into(), version);
            Ok(len)
        };
        keys.iter()
            .map(AsRef::as_ref)
            .zip(found)
            .map(note)
            .collect()
    }

    /// The length of each key's value, in the order that the session was begun with.
    pub fn results(&self) -> &[Result<usize>] {
        &self.results
    }

    /// Reads any of the session's keys. Each has a list of buffers, and each buffer is filled with
    /// the bytes of the value from the offset beside it on.
    ///
    /// A key fails as [`Error::VersionGone`] once the session's value is no longer its value.
    /// Dropping this future cancels the read and frees its guards and buffers.
    pub async fn batch_read(
        &self,
        keys: &[impl AsRef<[u8]>],
        targets: impl IntoIterator<Item: IntoIterator<Item = (Buffer, usize)>>,
    ) -> Vec<Outcome<Found>> {
        get::run(self.client.0.clone(), self.batch(keys, targets)).await
    }

    fn batch(
        &self,
        keys: &[impl AsRef<[u8]>],
        targets: impl IntoIterator<Item: IntoIterator<Item = (Buffer, usize)>>,
    ) -> Batch {
        let split = targets.into_iter().map(|pieces| pieces.into_iter().unzip());
        let (buffers, offsets): (Vec<Vec<Buffer>>, Vec<Vec<usize>>) = split.unzip();
        let mut batch = Batch::new(keys, buffers);
        let versions = self.versions.lock();
        let ranges = keys.iter().zip(offsets).map(|(key, offsets)| {
            batch.validity.clone()?;
            let &version = versions.get(key.as_ref()).ok_or(Error::NotInSession)?;
            let version = Some(version);
            Ok(ValueRanges { version, offsets })
        });
        batch.ranges = ranges.collect();
        batch
    }
}

impl fmt::Debug for ReadSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadSession")
            .field("keys", &self.results.len())
            .finish_non_exhaustive()
    }
}
