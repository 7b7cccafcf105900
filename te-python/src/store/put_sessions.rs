//! Ranged writes. Mooncake starts and ends them by key, so this notes each key's session.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use store_client::{Error, PutSession, Result};
use tokio::task::spawn_blocking;

use super::{
    arguments::{Keys, PutSettings, check_count},
    codes::{PerKey, invalid},
    connection::Call,
};

#[derive(Debug, Default)]
pub(super) struct PutSessions(Mutex<HashMap<Box<[u8]>, Slot>>);

/// Locked by a write, and emptied by the session's end.
type Slot = Arc<Mutex<Option<PutSession>>>;

impl PutSessions {
    fn of(&self, key: &[u8]) -> Option<Slot> {
        self.0.lock().get(key).cloned()
    }

    /// Takes the session of each of `keys` that has one, once the write to it has ended.
    fn take<'a>(&self, keys: &'a Keys) -> (Vec<&'a [u8]>, Vec<PutSession>) {
        let take = |key| {
            let slot = self.0.lock().remove(key)?;
            Some((key, slot.lock().take()?))
        };
        keys.to_vec().into_iter().filter_map(take).unzip()
    }

    /// Zero for each key that had a session.
    pub(super) fn revoke(&self, keys: &Keys) -> Vec<Result<i64>> {
        let revoked = self.take(keys).0;
        results_of(keys, revoked.into_iter().map(|key| (key, Ok(0))))
    }
}

/// Zero for each key that now has a session.
pub(super) async fn start(
    call: Call,
    keys: Keys,
    sizes: Vec<usize>,
    how: PutSettings,
) -> PerKey<i64> {
    check_count(keys.len(), [sizes.len()])?;
    how.check(keys.len())?;
    let values: Vec<_> = keys.to_vec().into_iter().zip(sizes).collect();
    let options = how.options(&call, 0..keys.len());
    let begun = call.client().begin_puts(&values, &options).await;

    let (mut open, mut started) = (call.connection.put_sessions.0.lock(), HashSet::new());
    let note = |((key, _), session): ((&'_ [u8], _), Result<_>)| {
        let session = session?;
        if started.contains(key) {
            return Err(Error::Exists);
        } else if open.contains_key(key) {
            return Err(invalid("the key is in a put session already"));
        }
        started.insert(Box::<[u8]>::from(key));
        open.insert(key.into(), Arc::new(Mutex::new(Some(session))));
        Ok(0)
    };
    Ok(values.into_iter().zip(begun).map(note).collect())
}

/// The bytes written for each key.
pub(super) async fn write(
    call: Call,
    keys: Keys,
    addrs: Vec<Vec<u64>>,
    sizes: Vec<Vec<usize>>,
    offsets: Vec<Vec<usize>>,
) -> PerKey<i64> {
    check_count(keys.len(), [addrs.len(), sizes.len(), offsets.len()])?;
    let lend = |at: usize| {
        let slot = call.connection.put_sessions.of(keys.get(at));
        let (addrs, sizes, offsets) = (&addrs[at], &sizes[at], &offsets[at]);
        if addrs.len() != sizes.len() || addrs.len() != offsets.len() {
            return Err(invalid("each address needs one size and one offset"));
        }
        let ranges = addrs.iter().zip(sizes).zip(offsets);
        let ranges = ranges.map(|((&addr, &len), &offset)| Ok((call.buffer(addr, len)?, offset)));
        Ok((
            slot.ok_or_else(no_session)?,
            ranges.collect::<Result<Vec<_>>>()?,
        ))
    };
    let writes: Vec<_> = (0..keys.len()).map(lend).collect();
    let copy = move || {
        let results = writes.into_iter().map(|write| {
            let (slot, ranges) = write?;
            (slot.lock().as_mut().ok_or_else(no_session)?).write(&ranges)?;
            Ok(ranges.iter().map(|(buffer, _)| buffer.len() as i64).sum())
        });
        results.collect()
    };
    spawn_blocking(copy).await.or(Err(Error::Closed))
}

/// Zero for each key that is stored.
pub(super) async fn end(call: Call, keys: Keys) -> PerKey<i64> {
    let (ended, sessions) = call.connection.put_sessions.take(&keys);
    let stored = call.client().end_puts(sessions).await;
    let codes = stored.into_iter().map(|result| result.map(|_| 0));
    Ok(results_of(&keys, ended.into_iter().zip(codes)))
}

/// Gives each of `keys` the result of its session, however often the key is named.
fn results_of<'a>(
    keys: &Keys,
    sessions: impl Iterator<Item = (&'a [u8], Result<i64>)>,
) -> Vec<Result<i64>> {
    let results: HashMap<_, _> = sessions.collect();
    let result = |at| (results.get(keys.get(at)).cloned()).unwrap_or_else(|| Err(no_session()));
    (0..keys.len()).map(result).collect()
}

fn no_session() -> Error {
    invalid("the key is in no put session; call batch_put_session_start")
}
