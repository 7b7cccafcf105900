//! Peers in processes of their own, which are frozen and killed.

use std::{fs, io, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;
use te_testkit::{Process, TIMEOUT, eventually, eventually_async, lab};
use tokio::{runtime::Runtime, task::block_in_place};
use transport_core::{
    Access, Error, Handshake, Remote, Request, Result, SegmentDescriptor, Transport,
};

use crate::{
    config, peer,
    support::{Peer, assert_holds, only},
};

const LEN: usize = 300_000;
const SEED: u64 = 7;
/// Marks the lines of a child's output that hold JSON for its parent.
const TAG: &str = "json:";

fn node(name: &str, mut side: Vec<String>) -> Peer {
    let mut config = config(side.drain(..1).collect());
    config.keepalive_interval = Duration::from_secs(1);
    peer(name, config)
}

fn next_json(child: &mut Process) -> Value {
    serde_json::from_str(&child.wait_for_line(TAG)[TAG.len()..]).unwrap()
}

te_testkit::role!(target);
/// Prints its descriptor, and then answers each handshake on its input.
fn target(_: &[String]) {
    Runtime::new().unwrap().block_on(async {
        let node = node("target", lab::side_b());
        let _offered = node.buffer(SEED, LEN, Access::ReadWrite).await;
        println!("{TAG}{}", serde_json::to_value(node.descriptor()).unwrap());
        for line in io::stdin().lines() {
            let request = serde_json::from_str(&line.unwrap()).unwrap();
            println!("{TAG}{}", node.accept(request).await.unwrap());
        }
    });
}

/// Handshakes with a child. Once it is taken away, they fail as they would at a closed port.
#[derive(Debug)]
struct Child(Mutex<Option<Process>>);

#[async_trait]
impl Handshake for Child {
    async fn exchange(&self, message: Value) -> Result<Value> {
        block_in_place(|| {
            let mut child = self.0.lock();
            let child = child.as_mut().ok_or(Error::Closed)?;
            child.send_line(&message.to_string());
            Ok(next_json(child))
        })
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_frozen_target_is_still_read_and_a_killed_one_fails_requests() {
    let mut process = Process::role(target, [""; 0]);
    let descriptor: SegmentDescriptor = serde_json::from_value(next_json(&mut process)).unwrap();
    let (addr, child) = (descriptor.buffers[0].addr, Child(Some(process).into()));
    let (a, child) = (node("a", lab::side_a()), Arc::new(child));
    let remote = Remote::new(descriptor).with_handshake(child.clone());
    let link = a.open(remote).unwrap();
    let read = async || {
        let local = a.buffer(0, LEN, Access::Local).await;
        only(link.transfer(vec![Request::read(local, addr)])).await
    };
    assert_holds(&read().await.unwrap(), SEED);

    let mut process = child.0.lock().take().unwrap();
    process.freeze();
    let local = read().await.unwrap();
    assert_holds(&local, SEED);

    process.kill();
    let write = link.transfer(vec![Request::write(local, addr)]);
    let error = only(write).await.unwrap_err();
    assert!(error.is_outcome_unknown(), "{error}");
    assert!(matches!(read().await, Err(Error::Unreachable { .. })));
    eventually_async(TIMEOUT, async || a.queue_pairs() == 0).await;
}

/// Handshakes with the parent process.
#[derive(Debug)]
struct Parent;

#[async_trait]
impl Handshake for Parent {
    async fn exchange(&self, message: Value) -> Result<Value> {
        println!("{TAG}{message}");
        let line = block_in_place(|| io::stdin().lines().next()).unwrap();
        Ok(serde_json::from_str(&line.unwrap()).unwrap())
    }
}

te_testkit::role!(initiator);
/// Writes once to the node whose descriptor it is given, and then idles.
fn initiator(args: &[String]) {
    Runtime::new().unwrap().block_on(async {
        let descriptor: SegmentDescriptor = serde_json::from_str(&args[0]).unwrap();
        let (node, addr) = (node("initiator", lab::side_a()), descriptor.buffers[0].addr);
        let link = node.open(Remote::new(descriptor).with_handshake(Arc::new(Parent)));
        let (link, local) = (link.unwrap(), node.buffer(SEED, LEN, Access::Local).await);
        let write = link.transfer(vec![Request::write(local, addr)]);
        only(write).await.unwrap();
        println!("written");
        std::future::pending().await
    })
}

/// The processor time that a process has used, in ticks of 10 ms.
fn ticks(process: &Process) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    let user_and_system = fields.skip(11).take(2);
    user_and_system.map(|n| n.parse::<u64>().unwrap()).sum()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn an_idle_initiator_sleeps_and_a_killed_one_leaves_no_queue_pair() {
    let b = node("b", lab::side_b());
    let offered = b.buffer(0, LEN, Access::ReadWrite).await;
    let descriptor = serde_json::to_string(&b.descriptor()).unwrap();
    let mut process = Process::role(initiator, [descriptor]);
    let reply = b.accept(next_json(&mut process)).await.unwrap();
    process.send_line(&reply.to_string());
    process.wait_for_line("written");
    assert_holds(&offered, SEED);

    // Long enough for keepalives to have given up on a peer that did not answer.
    let before = ticks(&process);
    tokio::time::sleep(Duration::from_secs(4)).await;
    let used = ticks(&process) - before;
    assert!(used < 40, "{used} of 400 ticks were used");
    assert_eq!(b.queue_pairs(), 1);

    process.kill();
    eventually(TIMEOUT, || b.queue_pairs() == 0);
}
