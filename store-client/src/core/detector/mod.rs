//! Whether the master is there: when to ping and dial it, and how long a call waits.
//!
//! An outage begins when the connection ends, a ping is sent or the master says that it is
//! rebuilding its index. It ends with the next word from a master whose index is ready, so a sound
//! master's last one round trip. Calls wait by its age and not by their own, so it is waited for once.

#[cfg(test)]
mod tests;

use std::time::Duration;

use store_protocol::{Call, Ping, Readiness, Reply, Welcome, micros};

use crate::Config;

/// How long a call waits for the master to show that an old outage is over. It takes that long only
/// to fail where nothing answers, not even with a refusal. Where refusals have been coming within
/// this time, the first answer that does not may be a welcome, and is given a ping's interval.
const GRACE_PERIOD: Duration = Duration::from_millis(50);

const SHORTEST_PING_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_PING_INTERVAL: Duration = Duration::from_secs(1);

/// The pause between dials while a call is waiting, and where success is unlikely.
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The state of a client's connection to the master.
#[derive(Debug)]
pub struct FailureDetector {
    timeout: Duration,
    /// The age of an outage at which an [urgent](CallKind::Urgent) call fails.
    urgent_timeout: Duration,
    ping_interval: Duration,
    clock: RunningClock,

    is_connected: bool,
    is_rebuilding: bool,
    /// Since when, on the running clock, nothing has been heard, and since when nothing has been
    /// heard from a master that was ready.
    silent_since: Option<Duration>,
    out_since: Option<Duration>,
    /// Counts the signs that the outage goes on, and whether the last one says that it will.
    failures: u64,
    is_permanent: bool,
    /// Since when, on the running clock, a dial or a ping has had neither success nor a swift failure.
    asked_since: Option<Duration>,

    pinged_at: Duration,
    dials: usize,
    dialled_at: Option<Duration>,
    /// Whether a call has come that could not be sent, and until when such calls may be waiting.
    is_check_due: bool,
    wanted_until: Duration,
}

/// What a [`FailureDetector`] needs done.
#[derive(Debug)]
pub enum DetectorAction {
    /// Dial the master, beside any connection or other dials. The first to succeed replaces them.
    Dial,
    /// Send this call.
    Ping(Ping),
    /// Poll again at this time, or after a close, a dial's end, or a call that cannot be sent.
    Sleep(Duration),
}

/// What a call needs of the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    /// That it is there.
    Contact,
    /// Its index.
    Index,
    /// Its index, and soon, since a server's scheduler is waiting.
    Urgent,
}

/// One call's wait for the master.
#[derive(Clone, Copy, Debug)]
pub struct CallTimer {
    pub(crate) kind: CallKind,
    began: Duration,
    failures: u64,
}

/// Why a call waits no longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// There is no connection.
    Disconnected,
    /// The master says nothing.
    Silent,
    /// The master is rebuilding its index.
    Rebuilding,
    /// The master is there, but has not answered this call.
    Unanswered,
}

impl CallKind {
    /// That of `call`.
    pub fn of(call: &Call) -> Self {
        match call {
            Call::Exists(_) | Call::Probe(_) | Call::LeadingHits(_) => Self::Urgent,
            Call::Usage(_) => Self::Contact,
            _ => Self::Index,
        }
    }
}

impl FailureDetector {
    /// A detector that has yet to dial.
    pub fn new(now: Duration, config: &Config) -> Self {
        let limit = config.exists_timeout.min(config.timeout);
        let ping_interval = (limit / 4).clamp(SHORTEST_PING_INTERVAL, LONGEST_PING_INTERVAL);
        Self {
            timeout: config.timeout,
            // A master may freeze a whole interval before the next ping, and timers are late.
            urgent_timeout: limit.saturating_sub(ping_interval * 7 / 5),
            ping_interval,
            clock: RunningClock::new(now),
            is_connected: false,
            is_rebuilding: false,
            silent_since: Some(now),
            out_since: None,
            failures: 0,
            is_permanent: false,
            asked_since: None,
            pinged_at: now,
            dials: 0,
            dialled_at: None,
            is_check_due: false,
            wanted_until: now,
        }
    }

    /// What to do next. Whatever time passes beyond a [`DetectorAction::Sleep`] counts as a
    /// pause of this process, in which the master's word could not be heard.
    pub fn poll_action(&mut self, now: Duration) -> DetectorAction {
        self.clock.wake(now);
        let (dial_at, ping_at) = (self.next_dial(now), self.next_ping(now));
        self.is_check_due = false;
        if dial_at.min(ping_at) <= now {
            self.asked_since.get_or_insert(self.clock.read(now));
        }
        if dial_at <= now {
            (self.dials, self.dialled_at) = (self.dials + 1, Some(now));
            return DetectorAction::Dial;
        }
        if ping_at <= now {
            self.pinged_at = now;
            self.begin_silence(now);
            let interval_micros = micros(self.ping_interval);
            return DetectorAction::Ping(Ping { interval_micros });
        }
        let until = dial_at.min(ping_at).min(now + LONGEST_PAUSE);
        self.clock.sleep(until);
        DetectorAction::Sleep(until)
    }

    /// Whether a dial that succeeds is to be used. If not, it counts as failed: the connection has
    /// spoken again, and replacing it would repeat the calls that the master is carrying out.
    pub fn needs_connection(&self, now: Duration) -> bool {
        let is_long = |since| self.clock.read(now) - since >= self.urgent_timeout.max(GRACE_PERIOD);
        !self.is_connected || self.silent_since.is_some_and(is_long)
    }

    /// Takes the dial that succeeded. The others have been given up.
    pub fn handle_welcome(&mut self, now: Duration, welcome: &Welcome) {
        (self.is_connected, self.is_permanent, self.dials) = (true, false, 0);
        self.handle_readiness(now, welcome.is_rebuilding);
        // The first ping tells the master to keep this client informed.
        self.is_check_due = true;
    }

    /// Takes a dial that failed, and whether the next would end the same way.
    pub fn handle_dial_failure(&mut self, now: Duration, is_permanent: bool) {
        self.dials -= 1;
        if !self.is_connected {
            self.handle_failure(now);
            self.is_permanent = is_permanent;
        }
    }

    /// Takes the end of the connection.
    pub fn handle_close(&mut self, now: Duration) {
        self.is_connected = false;
        self.begin_silence(now);
    }

    /// Takes a frame from the master, or `None` for a part of one. Returns whether that is news to
    /// the calls that could not be sent.
    pub fn handle_reply(&mut self, now: Duration, reply: Option<&Reply>) -> bool {
        let is_news = self.out_since.is_some();
        match reply {
            Some(Reply::Pong(pong)) if pong.readiness() != Readiness::Busy => {
                self.handle_readiness(now, pong.readiness() == Readiness::Rebuilding);
            }
            Some(Reply::Statuses(_) | Reply::Located(_)) => self.handle_readiness(now, false),
            _ if self.is_rebuilding => self.silent_since = None,
            _ => self.handle_readiness(now, false),
        }
        is_news
    }

    /// Begins a call's wait.
    pub fn begin(&self, now: Duration, kind: CallKind) -> CallTimer {
        CallTimer {
            kind,
            began: self.clock.read(now),
            failures: self.failures,
        }
    }

    /// Whether a call may be sent. In an old outage none is, lest the master find a heap of calls
    /// that were given up.
    pub fn admits(&self, now: Duration, timer: &CallTimer) -> bool {
        let is_old = |end| end <= self.clock.read(now);
        self.is_connected && !self.outage_deadline(timer).is_some_and(is_old)
    }

    /// Takes a call that cannot be sent, for which the master is tried at once.
    pub fn handle_blocked_call(&mut self, now: Duration, timer: &CallTimer) {
        self.is_check_due = true;
        self.asked_since.get_or_insert(self.clock.read(now));
        let left = self.poll_wait(now, timer).unwrap_or_default();
        self.wanted_until = self.wanted_until.max(now.saturating_add(left));
    }

    /// How much longer a call waits before it asks again, or why it is to fail.
    pub fn poll_wait(&self, now: Duration, timer: &CallTimer) -> Result<Duration, Expiry> {
        let now = self.clock.read(now);
        let has_seen_failure = self.failures > timer.failures;
        let deadline = timer.began.saturating_add(self.timeout);
        let (end, expiry) = match self.outage_deadline(timer) {
            Some(_) if has_seen_failure && self.is_permanent => (now, self.outage()),
            Some(end) if has_seen_failure => (end, self.outage()),
            Some(end) => (end.max(self.end_of_grace_period(timer)), self.outage()),
            // An outage that began now would end the call no sooner.
            None => {
                let outage_timeout = self.outage_timeout(timer).max(SHORTEST_PING_INTERVAL);
                (now.saturating_add(outage_timeout), Expiry::Unanswered)
            }
        };
        match end.min(deadline).saturating_sub(now) {
            // The outage may be no more than a ping on its way.
            Duration::ZERO if now < end && expiry == Expiry::Silent => Err(Expiry::Unanswered),
            Duration::ZERO => Err(expiry),
            left => Ok(left),
        }
    }

    fn outage(&self) -> Expiry {
        match (self.is_connected, self.is_rebuilding) {
            (false, _) => Expiry::Disconnected,
            (true, false) => Expiry::Silent,
            (true, true) => Expiry::Rebuilding,
        }
    }

    fn outage_timeout(&self, timer: &CallTimer) -> Duration {
        match timer.kind {
            CallKind::Urgent => self.urgent_timeout,
            CallKind::Contact | CallKind::Index => self.timeout,
        }
    }

    /// When the outage, if there is one, is too old for a call.
    fn outage_deadline(&self, timer: &CallTimer) -> Option<Duration> {
        let since = match timer.kind {
            CallKind::Contact => self.silent_since,
            CallKind::Index | CallKind::Urgent => self.out_since,
        };
        Some(since?.saturating_add(self.outage_timeout(timer)))
    }

    fn end_of_grace_period(&self, timer: &CallTimer) -> Duration {
        let answer_due = self.asked_since.map(|since| since + self.ping_interval);
        (timer.began + GRACE_PERIOD).max(answer_due.unwrap_or_default())
    }

    fn begin_silence(&mut self, now: Duration) {
        self.silent_since.get_or_insert(self.clock.read(now));
        self.out_since.get_or_insert(self.clock.read(now));
    }

    fn handle_readiness(&mut self, now: Duration, is_rebuilding: bool) {
        (self.is_rebuilding, self.silent_since) = (is_rebuilding, None);
        if is_rebuilding {
            self.out_since.get_or_insert(self.clock.read(now));
            self.handle_failure(now);
        } else {
            (self.out_since, self.asked_since) = (None, None);
        }
    }

    fn handle_failure(&mut self, now: Duration) {
        self.failures += 1;
        let asked_at = self.pinged_at.max(self.dialled_at.unwrap_or_default());
        if now - asked_at < GRACE_PERIOD {
            self.asked_since = None;
        }
    }

    fn next_ping(&self, now: Duration) -> Duration {
        match (self.is_connected, self.is_check_due) {
            (false, _) => Duration::MAX,
            (true, true) => now,
            (true, false) => self.pinged_at + self.ping_interval,
        }
    }

    /// A host that lost power closes nothing, and TCP is slow to notice that a path is back. So a
    /// silent connection, or a silent dial, gets a fresh dial beside it.
    fn next_dial(&self, now: Duration) -> Duration {
        let is_hanging = self.is_connected || self.dials > 0;
        let pause = match (is_hanging, self.is_check_due) {
            _ if !self.needs_connection(now) => Duration::MAX,
            (true, true) => self.ping_interval.max(REDIAL_PAUSE),
            (true, false) if self.dials > 0 => Duration::MAX,
            (false, true) => return now,
            (false, false) if now < self.wanted_until => REDIAL_PAUSE,
            (false, false) if !self.is_permanent => self.ping_interval.max(REDIAL_PAUSE),
            (_, false) => LONGEST_PAUSE,
        };
        self.dialled_at.map_or(now, |at| at.saturating_add(pause))
    }
}

/// A clock that stands still while this process does not run, or its runtime does not.
#[derive(Debug)]
struct RunningClock {
    /// When the detector is next to be polled.
    due_at: Duration,
    paused: Duration,
}

impl RunningClock {
    fn new(now: Duration) -> Self {
        Self {
            due_at: now,
            paused: Duration::ZERO,
        }
    }

    fn read(&self, now: Duration) -> Duration {
        now.min(self.due_at) - self.paused
    }

    fn wake(&mut self, now: Duration) {
        self.paused += now.saturating_sub(self.due_at);
        self.due_at = now;
    }

    fn sleep(&mut self, until: Duration) {
        self.due_at = until;
    }
}
