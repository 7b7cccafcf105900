//! The master as the client sees it: typed calls with a deadline, over a connection that is redialled.

use std::sync::Arc;
use std::time::Duration;

use store_protocol::{
    Call, Caller, Exists, Heartbeat, Keys, Located, Lookup, Object, Remove, Reply, Report,
    ReportQuery, Site, Status, Sweep, Swept, ToMaster, Usage, UsageQuery,
};
use tokio::time::sleep;
use transfer_engine::Secret;
use transfer_engine::metadata::MasterAddress;

use crate::core::answers::{described, done, statuses};
use crate::core::{Need, Wait, parts};
use crate::line::Line;
use crate::session::{Session, Ticket};
use crate::{Config, Error, Result};

/// Keeps a master that hangs up on every call from making this client spin.
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// The time until the next heartbeat of a client that has no connection.
const IDLE_HEARTBEAT_PAUSE: Duration = Duration::from_secs(1);

/// How often a walk starts again before it fails.
const MAX_RESTARTS: u32 = 8;

/// A place in a walk through the master's index.
pub(crate) struct Walk {
    sweep: Sweep,
    next: Option<u32>,
    /// The call that gave `next`.
    last: Option<Ticket>,
    restarts_left: u32,
}

impl Walk {
    pub(crate) fn new(sweep: Sweep) -> Self {
        Self {
            sweep,
            next: Some(0),
            last: None,
            restarts_left: MAX_RESTARTS,
        }
    }
}

pub(crate) struct Master {
    line: Line,
}

impl Master {
    pub(crate) async fn connect(
        address: &str,
        secret: Option<Secret>,
        caller: Caller,
        config: &Config,
    ) -> Result<Self> {
        let address = address.parse().map_err(Error::InvalidAddress)?;
        let line = Line::open(address, secret, caller, config);
        line.session(&line.begin(Need::Contact)).await?;
        Ok(Self { line })
    }

    pub(crate) fn address(&self) -> &MasterAddress {
        self.line.address()
    }

    /// The time since the client's start.
    pub(crate) fn now(&self) -> Duration {
        self.line.now()
    }

    /// Makes the `call` for each part of the batch in turn, and has `read` give that many results.
    /// The error of a call is also that of all later keys, so that an outage is waited for once.
    pub(crate) async fn per_key<T: Clone>(
        &self,
        keys: &Keys,
        call: impl Fn(Keys) -> Call,
        read: impl Fn(Reply, usize) -> Result<Vec<Result<T>>>,
    ) -> Vec<Result<T>> {
        let mut results = Vec::with_capacity(keys.len());
        for part in parts::of(keys) {
            let count = part.len();
            let answer = self.call(call(part)).await;
            match answer.and_then(|(reply, _)| read(reply, count)) {
                Ok(more) => results.extend(more),
                Err(error) => {
                    results.resize(keys.len(), Err(error));
                    break;
                }
            }
        }
        results
    }

    /// [`per_key`](Self::per_key) for a call that is answered with statuses.
    pub(crate) async fn per_status<T: Clone>(
        &self,
        keys: &Keys,
        call: impl Fn(Keys) -> Call,
        read: impl Fn(Status) -> Result<T>,
    ) -> Vec<Result<T>> {
        let read_all = |reply, count| Ok(statuses(reply, count)?.into_iter().map(&read).collect());
        self.per_key(keys, call, read_all).await
    }

    pub(crate) async fn leading_hits(&self, keys: Keys) -> Result<usize> {
        let mut total = 0;
        for keys in parts::of(&keys) {
            let count = keys.len();
            let hits = match self.call(Call::LeadingHits(Exists { keys })).await?.0 {
                Reply::Statuses(hits) if hits.statuses.len() <= count => hits.statuses.len(),
                _ => return Err(Error::misfit_answer()),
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
        self.per_key(&keys, call, read_all).await
    }

    /// The next stretch of `walk`, or `None` after the last.
    pub(crate) async fn sweep(&self, walk: &mut Walk) -> Result<Option<Swept>> {
        let Some(from) = walk.next else {
            return Ok(None);
        };
        let (reply, ticket) = self
            .call(Call::Sweep(Sweep {
                from,
                ..walk.sweep.clone()
            }))
            .await?;
        let swept = match reply {
            Reply::Swept(swept) if swept.next.is_none_or(|next| next > from) => swept,
            _ => return Err(Error::misfit_answer()),
        };
        // Another connection may lead to another master, whose index is in another order.
        let has_moved = |last: &Ticket| !last.shares_connection_with(&ticket);
        if from > 0 && walk.last.as_ref().is_some_and(has_moved) {
            walk.restarts_left =
                (walk.restarts_left.checked_sub(1)).ok_or_else(|| self.line.unreachable())?;
            walk.next = Some(0);
        } else {
            walk.next = swept.next;
        }
        walk.last = Some(ticket);
        Ok(Some(swept))
    }

    pub(crate) async fn remove(&self, keys: &Keys, force: bool) -> Vec<Result<()>> {
        let call = |keys| Call::Remove(Remove { keys, force });
        self.per_status(keys, call, done).await
    }

    /// Ends a put. A reservation lives and dies with its connection.
    pub(crate) async fn end_put(&self, reservation: Ticket, end: Call) -> Result<(Reply, Ticket)> {
        let (session, wait) = (reservation.into_session(), self.line.begin(Need::of(&end)));
        let answer = self
            .attempt(&session, &wait, &mut ToMaster::new(0, end))
            .await?;
        answer.ok_or(Error::Lapsed)
    }

    pub(crate) async fn usage(&self) -> Result<Usage> {
        match self.call(Call::Usage(UsageQuery {})).await?.0 {
            Reply::Usage(usage) => Ok(usage),
            _ => Err(Error::misfit_answer()),
        }
    }

    pub(crate) async fn report(&self) -> Result<Report> {
        match self.call(Call::Report(ReportQuery {})).await?.0 {
            Reply::Report(report) => Ok(*report),
            _ => Err(Error::misfit_answer()),
        }
    }

    /// Sends a heartbeat, if there is a connection. Returns the time until the next.
    pub(crate) fn beat(&self, heartbeat: impl FnOnce() -> Heartbeat) -> Duration {
        let session = self.line.current();
        session.map_or(IDLE_HEARTBEAT_PAUSE, |session| session.beat(heartbeat()))
    }

    /// Makes a call, again on a new connection if need be, for as long as the link lets it wait.
    pub(crate) async fn call(&self, call: Call) -> Result<(Reply, Ticket)> {
        let wait = self.line.begin(Need::of(&call));
        let mut message = ToMaster::new(0, call);
        loop {
            let session = self.line.session(&wait).await?;
            if let Some(answer) = self.attempt(&session, &wait, &mut message).await? {
                return Ok(answer);
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Gives `None` if the connection ends first.
    async fn attempt(
        &self,
        session: &Arc<Session>,
        wait: &Wait,
        message: &mut ToMaster,
    ) -> Result<Option<(Reply, Ticket)>> {
        tokio::select! {
            biased;
            answer = session.call(self.now(), message) => answer,
            error = self.line.expiry(wait) => Err(error),
        }
    }
}
