//! Ordered connections to masters, and the partitions that hold them up.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use store_protocol::{Call, FromMaster, Hello, Reply, ToMaster};

use crate::Seen;
use crate::election::Term;
use crate::world::{Input, Node, World};

pub(crate) type ConnectionId = usize;

#[derive(Default)]
pub(crate) struct Network {
    connections: Vec<Connection>,
    /// Until when nothing passes between two nodes.
    cuts: BTreeMap<(Node, Node), Duration>,
}

struct Connection {
    term: Term,
    /// The caller's, then the master's.
    ends: [End; 2],
    is_broken: bool,
}

struct End {
    node: Node,
    is_open: bool,
    inbox: VecDeque<Frame>,
    last_arrival: Duration,
}

#[derive(Clone, Debug)]
pub(crate) enum Frame {
    Call(ToMaster),
    Reply(FromMaster),
    End,
}

impl Network {
    pub(crate) fn term_of(&self, connection: ConnectionId) -> Term {
        self.connections[connection].term
    }

    pub(crate) fn cut(&mut self, a: Node, b: Node, until: Duration) {
        self.cuts.insert((a.min(b), a.max(b)), until);
    }

    pub(crate) fn mend_all(&mut self) {
        self.cuts.clear();
    }

    /// Whether the end of some put is on its way, perhaps from a writer that is long dead.
    pub(crate) fn carries_a_put(&self) -> bool {
        let ends = self.connections.iter().flat_map(|it| &it.ends);
        let mut frames = ends.filter(|end| end.is_open).flat_map(|end| &end.inbox);
        let is_end = |it: &ToMaster| matches!(it.call, Some(Call::PutEnd(_) | Call::Publish(_)));
        frames.any(|it| matches!(it, Frame::Call(it) if is_end(it)))
    }

    /// The connections that `node` takes to be open.
    pub(crate) fn open_at(&self, node: Node) -> Vec<ConnectionId> {
        let is_open = |&id: &ConnectionId| {
            let mut ends = self.connections[id].ends.iter();
            ends.any(|end| end.node == node && end.is_open)
        };
        (0..self.connections.len()).filter(is_open).collect()
    }
}

impl Frame {
    /// A donor's stream survives a gap only where a later frame shows it or makes up for it.
    fn may_be_lost(&self) -> bool {
        match self {
            Self::Call(ToMaster { call, .. }) => match call {
                Some(Call::Ack(ack)) => ack.page.is_none(),
                Some(Call::Join(_) | Call::Fetched(_)) => false,
                _ => true,
            },
            Self::Reply(it) => !matches!(it.reply, Some(Reply::Welcome(_) | Reply::Joined(_))),
            Self::End => false,
        }
    }

    fn may_be_repeated(&self) -> bool {
        match self {
            Self::Call(it) => matches!(
                it.call,
                Some(Call::Renew(_) | Call::Release(_) | Call::Sealed(_) | Call::Fetched(_))
            ),
            Self::Reply(it) => !matches!(it.reply, Some(Reply::Welcome(_))),
            Self::End => false,
        }
    }
}

fn side_of(node: Node) -> usize {
    usize::from(matches!(node, Node::Master(_)))
}

impl World {
    /// How much longer two nodes are cut off from each other.
    pub(crate) fn cut_for(&self, a: Node, b: Node) -> Duration {
        let until = self.network.cuts.get(&(a.min(b), a.max(b)));
        until.map_or(Duration::ZERO, |until| until.saturating_sub(self.now))
    }

    /// Connects to the master that `node` takes for the leader, if that one listens.
    pub(crate) fn dial(&mut self, node: Node) -> Option<ConnectionId> {
        let (master, term) = self.resolve(node)?;
        let end = |node| End {
            node,
            is_open: true,
            inbox: VecDeque::new(),
            last_arrival: Duration::ZERO,
        };
        self.network.connections.push(Connection {
            term,
            ends: [end(node), end(Node::Master(master))],
            is_broken: false,
        });
        let id = self.network.connections.len() - 1;
        let caller = self.scenario.caller(node);
        self.call(
            id,
            0,
            Call::Hello(Hello {
                caller,
                ..Hello::default()
            }),
        );
        Some(id)
    }

    pub(crate) fn call(&mut self, connection: ConnectionId, id: u64, call: Call) {
        self.send(connection, 1, Frame::Call(ToMaster::new(id, call)));
    }

    pub(crate) fn reply(&mut self, connection: ConnectionId, message: FromMaster) {
        self.send(connection, 0, Frame::Reply(message));
    }

    fn send(&mut self, id: ConnectionId, to: usize, frame: Frame) {
        let connection = &self.network.connections[id];
        if connection.is_broken || !connection.ends.iter().all(|end| end.is_open) {
            return;
        }
        let mut delay = self.latency();
        if self.mishap(2) {
            match self.rng.u8(..6) {
                0 if frame.may_be_lost() => return self.coverage.count(Seen::FrameLost),
                1 if frame.may_be_repeated() => {
                    self.coverage.count(Seen::FrameRepeated);
                    self.post(id, to, delay, frame.clone());
                }
                2 => return self.sever(id),
                _ => delay = self.a_while(),
            }
        }
        self.post(id, to, delay, frame);
    }

    fn post(&mut self, id: ConnectionId, to: usize, delay: Duration, frame: Frame) {
        let end = &mut self.network.connections[id].ends[to];
        if end.is_open {
            end.inbox.push_back(frame);
            end.last_arrival = end.last_arrival.max(self.now + delay);
            let (node, delay) = (end.node, end.last_arrival - self.now);
            self.tell(node, delay, Input::Readable(id));
        }
    }

    pub(crate) fn receive(&mut self, node: Node, id: ConnectionId) -> Option<Frame> {
        let [caller, master] = &self.network.connections[id].ends;
        let cut_for = self.cut_for(caller.node, master.node);
        if !cut_for.is_zero() {
            let delay = cut_for + self.latency();
            self.tell(node, delay, Input::Readable(id));
            return None;
        }
        let end = &mut self.network.connections[id].ends[side_of(node)];
        let frame = end.inbox.pop_front().filter(|_| end.is_open)?;
        end.is_open = !matches!(frame, Frame::End);
        self.trace(format_args!("{node:?} reads on {id}: {frame:?}"));
        Some(frame)
    }

    pub(crate) fn close(&mut self, node: Node, id: ConnectionId) {
        let connection = &mut self.network.connections[id];
        let was_open = std::mem::take(&mut connection.ends[side_of(node)].is_open);
        if was_open && !connection.is_broken {
            let delay = self.latency();
            self.post(id, 1 - side_of(node), delay, Frame::End);
        }
    }

    /// Loses the last frames on their way in each direction. Each end notices in its own time.
    pub(crate) fn sever(&mut self, id: ConnectionId) {
        if std::mem::replace(&mut self.network.connections[id].is_broken, true) {
            return;
        }
        self.trace(format_args!("connection {id} breaks"));
        self.coverage.count(Seen::ConnectionBroken);
        for side in 0..2 {
            let inbox = &mut self.network.connections[id].ends[side].inbox;
            inbox.truncate(self.rng.usize(..=inbox.len()));
            let delay = self.a_while();
            self.post(id, side, delay, Frame::End);
        }
    }
}
