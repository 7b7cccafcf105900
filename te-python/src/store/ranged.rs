//! Ranged reads. Mooncake starts and ends their sessions by key, so this notes each key's session.

use std::{collections::HashMap, sync::Arc};

use futures::future::join_all;
use parking_lot::Mutex;
use store_client::{Error, ReadSession, Result};
use transfer_engine::Buffer;

use super::{
    arguments::{Keys, Ranges, check_count, check_shape},
    codes::{PerKey, invalid},
    connection::Call,
};

/// The most keys that may be started and not ended.
const MAX_OPEN_KEYS: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Sessions(Mutex<HashMap<Box<[u8]>, Arc<ReadSession>>>);

impl Sessions {
    pub(super) fn end(&self, keys: &Keys) {
        let mut sessions = self.0.lock();
        (0..keys.len()).for_each(|at| drop(sessions.remove(keys.get(at))));
    }

    fn start(&self, keys: &Keys, session: &Arc<ReadSession>) -> Vec<Result<i64>> {
        let mut sessions = self.0.lock();
        let note = |(at, found): (usize, &Result<usize>)| {
            sessions.remove(keys.get(at));
            found.clone()?;
            if sessions.len() >= MAX_OPEN_KEYS {
                return Err(invalid(format!(
                    "{MAX_OPEN_KEYS} keys are in a session; end some with batch_get_session_end"
                )));
            }
            sessions.insert(keys.get(at).into(), session.clone());
            Ok(0)
        };
        session.results().iter().enumerate().map(note).collect()
    }

    fn of(&self, key: &[u8]) -> Result<Arc<ReadSession>> {
        let session = self.0.lock().get(key).cloned();
        session.ok_or_else(|| invalid("the key is in no session; call batch_get_session_start"))
    }
}

/// The size of each range that was read. A key is named once for each of its ranges.
pub(super) async fn get(call: Call, keys: Keys, ranges: Vec<(u64, usize, usize)>) -> PerKey<i64> {
    check_count(keys.len(), [ranges.len()])?;
    let (mut results, mut reads) = (Vec::new(), Vec::new());
    for (at, (addr, len, offset)) in ranges.into_iter().enumerate() {
        let buffer = call.buffer(addr, len);
        let read = buffer.map(|buffer| reads.push((keys.get(at), offset, buffer)));
        results.push(read.map(|()| len as i64));
    }
    let outcomes = call.client().get_ranges(reads).await;
    for (result, outcome) in results.iter_mut().filter(|it| it.is_ok()).zip(outcomes) {
        if let Err(error) = outcome.result {
            *result = Err(error);
        }
    }
    Ok(results)
}

/// Zero for each key that has a value.
pub(super) async fn start(call: Call, keys: Keys) -> PerKey<i64> {
    let session = Arc::new(call.client().begin_reads(&keys.to_vec()).await);
    Ok(call.connection.sessions.start(&keys, &session))
}

/// The bytes read for each key.
pub(super) async fn read(
    call: Call,
    keys: Keys,
    addrs: Vec<Vec<u64>>,
    sizes: Vec<Vec<usize>>,
    offsets: Vec<Vec<usize>>,
) -> PerKey<i64> {
    check_count(keys.len(), [offsets.len()])?;
    check_shape(&addrs, &offsets)?;
    let ranges = Ranges::Many(addrs, sizes);
    ranges.check(keys.len())?;

    let mut results = vec![Err(Error::NotInSession); keys.len()];
    let mut reads = HashMap::new();
    for (at, offsets) in offsets.into_iter().enumerate() {
        let pieces = ranges.of(at).zip(offsets).filter(|&((_, len), _)| len > 0);
        let pieces = pieces.map(|((addr, len), offset)| Ok((call.buffer(addr, len)?, offset)));
        let session = call.connection.sessions.of(keys.get(at));
        match session.and_then(|session| Ok((session, pieces.collect::<Result<_>>()?))) {
            Ok((session, pieces)) => {
                let read = reads.entry(Arc::as_ptr(&session).addr());
                let read = read.or_insert_with(|| Read::new(session));
                read.positions.push(at);
                read.targets.push(pieces);
            }
            Err(error) => results[at] = Err(error),
        }
    }
    let reads = join_all(reads.into_values().map(|read| read.run(&keys))).await;
    for (at, result) in reads.into_iter().flatten() {
        results[at] = result;
    }
    Ok(results)
}

/// The keys of one call that were started together.
struct Read {
    session: Arc<ReadSession>,
    positions: Vec<usize>,
    targets: Vec<Vec<(Buffer, usize)>>,
}

impl Read {
    fn new(session: Arc<ReadSession>) -> Self {
        Self {
            session,
            positions: Vec::new(),
            targets: Vec::new(),
        }
    }

    async fn run(self, keys: &Keys) -> Vec<(usize, Result<i64>)> {
        let keys: Vec<_> = self.positions.iter().map(|&at| keys.get(at)).collect();
        let outcomes = self.session.batch_read(&keys, self.targets).await;
        let lens = (outcomes.into_iter()).map(|it| it.result.map(|found| found.len as i64));
        self.positions.into_iter().zip(lens).collect()
    }
}
