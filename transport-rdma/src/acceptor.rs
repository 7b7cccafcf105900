//! The passive side of the handshake, and the queue pairs that peers hold on this node.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use serde_json::Value;
use transport_core::{Fence, LinkToken, provider::FencedTokens};

use crate::{
    nic::{Address, Endpoint, Nic},
    transport::Node,
    wire::{self, Extension, Message},
};

/// All its methods block.
///
/// Queue pairs are destroyed under the lock. So whoever finds a connection gone knows that nothing
/// can land through it any more, which is what a fence promises.
#[derive(Debug, Default)]
pub(crate) struct Acceptor(Mutex<Table>);

#[derive(Debug, Default)]
struct Table {
    connections: HashMap<Key, Connection>,
    queue_pairs: usize,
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
    endpoint: Endpoint,
    token: Option<LinkToken>,
    peer_queue_pairs: Vec<u32>,
    reply: Message,
    keepalive: Keepalive,
}

#[derive(Clone, Copy, Debug)]
enum Keepalive {
    /// The peer may not have read our reply yet.
    TooEarly,
    Due,
    Sent(u64),
}

enum Refusal {
    Fenced,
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
            Err(Refusal::Fenced) => {
                reply.reply_msg = "the link token is fenced".into();
                reply.kvferry.iter_mut().for_each(|ours| ours.fenced = true);
            }
        }
        reply.encode()
    }

    pub(crate) fn fence(&self, fence: Fence) {
        let table = &mut *self.0.lock();
        table.fenced.add(fence);
        (table.connections).retain(|_, connection| !table.fenced.contains(connection.token));
        table.recount();
    }

    /// Drops the connections that did not answer the last keepalive, and sends the next. A peer's
    /// NIC answers by itself, so this finds the peers that are dead and spares those just frozen.
    pub(crate) fn keep_alive(&self, nics: &[Nic]) {
        let table = &mut *self.0.lock();
        let mut completions = Vec::new();
        for nic in nics {
            nic.keepalives.poll(&mut completions);
        }
        let answers = completions.iter().filter(|answer| answer.result.is_ok());
        let answered: HashSet<_> = answers.map(|answer| answer.id).collect();
        table
            .connections
            .retain(|_, connection| match connection.keepalive {
                Keepalive::TooEarly => {
                    connection.keepalive = Keepalive::Due;
                    true
                }
                Keepalive::Sent(id) if !answered.contains(&id) => false,
                Keepalive::Due | Keepalive::Sent(_) => {
                    table.last_keepalive += 1;
                    connection.keepalive = Keepalive::Sent(table.last_keepalive);
                    connection.endpoint.probe(table.last_keepalive).is_ok()
                }
            });
        table.recount();
    }

    pub(crate) fn close(&self) {
        let mut table = self.0.lock();
        table.is_closed = true;
        table.connections.clear();
        table.recount();
    }

    /// Fills in `reply`, which so far says only who we are.
    fn serve(&self, node: &Node, request: Message, reply: Message) -> Result<Message, Refusal> {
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
        let mut table = self.0.lock();
        if request.kvferry.is_some_and(|theirs| theirs.release) {
            table.remove(&key);
            return Ok(reply);
        }
        match (table.earlier_reply(&key, &request), request.ready_ack) {
            (Some(_), Some(true)) => return Ok(reply),
            (None, Some(true)) => return Err("there is no such connection to confirm".into()),
            (Some(earlier), _) => return Ok(earlier),
            // New numbers mean that the peer has given up the old ones.
            (None, _) => table.remove(&key),
        }
        table.admit(node, &request)?;
        drop(table);

        // Connecting can take a second, so it is done unlocked, and the checks are made again.
        // Until the peer has the reply it does not know where to send.
        let connection = Connection::new(node, &request, reply)?;
        let mut table = self.0.lock();
        if let Some(earlier) = table.earlier_reply(&key, &request) {
            return Ok(earlier);
        }
        table.remove(&key);
        table.admit(node, &request)?;
        let reply = connection.reply.clone();
        table.queue_pairs += connection.endpoint.width();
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
        if self.is_closed {
            Err("this node has shut down".into())
        } else if self.fenced.contains(request.kvferry.and_then(|e| e.token)) {
            Err(Refusal::Fenced)
        } else if self.queue_pairs + request.qp_num.len() > limit {
            Err(format!("peers may hold at most {limit} queue pairs on this node").into())
        } else {
            Ok(())
        }
    }

    fn remove(&mut self, key: &Key) {
        if let Some(connection) = self.connections.remove(key) {
            self.queue_pairs -= connection.endpoint.width();
        }
    }

    fn recount(&mut self) {
        self.queue_pairs = self.connections.values().map(|c| c.endpoint.width()).sum();
    }
}

impl Connection {
    fn new(node: &Node, request: &Message, reply: Message) -> Result<Self, Refusal> {
        let offer = request.offer()?;
        let path = &request.peer_nic_path;
        let is_meant = |nic: &&Nic| *path == wire::nic_path(&node.identity.name, nic.name());
        let nic = node.nics.iter().find(is_meant);
        let nic = nic.ok_or_else(|| format!("{path} is not a NIC of {}", node.identity.name))?;

        let address = Address::of(&*nic.device, &node.config, Some(offer.gid))?;
        let mut endpoint = nic.passive_endpoint(offer.queue_pairs.len(), address)?;
        let psn = request.choose_psn();
        endpoint.connect_to(&offer, psn)?;
        let reply = Message {
            local_nic_path: path.clone(),
            peer_nic_path: request.local_nic_path.clone(),
            ready_ack: request.ready_ack,
            ..reply
        };
        Ok(Self {
            reply: reply.with_offer(endpoint.offer(psn)),
            endpoint,
            token: request.kvferry.and_then(|theirs| theirs.token),
            peer_queue_pairs: offer.queue_pairs,
            keepalive: Keepalive::TooEarly,
        })
    }
}
