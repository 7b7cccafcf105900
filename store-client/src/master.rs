//! The master as the client sees it: typed calls with a deadline, over a connection that is redialled.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use store_protocol::{
    Call, Caller, Exists, Heartbeat, Id, Keys, Located, Lookup, Object, Placement, PutEnd,
    PutStart, Remove, Reply, Report, ReportQuery, Site, Status, Sweep, Swept, ToMaster, Usage,
    UsageQuery,
};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use transfer_engine::Secret;
use transfer_engine::metadata::MasterAddress;

use crate::session::{DialError, Session, Ticket};
use crate::{Error, Result};

const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// The pause between the attempts of a client that no call is waiting on.
const IDLE_REDIAL_PAUSE: Duration = Duration::from_secs(1);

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
    address: MasterAddress,
    secret: Option<Secret>,
    caller: Caller,
    timeout: Duration,
    runtime: Handle,
    /// The latest connection, or why the latest attempt at one failed.
    link: Mutex<Result<Arc<Session>, String>>,
    /// Held by the one call that dials on behalf of all.
    dialling: tokio::sync::Mutex<()>,
}

impl Master {
    pub(crate) async fn connect(
        address: &str,
        secret: Option<Secret>,
        caller: Caller,
        deadline: Duration,
    ) -> Result<Self> {
        let master = Self {
            address: address.parse().map_err(Error::InvalidAddress)?,
            secret,
            caller,
            timeout: deadline,
            runtime: Handle::current(),
            link: Mutex::new(Err("it did not answer".into())),
            dialling: tokio::sync::Mutex::default(),
        };
        let session = timeout(deadline, master.session()).await;
        session.unwrap_or_else(|_| Err(master.unreachable()))?;
        Ok(master)
    }

    pub(crate) fn address(&self) -> &MasterAddress {
        &self.address
    }

    /// An exists or a probe, according to `verb`.
    pub(crate) async fn exists(&self, verb: fn(Exists) -> Call, keys: Keys) -> Result<Vec<Status>> {
        let count = count(&keys)?;
        statuses(self.call(verb(Exists { keys })).await?.0, count)
    }

    pub(crate) async fn leading_hits(&self, keys: Keys) -> Result<usize> {
        let count = count(&keys)?;
        match self.call(Call::LeadingHits(Exists { keys })).await?.0 {
            Reply::Statuses(hits) if hits.statuses.len() <= count => Ok(hits.statuses.len()),
            _ => Err(Error::misfit_answer()),
        }
    }

    /// Leases the keys, and gives what `read` makes of each that has a value.
    pub(crate) async fn stat<T: Clone>(
        &self,
        keys: Keys,
        read: impl Fn(&Object, &[Site]) -> T,
    ) -> Vec<Result<T>> {
        let asked = keys.len();
        let answer = async {
            let count = count(&keys)?;
            described(self.call(Call::Stat(Lookup::of(keys))).await?.0, count)
        };
        let Located { objects, sites, .. } = match answer.await {
            Ok(located) => located,
            Err(error) => return vec![Err(error); asked],
        };
        let results = objects.iter().map(|object| match object.status {
            Status::Done => Ok(read(object, &sites)),
            status => Err(Error::from_status(status)),
        });
        results.collect()
    }

    /// The next stretch of `walk`, or `None` after the last.
    pub(crate) async fn sweep(&self, walk: &mut Walk) -> Result<Option<Swept>> {
        let Some(from) = walk.next else {
            return Ok(None);
        };
        let (reply, ticket) = self.call(Call::Sweep(Sweep { from, ..walk.sweep })).await?;
        let swept = match reply {
            Reply::Swept(swept) if swept.next.is_none_or(|next| next > from) => swept,
            _ => return Err(Error::misfit_answer()),
        };
        // Another connection may lead to another master, whose index is in another order.
        let has_moved = |last: &Ticket| !last.shares_connection_with(&ticket);
        if from > 0 && walk.last.as_ref().is_some_and(has_moved) {
            walk.restarts_left =
                (walk.restarts_left.checked_sub(1)).ok_or_else(|| self.unreachable())?;
            walk.next = Some(0);
        } else {
            walk.next = swept.next;
        }
        walk.last = Some(ticket);
        Ok(Some(swept))
    }

    pub(crate) async fn remove(&self, keys: Keys, force: bool) -> Result<Vec<Status>> {
        let count = count(&keys)?;
        statuses(
            self.call(Call::Remove(Remove { keys, force })).await?.0,
            count,
        )
    }

    /// A lookup that waits for a disk or one that does not, according to `verb`.
    pub(crate) async fn lookup(
        &self,
        verb: fn(Lookup) -> Call,
        lookup: Lookup,
    ) -> Result<(Located, Ticket)> {
        let count = count(&lookup.keys)?;
        let (reply, guard) = self.call(verb(lookup)).await?;
        Ok((located(reply, count)?, guard))
    }

    pub(crate) async fn start_put(&self, start: PutStart) -> Result<(Located, Ticket)> {
        let count = count(&start.keys)?;
        let (reply, reservation) = self.call(Call::PutStart(start)).await?;
        Ok((located(reply, count)?, reservation))
    }

    /// Ends a put of `count` keys. A reservation lives and dies with its connection.
    pub(crate) async fn end_put(
        &self,
        reservation: Ticket,
        failed: Vec<Id>,
        count: usize,
    ) -> Result<Vec<Status>> {
        let (session, put) = reservation.into_parts();
        let mut message = ToMaster::new(0, Call::PutEnd(PutEnd { put, failed }));
        let answer = timeout(self.timeout, session.call(&mut message)).await;
        let answer = answer.map_err(|_| self.timed_out())??;
        statuses(answer.ok_or(Error::Lapsed)?.0, count)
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

    /// Sends a heartbeat, after one attempt to connect if need be. Returns the time until the next.
    pub(crate) async fn beat(&self, heartbeat: impl FnOnce() -> Heartbeat) -> Duration {
        let session = match self.dialling.try_lock() {
            Ok(_dialling) => self.open_or_dial().await.ok(),
            Err(_) => self.open_session(),
        };
        session.map_or(IDLE_REDIAL_PAUSE, |session| session.beat(heartbeat()))
    }

    /// Makes a call, again on a new connection if need be, until the deadline.
    async fn call(&self, call: Call) -> Result<(Reply, Ticket)> {
        let mut message = ToMaster::new(0, call);
        let mut asked = None;
        let attempts = async {
            loop {
                let session = self.session().await?;
                asked = Some((session.answers(), session.clone()));
                let mut answer = pin!(session.call(&mut message));
                let answer = match timeout(self.timeout / 2, &mut answer).await {
                    Ok(answer) => answer,
                    // A master that only makes this call wait must not pass for a dead one.
                    Err(_) => {
                        session.ping();
                        answer.await
                    }
                };
                if let Some(answer) = answer? {
                    return Ok(answer);
                }
                asked = None;
                sleep(REDIAL_PAUSE).await;
            }
        };
        if let Ok(answer) = timeout(self.timeout, attempts).await {
            return answer;
        }
        let (answers_before, session) = asked.ok_or_else(|| self.unreachable())?;
        // A host that lost power closes nothing, so silence has to count as the end.
        if session.answers() == answers_before {
            session.close();
        }
        Err(self.timed_out())
    }

    /// The open connection. Dials until there is one, unless what answers is no master for us.
    async fn session(&self) -> Result<Arc<Session>> {
        if let Some(session) = self.open_session() {
            return Ok(session);
        }
        let _dialling = self.dialling.lock().await;
        loop {
            match self.open_or_dial().await {
                Ok(session) => return Ok(session),
                Err(error) if error.is_permanent() => return Err(self.unreachable()),
                Err(_) => sleep(REDIAL_PAUSE).await,
            }
        }
    }

    /// For the holder of `dialling`.
    async fn open_or_dial(&self) -> Result<Arc<Session>, DialError> {
        if let Some(session) = self.open_session() {
            return Ok(session);
        }
        let (secret, caller) = (self.secret.as_ref(), self.caller.clone());
        let dialled = Session::dial(&self.address, secret, caller, &self.runtime).await;
        let dialled = dialled.map(Arc::new);
        *self.link.lock() = dialled.as_ref().cloned().map_err(ToString::to_string);
        dialled
    }

    fn open_session(&self) -> Option<Arc<Session>> {
        let link = self.link.lock();
        link.as_ref().ok().filter(|it| it.is_open()).cloned()
    }

    fn unreachable(&self) -> Error {
        let reason = self.link.lock().as_ref().err().cloned();
        Error::MasterUnreachable {
            address: self.address.to_string(),
            reason: reason.unwrap_or_else(|| "the connection was lost".into()),
        }
    }

    fn timed_out(&self) -> Error {
        Error::TimedOut {
            after: self.timeout,
        }
    }
}

fn count(keys: &Keys) -> Result<usize> {
    let count = keys.fit_one_call().then(|| keys.len());
    count.ok_or(Error::BatchTooLarge)
}

fn statuses(reply: Reply, count: usize) -> Result<Vec<Status>> {
    match reply {
        Reply::Statuses(it) if it.statuses.len() == count => {
            Ok(it.statuses.into_iter().map(Status::from_wire).collect())
        }
        _ => Err(Error::misfit_answer()),
    }
}

/// Checks what the rest of the client relies on: each placement has a site, and room for its object.
fn located(reply: Reply, count: usize) -> Result<Located> {
    checked(reply, count, |object, placement| {
        let room = placement.extents.iter().try_fold(0_u64, |room, extent| {
            extent.addr.checked_add(extent.len)?;
            room.checked_add(extent.len)
        });
        room >= Some(object.len)
    })
}

/// Like [`located`], for placements that are not to be read, and may be on disk.
fn described(reply: Reply, count: usize) -> Result<Located> {
    checked(reply, count, |_, _| true)
}

fn checked(
    reply: Reply,
    count: usize,
    test: impl Fn(&Object, &Placement) -> bool,
) -> Result<Located> {
    let Reply::Located(located) = reply else {
        return Err(Error::misfit_answer());
    };
    let is_sound = |object: &Object, placement: &Placement| {
        (placement.site as usize) < located.sites.len() && test(object, placement)
    };
    let mut objects = located.objects.iter();
    let fits = objects.len() == count
        && objects.all(|object| object.placements.iter().all(|it| is_sound(object, it)));
    fits.then_some(located).ok_or_else(Error::misfit_answer)
}
