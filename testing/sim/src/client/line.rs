//! A client's connection and calls, as its real [`FailureDetector`] directs them.

use std::time::Duration;

use store_client::simulation::{
    CallKind, CallTimer, DetectorAction, FailureDetector, HoldTiming, accepted,
};
use store_client::{Config, Error};
use store_protocol::limits::HANDSHAKE_TIMEOUT;
use store_protocol::{self as wire, Call, FromMaster, Reply, Welcome};

use super::{ClientEvent, Cue, TIMEOUT, Task};
use crate::network::{ConnectionId, Frame};
use crate::world::{Node, World, ms};
use crate::{Checked, Seen};

const PING_CALL: u64 = u64::MAX;

pub(super) struct Line {
    detector: FailureDetector,
    connection: Option<(ConnectionId, Welcome)>,
    dials: Vec<ConnectionId>,
    last_call: u64,
    kept_until: Duration,
}

/// A call that has no answer yet.
pub(super) struct Pending {
    call: Call,
    wait: CallTimer,
    began_at: Duration,
    /// Its latest attempt, or else whether the detector knows that it cannot be sent.
    attempt: Option<Ticket>,
    is_blocked: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub(super) connection: ConnectionId,
    id: u64,
    hold: HoldTiming,
    /// Whether the master may keep anything under its id.
    is_held: bool,
}

impl Line {
    /// Pings take many steps, so only the first client has the default's pace.
    pub(super) fn new(now: Duration, client: usize) -> Self {
        let mut config = Config::default();
        config.timeout = TIMEOUT;
        if client > 0 {
            config.exists_timeout = ms(4000);
        }
        Self {
            detector: FailureDetector::new(now, &config),
            connection: None,
            dials: Vec::new(),
            last_call: 0,
            kept_until: now,
        }
    }

    fn id(&self) -> Option<ConnectionId> {
        self.connection.as_ref().map(|(id, _)| *id)
    }
}

impl Default for Line {
    fn default() -> Self {
        Self::new(Duration::ZERO, 0)
    }
}

impl World {
    pub(super) fn ask(&mut self, task: &mut Task, call: Call) {
        self.coverage[Seen::LookupAwaited] += u64::from(matches!(call, Call::AwaitLookup(_)));
        let detector = &self.clients[task.client].line.detector;
        task.call = Some(Pending {
            wait: detector.begin(self.now, CallKind::of(&call)),
            call,
            began_at: self.now,
            attempt: None,
            is_blocked: false,
        });
    }

    /// Sends a task's call if it is due, and gives its error if it is over.
    pub(super) fn attend_call(&mut self, task: &mut Task) -> Option<Cue> {
        let (at, now) = (task.client, self.now);
        let pending = task.call.as_mut()?;
        let line = &mut self.clients[at].line;
        let is_lost = |it: &mut Ticket| Some(it.connection) != line.id();
        let was_lost = pending.attempt.take_if(is_lost).is_some();
        let is_end = matches!(pending.call, Call::PutEnd(_) | Call::Publish(_));
        let is_sent = pending.attempt.is_some();
        if is_end && !is_sent && task.hold.take().is_none_or(|mut it| is_lost(&mut it)) {
            task.call = None;
            return Some(Cue::Reply(Err(Error::Lapsed)));
        }
        self.coverage[Seen::CallRepeated] += u64::from(was_lost);
        if !is_sent && (is_end || line.detector.admits(now, &pending.wait)) {
            self.send_call(at, pending);
        } else if !is_sent && !std::mem::replace(&mut pending.is_blocked, true) {
            line.detector.handle_blocked_call(now, &pending.wait);
            line.kept_until = now;
            self.remind_client(at, Duration::ZERO, ClientEvent::Keep);
        }

        let Ok(left) = self.clients[at].line.detector.poll_wait(now, &pending.wait) else {
            let after = now - pending.began_at;
            self.coverage.count(match after < ms(100) {
                true => Seen::CallFailedAtOnce,
                false => Seen::CallTimedOut,
            });
            self.release(task.call.take().and_then(|it| it.attempt));
            return Some(Cue::Reply(Err(Error::TimedOut { after })));
        };
        self.wake_at(task, now + left);
        None
    }

    fn send_call(&mut self, at: usize, pending: &mut Pending) {
        let line = &mut self.clients[at].line;
        let (connection, welcome) = line
            .connection
            .clone()
            .expect("the detector admits no call without");
        line.last_call += 1;
        let id = line.last_call;
        pending.is_blocked = false;
        pending.attempt = Some(Ticket {
            connection,
            id,
            hold: HoldTiming::new(self.now, id, &welcome),
            is_held: matches!(
                pending.call,
                Call::Lookup(_) | Call::AwaitLookup(_) | Call::PutStart(_)
            ),
        });
        self.call(connection, id, pending.call.clone());
    }

    pub(super) fn renew_hold(&mut self, hold: Option<Ticket>) {
        if let Some(Ticket { connection, id, .. }) = hold {
            self.call(connection, 0, Call::Renew(wire::CallRef { call: id }));
        }
    }

    pub(super) fn end_sealed(&mut self, hold: Option<Ticket>) {
        if let Some(Ticket { connection, id, .. }) = hold {
            self.call(connection, 0, Call::Sealed(wire::CallRef { call: id }));
        }
    }

    pub(super) fn release(&mut self, hold: Option<Ticket>) {
        if let Some(Ticket { connection, id, .. }) = hold.filter(|it| it.is_held) {
            self.call(connection, 0, Call::Release(wire::CallRef { call: id }));
        }
    }

    pub(super) fn client_reads(&mut self, at: usize, on: ConnectionId) -> Checked {
        let is_current = self.clients[at].line.id() == Some(on);
        match self.receive(Node::Client(at), on) {
            None => Ok(()),
            Some(Frame::Reply(message)) if is_current => self.client_hears(at, on, message),
            Some(Frame::Reply(FromMaster {
                reply: Some(Reply::Welcome(welcome)),
                ..
            })) => self.welcome(at, on, welcome),
            Some(_) if is_current => self.disconnect(at),
            Some(_) => self.fail_dial(at, on),
        }
    }

    fn client_hears(&mut self, at: usize, on: ConnectionId, message: FromMaster) -> Checked {
        let client = &mut self.clients[at];
        let is_news = (client.line.detector).handle_reply(self.now, message.reply.as_ref());
        let mut tasks = client.tasks.values_mut().map(|(task, _)| task);
        let answered = tasks.find_map(|task| {
            let ticket = task.call.as_ref()?.attempt?;
            ((ticket.connection, ticket.id) == (on, message.id)).then_some((task, ticket))
        });
        if let Some((task, mut ticket)) = answered {
            let Some(reply) = accepted(message.reply).transpose() else {
                return self.disconnect(at);
            };
            ticket.is_held &= matches!(&reply, Ok(Reply::Located(it)) if !it.sites.is_empty());
            task.call = None;
            let (id, earlier) = (task.id, task.hold.replace(ticket));
            self.release(earlier);
            self.coverage[Seen::PutRevoked] += u64::from(matches!(reply, Err(Error::Lapsed)));
            let reply = reply.map(|reply| (reply, ticket.hold));
            self.cue(at, id, Some(Cue::Reply(reply)))?;
        }
        match is_news {
            true => self.attend_calls(at, |it| it.is_blocked),
            false => Ok(()),
        }
    }

    /// Not at once, so that some calls go to a master that has a successor.
    pub(super) fn follow_the_election(&mut self, at: usize) -> Checked {
        if let Some(connection) = self.clients[at].line.id()
            && self.sees_successor(Node::Client(at), self.network.term_of(connection))
            && self.rng.bool()
        {
            return self.disconnect(at);
        }
        Ok(())
    }

    fn welcome(&mut self, at: usize, on: ConnectionId, welcome: Welcome) -> Checked {
        let line = &mut self.clients[at].line;
        if !line.detector.needs_connection(self.now) {
            return self.fail_dial(at, on);
        }
        let (earlier, dials) = (line.id(), std::mem::take(&mut line.dials));
        line.detector.handle_welcome(self.now, &welcome);
        line.connection = Some((on, welcome));
        self.coverage[Seen::ConnectionReplaced] += u64::from(earlier.is_some());
        for other in dials.into_iter().chain(earlier).filter(|&it| it != on) {
            self.close(Node::Client(at), other);
        }
        self.keep_line(at)
    }

    pub(super) fn fail_dial(&mut self, at: usize, connection: ConnectionId) -> Checked {
        let line = &mut self.clients[at].line;
        let Some(nth) = line.dials.iter().position(|&it| it == connection) else {
            return Ok(());
        };
        line.dials.remove(nth);
        line.detector.handle_dial_failure(self.now, false);
        self.close(Node::Client(at), connection);
        self.keep_line(at)
    }

    fn disconnect(&mut self, at: usize) -> Checked {
        let line = &mut self.clients[at].line;
        let (connection, _) = line.connection.take().expect("a connection");
        line.detector.handle_close(self.now);
        self.close(Node::Client(at), connection);
        self.keep_line(at)
    }

    pub(super) fn keep_line_if_due(&mut self, at: usize) -> Checked {
        match self.clients[at].line.kept_until <= self.now {
            true => self.keep_line(at),
            false => Ok(()),
        }
    }

    fn keep_line(&mut self, at: usize) -> Checked {
        let until = loop {
            match self.clients[at].line.detector.poll_action(self.now) {
                DetectorAction::Dial => match self.dial(Node::Client(at)) {
                    Some(connection) => {
                        self.clients[at].line.dials.push(connection);
                        let event = ClientEvent::EndHandshake(connection);
                        self.remind_client(at, HANDSHAKE_TIMEOUT, event);
                    }
                    None => (self.clients[at].line.detector).handle_dial_failure(self.now, false),
                },
                DetectorAction::Ping(ping) => {
                    let connection = self.clients[at].line.id().expect("a connection to ping on");
                    self.call(connection, PING_CALL, Call::Ping(ping));
                }
                DetectorAction::Sleep(until) => break until,
            }
        };
        if std::mem::replace(&mut self.clients[at].line.kept_until, until) != until {
            self.remind_client(at, until - self.now, ClientEvent::Keep);
        }
        let current = self.clients[at].line.id();
        self.attend_calls(at, |it| {
            (it.attempt).is_none_or(|it| Some(it.connection) != current)
        })
    }

    fn attend_calls(&mut self, at: usize, test: impl Fn(&Pending) -> bool) -> Checked {
        let tasks = self.clients[at].find(|task| task.call.as_ref().is_some_and(&test));
        tasks.into_iter().try_for_each(|id| self.cue(at, id, None))
    }
}
