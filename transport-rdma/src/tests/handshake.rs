//! The handshake as Mooncake speaks it, and as a confused peer might.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value, json};
use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{Access, Error, Handshake, Operation, Remote, Request, Result, Transport};

use super::{
    MIB, peer, short_path_timeout,
    support::{Port, assert_holds, only},
};
use crate::{
    RdmaConfig,
    device::sim::{Condition, Fabric},
};

const GID: &str = "00:00:00:00:00:00:00:00:00:00:ff:ff:0a:00:00:01";

fn request(changes: Value) -> Value {
    let mut request = json!({
        "local_nic_path": "them@nic", "local_gid": GID, "local_lid": 0, "qp_num": [71, 72, 73],
        "peer_nic_path": "b@b0", "ready_ack": false, "payload": "", "reply_msg": "",
    });
    for (field, value) in changes.as_object().unwrap() {
        request[field] = value.clone();
    }
    request
}

#[tokio::test]
async fn a_mooncake_initiator_gets_mooncakes_answers() {
    let b = peer(&Fabric::default(), "b", 1, RdmaConfig::default());
    let send = async |changes| b.accept(request(changes)).await.unwrap();

    let reply = send(json!({})).await;
    let mirrored = json!({
        "local_nic_path": "b@b0", "peer_nic_path": "them@nic", "qp_num": reply["qp_num"],
    });
    assert_eq!(reply, request(mirrored));
    assert_eq!(reply["qp_num"].as_array().unwrap().len(), 3);
    assert_eq!(send(json!({})).await, reply);
    assert_eq!(send(json!({"ready_ack": true})).await["reply_msg"], "");

    let renewed = send(json!({"qp_num": [74, 75]})).await;
    assert_eq!((&renewed["reply_msg"], b.queue_pairs()), (&json!(""), 2));
    assert_ne!(send(json!({"ready_ack": true})).await["reply_msg"], "");
}

#[tokio::test]
async fn bad_requests_are_refused_with_the_reason() {
    let config = RdmaConfig {
        max_accepted_queue_pairs: 4,
        ..RdmaConfig::default()
    };
    let b = peer(&Fabric::default(), "b", 1, config);
    let ours = |mtu| json!({"incarnation": b.descriptor().incarnation, "mtu": mtu});
    for (changes, reason) in [
        (json!({"qp_num": "17"}), "malformed"),
        (json!({"qp_num": []}), "0 queue pairs"),
        (json!({"qp_num": [1 << 24]}), "not a queue pair"),
        (json!({"qp_num": [1, 2, 3, 4, 5]}), "at most 4"),
        (json!({"local_gid": "::1"}), "not a GID"),
        (json!({"local_nic_path": "x".repeat(2000)}), "bytes long"),
        (json!({"peer_nic_path": "b@b7"}), "not a NIC of b"),
        (json!({"kvferry": ours(0)}), "not an MTU"),
        (json!({"kvferry": {}}), "restarted"),
    ] {
        let reply = b.accept(request(changes)).await.unwrap();
        let refusal = reply["reply_msg"].as_str().unwrap();
        assert!(refusal.contains(reason), "{refusal:?} lacks {reason:?}");
        assert_eq!(b.queue_pairs(), 0);
    }
}

#[derive(Debug)]
struct Recorder(Arc<Port>, Mutex<Vec<Value>>);

#[async_trait]
impl Handshake for Recorder {
    async fn exchange(&self, message: Value) -> Result<Value> {
        self.1.lock().push(message.clone());
        self.0.exchange(message).await
    }
}

#[tokio::test]
async fn a_mooncake_target_hears_no_additions_and_is_fenced_by_a_new_handshake() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, short_path_timeout()));
    let offered = b.buffer(0, MIB, Access::ReadWrite).await;
    let mut descriptor = b.descriptor();
    descriptor.incarnation = None;
    let recorder = Arc::new(Recorder(b.port.clone(), Mutex::default()));
    let remote = Remote::new(descriptor).with_handshake(recorder.clone());
    let link = a.open(remote).unwrap();
    a.round_trip(&*link, 1, &offered).await;

    let sent = recorder.1.lock().clone();
    let expected = |ready_ack| {
        let numbers = &sent[0]["qp_num"];
        request(json!({"local_nic_path": "a@a0", "qp_num": numbers, "ready_ack": ready_ack}))
    };
    assert_eq!(sent, [expected(false), expected(true)]);
    assert_eq!(a.queue_pairs(), 2);

    fabric.set("a0", "b0", Condition::Silent);
    let write = a.start(&*link, Operation::Write, 2, &offered).await;
    let error = only(write).await.unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
    assert_eq!(fabric.deliver_lingering_writes(), 0);
    assert_holds(&offered, 1);

    fabric.set("a0", "b0", Condition::Up);
    eventually_async(TIMEOUT, async || link.health().is_ok()).await;
    a.round_trip(&*link, 3, &offered).await;
}

#[tokio::test]
async fn a_mooncake_target_is_not_offered_the_numbers_of_the_last_connection() {
    let fabric = Fabric::default();
    fabric.reuse_queue_pair_numbers();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let offered = b.buffer(0, 64, Access::ReadWrite).await;
    let mut descriptor = b.descriptor();
    descriptor.incarnation = None;
    let recorder = Arc::new(Recorder(b.port.clone(), Mutex::default()));
    for seed in 1..4 {
        let remote = Remote::new(descriptor.clone()).with_handshake(recorder.clone());
        a.round_trip(&*a.open(remote).unwrap(), seed, &offered)
            .await;
        eventually_async(TIMEOUT, async || a.queue_pairs() == 0).await;
    }
    let sent = recorder.1.lock();
    let mut offers: Vec<_> = sent.iter().map(|message| &message["qp_num"]).collect();
    offers.dedup();
    assert_eq!(offers.len(), 3, "{offers:?}");
}

/// Refuses the next acks, as Mooncake does when its own handshake has crossed the one acknowledged.
#[derive(Debug)]
struct SimultaneousOpen(Arc<Port>, Mutex<Range<u32>>);

#[async_trait]
impl Handshake for SimultaneousOpen {
    async fn exchange(&self, message: Value) -> Result<Value> {
        if message["ready_ack"] == true && self.1.lock().next().is_some() {
            return Ok(json!({"reply_msg": "unconnected endpoint"}));
        }
        self.0.exchange(message).await
    }
}

#[tokio::test]
async fn work_outlasts_handshakes_that_cross_mooncakes() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let offered = b.buffer(0, 64, Access::ReadWrite).await;
    let mut descriptor = b.descriptor();
    descriptor.incarnation = None;
    let simultaneous = Arc::new(SimultaneousOpen(b.port.clone(), Mutex::new(0..3)));
    let link = a.open(Remote::new(descriptor).with_handshake(simultaneous));
    a.round_trip(&*link.unwrap(), 1, &offered).await;
}

#[tokio::test]
async fn requests_on_a_key_that_is_gone_share_one_refusal() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let kept = b.buffer(1, 8, Access::ReadWrite).await;
    let gone = b.buffer(2, 8, Access::ReadWrite).await;
    let recorder = Arc::new(Recorder(b.port.clone(), Mutex::default()));
    let remote = Remote::new(b.descriptor()).with_handshake(recorder.clone());
    let link = a.open(remote).unwrap();
    b.unregister(&[gone.region().clone()]).await.unwrap();

    let pieces = a.buffer(0, 8 * 1000, Access::Local).await.into_chunks(8);
    let addrs = [kept.addr(), gone.addr()].into_iter().cycle();
    let reads = pieces.zip(addrs).map(|(to, from)| Request::read(to, from));
    for pair in link.transfer(reads.collect()).await.chunks(2) {
        pair[0].result().unwrap();
        assert_holds(pair[0].buffer(), 1);
        assert!(matches!(pair[1].result(), Err(Error::OutOfRange { .. })));
    }
    let sent = recorder.1.lock();
    let releases: Vec<_> = sent.iter().map(|m| &m["kvferry"]["release"]).collect();
    assert_eq!(releases, [false, true, false]);
}

#[derive(Debug)]
struct FixedReply(Value);

#[async_trait]
impl Handshake for FixedReply {
    async fn exchange(&self, _: Value) -> Result<Value> {
        Ok(self.0.clone())
    }
}

#[tokio::test]
async fn bad_replies_fail_the_request_with_the_reason() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, RdmaConfig::default()));
    let offered = b.buffer(0, 64, Access::ReadWrite).await;
    let mut descriptor = b.descriptor();
    descriptor.incarnation = None;
    for (reply, reason) in [
        (json!(null), "malformed"),
        (
            json!({"reply_msg": "no\nway"}),
            r"refused the handshake: no\nway",
        ),
        (json!({"reply_msg": "", "qp_num": []}), "0 queue pairs"),
        (request(json!({})), "for another connection"),
    ] {
        let remote = Remote::new(descriptor.clone()).with_handshake(Arc::new(FixedReply(reply)));
        let link = a.open(remote).unwrap();
        let write = a.start(&*link, Operation::Write, 1, &offered).await;
        let error = only(write).await.unwrap_err();
        assert!(matches!(error, Error::Unreachable { .. }), "{error}");
        assert!(error.to_string().contains(reason), "{error}");
    }
}
