//! A client as `store-client` is one: tasks that share a connection, and so a link token.

mod get;
mod put;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use store_protocol::{Call, FromMaster, Hold, Reason, Reply, Welcome};

pub(crate) use self::get::Get;
pub(crate) use self::put::Put;
pub(crate) use self::workload::{Job, Purge};
use crate::engine::TransferId;
use crate::network::{ConnectionId, Frame};
use crate::world::{Input, Node, World, ms};
use crate::{Checked, Seen, Violation};

const TIMEOUT: Duration = ms(5000);
const REDIAL_PAUSE: Duration = ms(150);

/// The jobs that a client runs at once.
const LANES: usize = 2;

/// The step at which a task began.
type TaskId = u64;

#[derive(Default)]
pub(crate) struct Client {
    connection: Option<ConnectionId>,
    welcome: Option<Welcome>,
    last_call: u64,
    heard_at: Duration,
    tasks: BTreeMap<TaskId, (Task, Job)>,
    /// What its latest job came to, for the exam.
    pub(crate) succeeded: bool,
}

/// What every job needs, whatever it is.
struct Task {
    client: usize,
    id: TaskId,
    began_at: Duration,
    /// The call that awaits its answer, and its deadline.
    call: Option<(Call, Duration)>,
    /// That call's latest attempt.
    attempt: Option<Ticket>,
    /// Its guard or reservation.
    hold: Option<Ticket>,
    transfers: Vec<TransferId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Ticket {
    connection: ConnectionId,
    id: u64,
    sent_at: Duration,
}

/// What moves a job on.
#[expect(clippy::large_enum_variant, reason = "a cue is never stored")]
enum Cue {
    /// It is new, or its pause is over.
    Go,
    Answer(Ticket, Reply),
    /// Its reservation was revoked, or went with the connection.
    Lapsed,
    Ended(TransferId),
}

enum Progress {
    Busy,
    Succeeded,
    Failed,
}

#[derive(Debug)]
pub(crate) enum ClientEvent {
    Dial,
    NextJob,
    Go(TaskId),
    Renew(TaskId, u64),
    Deadline(TaskId),
}

impl Client {
    pub(crate) fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    fn find(&self, test: impl Fn(&Task) -> bool) -> Option<TaskId> {
        let mut tasks = self.tasks.values();
        tasks.find(|(task, _)| test(task)).map(|(task, _)| task.id)
    }
}

impl World {
    pub(crate) fn start_client(&mut self, at: usize) {
        self.clients[at] = Client::default();
        self.remind_client(at, Duration::ZERO, ClientEvent::Dial);
        for _ in 0..LANES {
            self.remind_client(at, Duration::ZERO, ClientEvent::NextJob);
        }
    }

    pub(crate) fn begin_job(&mut self, client: usize, job: Job) -> Checked {
        let task = Task {
            client,
            id: self.oracle.step,
            began_at: self.now,
            call: None,
            attempt: None,
            hold: None,
            transfers: Vec::new(),
        };
        let id = task.id;
        self.clients[client].tasks.insert(id, (task, job));
        self.cue(client, id, Cue::Go)
    }

    pub(crate) fn client_takes(&mut self, at: usize, input: Input) -> Checked {
        match input {
            Input::Readable(connection) => match self.receive(Node::Client(at), connection) {
                Some(Frame::Reply(message)) => return self.client_hears(at, connection, message),
                Some(_) => return self.disconnect(at),
                None => {}
            },
            Input::TransferEnded(id) => {
                self.engines.transfers[id].has_ended = true;
                if let Some(task) = self.clients[at].find(|task| task.transfers.contains(&id)) {
                    return self.cue(at, task, Cue::Ended(id));
                }
            }
            Input::Client(ClientEvent::Dial) => {
                self.clients[at].connection = self.dial(Node::Client(at));
                if self.clients[at].connection.is_none() {
                    self.remind_client(at, REDIAL_PAUSE, ClientEvent::Dial);
                }
            }
            Input::Client(ClientEvent::NextJob) if self.exam.is_some() => {}
            Input::Client(ClientEvent::NextJob) => {
                // Not at once, so that some calls go to a master that has a successor.
                if let Some(connection) = self.clients[at].connection
                    && self.sees_successor(Node::Client(at), self.network.term_of(connection))
                    && self.rng.bool()
                {
                    self.disconnect(at)?;
                }
                let job = self.draw_job();
                return self.begin_job(at, job);
            }
            Input::Client(ClientEvent::Go(task)) => return self.cue(at, task, Cue::Go),
            Input::Client(ClientEvent::Renew(task, call)) => self.renew_hold(at, task, call),
            Input::Client(ClientEvent::Deadline(task)) => return self.time_out(at, task),
            other => unreachable!("{other:?} for a client"),
        }
        Ok(())
    }

    fn client_hears(&mut self, at: usize, on: ConnectionId, message: FromMaster) -> Checked {
        let client = &mut self.clients[at];
        client.heard_at = self.now;
        if let Some(Reply::Welcome(welcome)) = message.reply {
            client.welcome = Some(welcome);
            let mut tasks = std::mem::take(&mut client.tasks);
            tasks.values_mut().for_each(|(task, _)| self.attempt(task));
            self.clients[at].tasks = tasks;
            return Ok(());
        }
        let is_answered = |it: Ticket| (it.connection, it.id) == (on, message.id);
        let Some(id) = client.find(|task| task.attempt.is_some_and(is_answered)) else {
            return Ok(());
        };
        let cue = match message.reply.expect("a known reply") {
            Reply::Refusal(refusal) => match refusal.reason() {
                Reason::NotLeader => return self.disconnect(at),
                Reason::Revoked => {
                    self.tally.count(Seen::PutRevoked);
                    Cue::Lapsed
                }
                _ => return Err(Violation::Protocol(format!("a sound call got: {refusal}"))),
            },
            reply => Cue::Answer(client.tasks[&id].0.attempt.expect("found by it"), reply),
        };
        self.cue(at, id, cue)
    }

    fn disconnect(&mut self, at: usize) -> Checked {
        let Some(connection) = self.clients[at].connection.take() else {
            return Ok(());
        };
        self.clients[at].welcome = None;
        self.close(Node::Client(at), connection);
        self.remind_client(at, REDIAL_PAUSE, ClientEvent::Dial);
        let is_ending = |task: &Task| matches!(task.call, Some((Call::PutEnd(_), _)));
        while let Some(task) = self.clients[at].find(is_ending) {
            self.cue(at, task, Cue::Lapsed)?;
        }
        Ok(())
    }

    fn time_out(&mut self, at: usize, id: TaskId) -> Checked {
        let is_due = |task: &Task| task.call.as_ref().is_some_and(|it| it.1 <= self.now);
        if self.clients[at]
            .find(|it| it.id == id && is_due(it))
            .is_none()
        {
            return Ok(());
        }
        let (mut task, _) = self.clients[at].tasks.remove(&id).expect("just found");
        self.tally.count(Seen::CallTimedOut);
        if let Some((Call::Lookup(_) | Call::AwaitLookup(_) | Call::PutStart(_), _)) = task.call {
            self.release(task.attempt.take());
        }
        self.finish(task, false);
        match self.clients[at].heard_at + TIMEOUT <= self.now {
            true => self.disconnect(at),
            false => Ok(()),
        }
    }

    fn cue(&mut self, at: usize, id: TaskId, cue: Cue) -> Checked {
        let (mut task, mut job) = self.clients[at].tasks.remove(&id).expect("a task");
        (task.call, task.attempt) = (None, None);
        if let Cue::Ended(transfer) = cue {
            task.transfers.retain(|&it| it != transfer);
        }
        match self.advance_job(&mut task, &mut job, cue)? {
            Progress::Busy => drop(self.clients[at].tasks.insert(id, (task, job))),
            Progress::Succeeded => self.finish(task, true),
            Progress::Failed => self.finish(task, false),
        }
        Ok(())
    }

    fn finish(&mut self, task: Task, succeeded: bool) {
        self.release(task.hold);
        self.clients[task.client].succeeded = succeeded;
        let pause = self.up_to(self.scenario.call_gap);
        self.remind_client(task.client, pause, ClientEvent::NextJob);
    }

    /// Makes a call, again on each new connection until the deadline.
    fn ask(&mut self, task: &mut Task, call: Call) -> Progress {
        task.call = Some((call, self.now + TIMEOUT));
        self.remind_client(task.client, TIMEOUT, ClientEvent::Deadline(task.id));
        self.attempt(task);
        Progress::Busy
    }

    fn attempt(&mut self, task: &mut Task) {
        let client = &mut self.clients[task.client];
        if let Some((call, _)) = &task.call
            && let Some(connection) = client.welcome.and(client.connection)
        {
            client.last_call += 1;
            let ticket = Ticket {
                connection,
                id: client.last_call,
                sent_at: self.now,
            };
            self.tally[Seen::CallRepeated] += u64::from(task.attempt.replace(ticket).is_some());
            self.call(connection, ticket.id, call.clone());
        }
    }

    fn pause(&mut self, task: &Task, length: Duration) -> Progress {
        self.remind_client(task.client, length, ClientEvent::Go(task.id));
        Progress::Busy
    }

    /// Takes a hold, and only then lets go of the one before.
    fn hold(&mut self, task: &mut Task, ticket: Ticket) {
        let earlier = task.hold.replace(ticket);
        self.release(earlier);
        self.schedule_renewal(task.client, task.id, ticket.id);
    }

    fn renew_hold(&mut self, at: usize, id: TaskId, call: u64) {
        if let Some((task, _)) = self.clients[at].tasks.get(&id)
            && let Some(hold) = task.hold.filter(|it| it.id == call)
            && !task.transfers.is_empty()
        {
            self.call(hold.connection, 0, Call::Renew(Hold { call }));
            self.schedule_renewal(at, id, call);
        }
    }

    fn schedule_renewal(&mut self, at: usize, task: TaskId, call: u64) {
        if let Some(welcome) = self.clients[at].welcome {
            let period = Duration::from_micros(welcome.renew_micros);
            self.remind_client(at, period, ClientEvent::Renew(task, call));
        }
    }

    fn release(&mut self, hold: Option<Ticket>) {
        if let Some(Ticket { connection, id, .. }) = hold {
            self.call(connection, 0, Call::Release(Hold { call: id }));
        }
    }

    fn remind_client(&mut self, at: usize, delay: Duration, event: ClientEvent) {
        self.tell(Node::Client(at), delay, Input::Client(event));
    }
}

fn misfit(reply: &Reply) -> Violation {
    Violation::Protocol(format!("an answer does not fit its call: {reply:?}"))
}
