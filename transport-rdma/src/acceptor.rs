//! The passive side of the handshake, and the queue pairs that peers hold on this node.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;
use transport_core::{Fence, InjectedFault, LinkToken, provider::FencedTokens};

use crate::{
    endpoint::{Address, Endpoint},
    nic::Nic,
    node::Node,
    wire::{self, Extension, Message},
};

/// All its methods block.
///
/// A connection stays in the table until its queue pairs are destroyed. So whoever finds it gone
/// knows that nothing can land through it any more, which is what a fence promises.
#[derive(Debug, Default)]
pub(crate) struct Acceptor(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    connections: HashMap<Key, Connection>,
    queue_pairs: usize,
    /// Those among them that their peers can do without.
    extra_queue_pairs: usize,
    fenced: FencedTokens,
    last_keepalive: u64,
    is_closed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Key {
    Kvferry(u64),
    /// Mooncake has one connection for each pair of NIC paths.
    Mooncake(String, String),
}

#[derive(Debug)]
struct Connection {
    endpoint: SharedEndpoint,
    /// What was injected on its path when it was made.
    fault: Option<InjectedFault>,
    token: Option<LinkToken>,
    is_extra: bool,
    peer_queue_pairs: Vec<u32>,
    reply: Message,
    keepalive: Keepalive,
}

/// Destroying can take seconds, so it holds this lock and not the table's.
type SharedEndpoint = Arc<Mutex<Option<Endpoint>>>;

#[derive(Clone, Copy, Debug)]
enum Keepalive {
    /// The peer may not have read our reply yet.
    TooEarly,
    Due,
    Sent(u64, Instant),
}

enum Refusal {
    Fenced,
    Extra,
    Other(String),
}

impl<T: ToString> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self::Other(reason.to_string())
    }
}

impl Acceptor {
    pub(crate) fn answer(&self, node: &Node, request: Value) -> Value {
        let request = Message::decode(request);
        let is_kvferry = request.as_ref().is_ok_and(|r| r.kvferry.is_some());
        let mut reply = Message {
            kvferry: is_kvferry.then(|| Extension {
                incarnation: Some(node.identity.incarnation),
                ..Extension::default()
            }),
            ..Message::default()
        };
        let served = request.map_err(Refusal::from);
        match served.and_then(|request| self.serve(node, request, reply.clone())) {
            Ok(served) => reply = served,
            Err(Refusal::Other(reason)) => reply.reply_msg = reason,
            Err(Refusal::Extra) => {
                reply.reply_msg = "there is no room for an extra connection".into();
                reply.kvferry.iter_mut().for_each(|ours| ours.extra = true);
            }
            Err(Refusal::Fenced) => {
                reply.reply_msg = "the link token is fenced".into();
                reply.kvferry.iter_mut().for_each(|ours| ours.fenced = true);
            }
        }
        reply.encode()
    }

    pub(crate) fn fence(&self, fence: Fence) {
        self.destroy(|table| {
            table.fenced.add(fence);
            let all = table.connections.iter();
            let fenced = all.filter(|(_, connection)| table.fenced.contains(connection.token));
            fenced.map(|(key, _)| key.clone()).collect()
        });
    }

    /// Drops the connections whose keepalives have failed, and sends the next. A peer's NIC answers
    /// by itself, so this finds the peers that are dead and spares those just frozen.
    pub(crate) fn keep_alive(&self, node: &Node, now: Instant) {
        let mut completions = Vec::new();
        for nic in &node.nics {
            nic.keepalives.poll(&mut completions);
        }
        let answers = completions.iter().map(|it| (it.id, it.result.is_ok()));
        let (answers, timeout) = (answers.collect(), node.config.longest_silence());
        self.destroy(|table| {
            let mut dead = Vec::new();
            for (key, connection) in &mut table.connections {
                table.last_keepalive += 1;
                if !connection.keep_alive(&answers, table.last_keepalive, timeout, now) {
                    dead.push(key.clone());
                }
            }
            dead
        });
    }

    /// Drops the connections whose device is lost, or whose paths have been given another fault.
    pub(crate) fn review(&self, node: &Node) {
        self.destroy(|table| {
            let all = table.connections.iter();
            let outdated = all.filter(|(_, connection)| connection.is_outdated(node));
            outdated.map(|(key, _)| key.clone()).collect()
        });
    }

    pub(crate) fn close(&self) {
        self.destroy(|table| {
            table.is_closed = true;
            table.connections.keys().cloned().collect()
        });
    }

    /// Returns once the connections that `select` names are gone, whoever else is destroying them.
    fn destroy(&self, select: impl FnOnce(&mut Table) -> Vec<Key>) {
        let mut table = self.0.lock();
        let keys = select(&mut table).into_iter();
        let doomed: Vec<_> = keys
            .filter_map(|key| Some((table.slot(&key)?, key)))
            .collect();
        drop(table);
        for (slot, key) in doomed {
            *slot.lock() = None;
            let mut table = self.0.lock();
            if table.slot(&key).is_some_and(|s| Arc::ptr_eq(&s, &slot)) {
                table.remove(&key);
            }
        }
    }

    /// Fills in `reply`, which so far says only who we are.
    fn serve(&self, node: &Node, request: Message, mut reply: Message) -> Result<Message, Refusal> {
        let key = match request.kvferry {
            Some(theirs) if theirs.incarnation != Some(node.identity.incarnation) => {
                return Err("this node has restarted".into());
            }
            Some(theirs) => Key::Kvferry(theirs.connection),
            None => Key::Mooncake(
                request.local_nic_path.clone(),
                request.peer_nic_path.clone(),
            ),
        };
        if let Some(theirs) = request.kvferry.filter(|theirs| theirs.release) {
            self.destroy(|_| vec![key]);
            if let (Some(ours), Ok(nic)) = (&mut reply.kvferry, nic_meant(node, &request)) {
                let is_gone = |&key: &u32| !node.registry.has_key(nic, key);
                ours.refused_key = theirs.refused_key.filter(is_gone);
            }
            return Ok(reply);
        }
        let earlier = self.0.lock().earlier_reply(&key, &request);
        match (earlier, request.ready_ack) {
            (Some(_), Some(true)) => return Ok(reply),
            (None, Some(true)) => return Err("there is no such connection to confirm".into()),
            (Some(earlier), _) => return Ok(earlier),
            // New numbers mean that the peer has given up the old ones.
            (None, _) => self.destroy(|_| vec![key.clone()]),
        }
        self.0.lock().admit(node, &request)?;

        // Connecting can take a second, so it is done unlocked, and the checks are made again.
        // Until the peer has the reply it does not know where to send.
        let connection = Connection::new(node, &request, reply)?;
        let mut table = self.0.lock();
        if let Some(earlier) = table.earlier_reply(&key, &request) {
            return Ok(earlier);
        }
        if table.connections.contains_key(&key) {
            return Err("another handshake for this path came first".into());
        }
        table.admit(node, &request)?;
        if connection.is_outdated(node) {
            return Err("the device or the injected faults changed meanwhile".into());
        }
        let reply = connection.reply.clone();
        table.queue_pairs += connection.peer_queue_pairs.len();
        table.extra_queue_pairs += connection.extra_queue_pairs();
        table.connections.insert(key, connection);
        Ok(reply)
    }
}

impl Table {
    fn earlier_reply(&self, key: &Key, request: &Message) -> Option<Message> {
        let connection = self.connections.get(key)?;
        (connection.peer_queue_pairs == request.qp_num).then(|| connection.reply.clone())
    }

    fn admit(&self, node: &Node, request: &Message) -> Result<(), Refusal> {
        let limit = node.config.max_accepted_queue_pairs;
        let is_extra = request.kvferry.is_some_and(|theirs| theirs.extra);
        let is_over = |held: usize, limit| held + request.qp_num.len() > limit;
        if self.is_closed {
            Err("this node has shut down".into())
        } else if self.fenced.contains(request.kvferry.and_then(|e| e.token)) {
            Err(Refusal::Fenced)
        } else if is_extra
            && (is_over(self.extra_queue_pairs, limit / 2) || is_over(self.queue_pairs, limit))
        {
            // The rest is kept for the peers that have no other way in.
            Err(Refusal::Extra)
        } else if is_over(self.queue_pairs, limit) {
            Err(format!("peers may hold at most {limit} queue pairs on this node").into())
        } else {
            Ok(())
        }
    }

    fn remove(&mut self, key: &Key) {
        if let Some(connection) = self.connections.remove(key) {
            self.queue_pairs -= connection.peer_queue_pairs.len();
            self.extra_queue_pairs -= connection.extra_queue_pairs();
        }
    }

    fn slot(&self, key: &Key) -> Option<SharedEndpoint> {
        Some(self.connections.get(key)?.endpoint.clone())
    }
}

impl Connection {
    fn new(node: &Node, request: &Message, reply: Message) -> Result<Self, Refusal> {
        let info = request.endpoint()?;
        let nic = &node.nics[nic_meant(node, request)?];
        let fault = fault_between(node, &request.peer_nic_path, &request.local_nic_path);
        if fault == Some(InjectedFault::Failed) {
            return Err("injected failure".into());
        }
        let address = Address::of(&*nic.device, &node.config, Some(info.gid))?;
        let mut endpoint = nic.passive_endpoint(info.queue_pairs.len(), address)?;
        let psn = request.choose_psn();
        endpoint.connect_to(&info, psn)?;
        if fault == Some(InjectedFault::Silent) {
            endpoint.flush()?;
        }
        let reply = Message {
            local_nic_path: request.peer_nic_path.clone(),
            peer_nic_path: request.local_nic_path.clone(),
            ready_ack: request.ready_ack,
            ..reply
        };
        Ok(Self {
            reply: reply.with_endpoint(endpoint.info(psn)),
            endpoint: Arc::new(Mutex::new(Some(endpoint))),
            fault,
            token: request.kvferry.and_then(|theirs| theirs.token),
            is_extra: request.kvferry.is_some_and(|theirs| theirs.extra),
            peer_queue_pairs: info.queue_pairs,
            keepalive: Keepalive::TooEarly,
        })
    }

    fn extra_queue_pairs(&self) -> usize {
        usize::from(self.is_extra) * self.peer_queue_pairs.len()
    }

    fn is_outdated(&self, node: &Node) -> bool {
        let (ours, theirs) = (&self.reply.local_nic_path, &self.reply.peer_nic_path);
        let is_ours = |nic: &Nic| *ours == wire::nic_path(&node.identity.name, nic.name());
        let is_lost = |nic: &Nic| nic.device.is_lost() && is_ours(nic);
        self.fault != fault_between(node, ours, theirs) || node.nics.iter().any(is_lost)
    }

    /// Sends the keepalive `id` if one is due, and returns whether the peer may be alive.
    /// `answers` says of those that have ended whether they succeeded.
    fn keep_alive(
        &mut self,
        answers: &HashMap<u64, bool>,
        id: u64,
        timeout: Duration,
        now: Instant,
    ) -> bool {
        match self.keepalive {
            Keepalive::TooEarly => {
                self.keepalive = Keepalive::Due;
                true
            }
            // The fabric may have paused.
            Keepalive::Sent(last, at) if !answers.contains_key(&last) => now - at < timeout,
            Keepalive::Sent(last, _) if !answers[&last] => false,
            Keepalive::Due | Keepalive::Sent(..) => {
                self.keepalive = Keepalive::Sent(id, now);
                let mut slot = self.endpoint.try_lock();
                let endpoint = slot.as_deref_mut().and_then(Option::as_mut);
                endpoint.is_some_and(|endpoint| endpoint.queue_pair(0).probe(id).is_ok())
            }
        }
    }
}

/// The fault between two NIC paths. A target sees none of a peer's work, so it can lose none.
fn fault_between(node: &Node, ours: &str, theirs: &str) -> Option<InjectedFault> {
    let (ours, theirs) = (ours.rsplit('@').next()?, theirs.rsplit('@').next()?);
    let fault = node.faults.read().on_path(ours, theirs);
    fault.filter(|&fault| fault != InjectedFault::Lossy)
}

/// The index of the NIC that `request` is addressed to.
fn nic_meant(node: &Node, request: &Message) -> Result<usize, String> {
    let (path, name) = (&request.peer_nic_path, &node.identity.name);
    let is_meant = |nic: &Nic| *path == wire::nic_path(name, nic.name());
    let index = node.nics.iter().position(is_meant);
    index.ok_or_else(|| format!("{path} is not a NIC of {name}"))
}
