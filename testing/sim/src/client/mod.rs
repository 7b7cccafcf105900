//! The sockets and timers around the real client's core. Its tasks share a connection, and so a
//! link token.

mod get;
mod line;
mod put;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use store_client::Error;
use store_client::simulation::{Action, HoldTiming, Transfer, UnhealthyDonors};
use store_protocol::{Id, Reply, Site};

pub(crate) use self::get::Get;
use self::line::{Line, Pending, Ticket};
pub(crate) use self::put::Put;
pub(crate) use self::workload::{Job, Purge};
use crate::engine::{Byte, Motion, TransferId, places};
use crate::network::ConnectionId;
use crate::world::{Input, Node, World, ms};
use crate::{Checked, Violation};

const TIMEOUT: Duration = ms(5000);

/// How often a suspect is asked whether it is back.
const RECHECK: Duration = ms(2000);

/// The jobs that a client runs at once.
const LANES: usize = 2;

/// The step at which a task began.
type TaskId = u64;

#[derive(Default)]
pub(crate) struct Client {
    line: Line,
    tasks: BTreeMap<TaskId, (Task, Job)>,
    unhealthy: UnhealthyDonors,
    /// By version. Only some clients have one.
    hot_cache: Option<BTreeMap<Id, Vec<Byte>>>,
    /// What its latest job came to, for the exam.
    pub(crate) succeeded: bool,
}

/// What every job needs, whatever it is.
#[derive(Default)]
struct Task {
    client: usize,
    id: TaskId,
    /// The call that awaits its answer.
    call: Option<Pending>,
    /// The latest call that was answered, and so its guard or reservation.
    hold: Option<Ticket>,
    /// The position of each transfer's key.
    transfers: BTreeMap<TransferId, usize>,
    wakes_at: Duration,
}

/// What moves a job on.
enum Cue {
    /// It is new, or its pause is over.
    Go,
    Reply(Result<(Reply, HoldTiming), Error>),
    Ended(TransferId, usize),
}

enum Progress {
    Busy,
    Succeeded,
    Failed,
}

#[derive(Debug)]
pub(crate) enum ClientEvent {
    NextJob,
    Wake(TaskId),
    Keep,
    EndHandshake(ConnectionId),
    /// A suspect's id and number.
    Recheck(u64, usize),
}

impl Client {
    pub(crate) fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    fn find(&self, test: impl Fn(&Task) -> bool) -> Vec<TaskId> {
        let tasks = self.tasks.values().map(|(task, _)| task);
        tasks.filter(|it| test(it)).map(|it| it.id).collect()
    }
}

impl World {
    pub(crate) fn start_client(&mut self, at: usize) {
        self.clients[at] = Client {
            line: Line::new(self.now, at),
            hot_cache: (at == 1).then(BTreeMap::new),
            ..Client::default()
        };
        self.remind_client(at, Duration::ZERO, ClientEvent::Keep);
        for _ in 0..LANES {
            self.remind_client(at, Duration::ZERO, ClientEvent::NextJob);
        }
    }

    pub(crate) fn begin_job(&mut self, client: usize, job: Job) -> Checked {
        let id = self.oracle.step;
        let task = Task {
            client,
            id,
            ..Task::default()
        };
        self.clients[client].tasks.insert(id, (task, job));
        self.cue(client, id, Some(Cue::Go))
    }

    pub(crate) fn client_takes(&mut self, at: usize, input: Input) -> Checked {
        match input {
            Input::Readable(connection) => return self.client_reads(at, connection),
            Input::TransferEnded(id) => {
                self.engines.transfers[id].has_ended = true;
                let mut tasks = self.clients[at].tasks.values_mut();
                if let Some((task, key)) =
                    tasks.find_map(|(task, _)| Some((task.id, task.transfers.remove(&id)?)))
                {
                    return self.cue(at, task, Some(Cue::Ended(id, key)));
                }
            }
            Input::Client(ClientEvent::NextJob) if self.exam.is_some() => {}
            Input::Client(ClientEvent::NextJob) => {
                self.follow_the_election(at)?;
                let job = self.draw_job();
                return self.begin_job(at, job);
            }
            Input::Client(ClientEvent::Wake(id)) => {
                if let Some((task, _)) = self.clients[at].tasks.get(&id)
                    && task.wakes_at <= self.now
                {
                    return self.cue(at, id, task.call.is_none().then_some(Cue::Go));
                }
            }
            Input::Client(ClientEvent::Keep) => return self.keep_line_if_due(at),
            Input::Client(ClientEvent::EndHandshake(connection)) => {
                return self.fail_dial(at, connection);
            }
            Input::Client(ClientEvent::Recheck(donor, engine)) => {
                let node = Node::Donor(engine);
                match (self.stalled_for(node) + self.cut_for(Node::Client(at), node)).is_zero() {
                    true => _ = self.clients[at].unhealthy.remove(&donor),
                    false => self.remind_client(at, RECHECK, ClientEvent::Recheck(donor, engine)),
                }
            }
            other => unreachable!("{other:?} for a client"),
        }
        Ok(())
    }

    /// Moves a task on as far as it goes: by `cue`, or else by what has become of its call.
    fn cue(&mut self, at: usize, id: TaskId, mut cue: Option<Cue>) -> Checked {
        let Some((mut task, mut job)) = self.clients[at].tasks.remove(&id) else {
            return Ok(());
        };
        while let Some(cue) = cue.take().or_else(|| self.attend_call(&mut task)) {
            let progress = self.advance_job(&mut task, &mut job, cue)?;
            if !matches!(progress, Progress::Busy) {
                self.release(task.hold);
                self.clients[at].succeeded = matches!(progress, Progress::Succeeded);
                let pause = self.up_to(self.scenario.call_gap);
                self.remind_client(at, pause, ClientEvent::NextJob);
                return Ok(());
            }
        }
        self.clients[at].tasks.insert(id, (task, job));
        Ok(())
    }

    /// Carries out an action that is the same for gets and puts. Returns whether the job now waits.
    fn act(&mut self, task: &mut Task, action: Action, sites: &[Site]) -> bool {
        let waits = matches!(action, Action::Call(_) | Action::Wait(_));
        match action {
            Action::Call(call) => self.ask(task, call),
            Action::Wait(until) => self.wake_at(task, until),
            Action::Renew => self.renew_hold(task.hold),
            Action::Release => self.release(task.hold.take()),
            Action::MarkUnhealthy(site, health) => {
                let (donor, engine) = (sites[site].donor, engine_of(&sites[site]));
                let unhealthy = &mut self.clients[task.client].unhealthy;
                let earlier = unhealthy.get(&donor).copied();
                unhealthy.insert(donor, earlier.unwrap_or(health).max(health));
                if earlier.is_none() {
                    self.remind_client(task.client, RECHECK, ClientEvent::Recheck(donor, engine));
                }
            }
            Action::Transfer | Action::Finish => unreachable!("the job does these itself"),
        }
        waits
    }

    fn start_transfer(
        &mut self,
        task: &mut Task,
        it: Transfer<'_>,
        sites: &[Site],
        motion: Motion,
    ) {
        let (owner, site) = (
            Node::Client(task.client),
            &sites[it.placement.site as usize],
        );
        let places = places(&it.placement.extents, it.object.len);
        let id = self.launch(owner, site, it.placement.id, places, motion);
        task.transfers.insert(id, it.key);
    }

    fn wake_at(&mut self, task: &mut Task, at: Duration) {
        if std::mem::replace(&mut task.wakes_at, at) != at {
            self.remind_client(task.client, at - self.now, ClientEvent::Wake(task.id));
        }
    }

    fn remind_client(&mut self, at: usize, delay: Duration, event: ClientEvent) {
        self.tell(Node::Client(at), delay, Input::Client(event));
    }
}

fn engine_of(site: &Site) -> usize {
    site.name.parse().expect("a donor is named by its number")
}

/// No sound call is turned down, and no master's answer is senseless.
fn check_error(error: &Error) -> Checked {
    match error {
        Error::Refused { .. } => Err(Violation::Protocol(error.to_string())),
        _ => Ok(()),
    }
}
