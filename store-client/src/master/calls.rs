//! The calls on keys that need no transfer, each with the check of its reply.

use store_protocol::{
    Call, Exists, Keys, Located, Lookup, Object, Remove, Reply, Site, Status, Sweep, Swept,
};

use super::connection::CallHandle;
use super::connector::MasterClient;
use crate::core::parts;
use crate::core::replies::{described, done, statuses};
use crate::{Error, Result};

/// How often a sweep starts again before it fails.
const MAX_RESTARTS: u32 = 8;

/// A place in a sweep of the master's index.
pub(crate) struct SweepCursor {
    sweep: Sweep,
    next: Option<u32>,
    /// The call that gave `next`.
    last: Option<CallHandle>,
    restarts_left: u32,
}

impl SweepCursor {
    pub(crate) fn new(sweep: Sweep) -> Self {
        Self {
            sweep,
            next: Some(0),
            last: None,
            restarts_left: MAX_RESTARTS,
        }
    }
}

impl MasterClient {
    /// Makes the `call` for each part of the batch in turn, and has `read` give that many results.
    /// The error of a call is also that of all later keys, so that an outage is waited for once.
    async fn per_key<T: Clone>(
        &self,
        keys: Keys,
        call: impl Fn(Keys) -> Call,
        read: impl Fn(Reply, usize) -> Result<Vec<Result<T>>>,
    ) -> Vec<Result<T>> {
        let total = keys.len();
        let mut results = Vec::with_capacity(total);
        for part in parts::of(keys) {
            let count = part.len();
            let answer = self.call(call(part)).await;
            match answer.and_then(|(reply, _)| read(reply, count)) {
                Ok(more) => results.extend(more),
                Err(error) => {
                    results.resize(total, Err(error));
                    break;
                }
            }
        }
        results
    }

    /// [`per_key`](Self::per_key) for a call that is answered with statuses.
    pub(crate) async fn per_status<T: Clone>(
        &self,
        keys: Keys,
        call: impl Fn(Keys) -> Call,
        read: impl Fn(Status) -> Result<T>,
    ) -> Vec<Result<T>> {
        let read_all = |reply, count| Ok(statuses(reply, count)?.into_iter().map(&read).collect());
        self.per_key(keys, call, read_all).await
    }

    pub(crate) async fn leading_hits(&self, keys: Keys) -> Result<usize> {
        let mut total = 0;
        for keys in parts::of(keys) {
            let count = keys.len();
            let hits = match self.call(Call::LeadingHits(Exists { keys })).await?.0 {
                Reply::Statuses(hits) if hits.statuses.len() <= count => hits.statuses.len(),
                _ => return Err(Error::unexpected_reply()),
            };
            total += hits;
            if hits < count {
                break;
            }
        }
        Ok(total)
    }

    /// Leases the keys, and gives what `read` makes of each that has a value.
    pub(crate) async fn stat<T: Clone>(
        &self,
        keys: Keys,
        read: impl Fn(&Object, &[Site]) -> T,
    ) -> Vec<Result<T>> {
        let read_all = |reply, count| {
            let Located { objects, sites, .. } = described(reply, count)?;
            let results = objects.iter().map(|object| match object.status {
                Status::Done => Ok(read(object, &sites)),
                status => Err(Error::from_status(status)),
            });
            Ok(results.collect())
        };
        let call = |keys| Call::Stat(Lookup::of(keys));
        self.per_key(keys, call, read_all).await
    }

    /// The next page of the sweep, or `None` after the last.
    pub(crate) async fn sweep(&self, cursor: &mut SweepCursor) -> Result<Option<Swept>> {
        let Some(from) = cursor.next else {
            return Ok(None);
        };
        let mut sweep = cursor.sweep.clone();
        sweep.from = from;
        let (reply, handle) = self.call(Call::Sweep(sweep)).await?;
        let swept = match reply {
            Reply::Swept(swept) if swept.next.is_none_or(|next| next > from) => swept,
            _ => return Err(Error::unexpected_reply()),
        };
        // Another connection may lead to another master, whose index is in another order.
        let has_moved = |last: &CallHandle| !last.shares_connection_with(&handle);
        if from > 0 && cursor.last.as_ref().is_some_and(has_moved) {
            cursor.restarts_left =
                (cursor.restarts_left.checked_sub(1)).ok_or_else(|| self.unreachable())?;
            cursor.next = Some(0);
        } else {
            cursor.next = swept.next;
        }
        cursor.last = Some(handle);
        Ok(Some(swept))
    }

    pub(crate) async fn remove(&self, keys: Keys, force: bool) -> Vec<Result<()>> {
        let call = |keys| Call::Remove(Remove { keys, force });
        self.per_status(keys, call, done).await
    }
}
