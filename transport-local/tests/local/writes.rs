//! Writes, within one transport and between processes that freeze and die in the middle of a copy.

use std::{io, iter, sync::Arc, time::Duration};

use te_testkit::{Process, TIMEOUT, assert_pattern, eventually_async, pattern, role};
use tokio::time::sleep;
use transport_core::{
    Access, Buffer, Error, Fence, Link, LinkToken, Operation, Remote, Request, SegmentDescriptor,
    Span, Transport,
};
use transport_local::{LocalConfig, Secret};

use crate::{LEN, Node, assert_fails, read_of, run};

const TOKEN: LinkToken = LinkToken {
    epoch: 1,
    serial: 1,
};
/// Long enough for whatever was on its way to land.
const WHILE: Duration = Duration::from_millis(200);

/// Writes the pattern of `seed` to `addr`, `repeats` times over.
fn write_of(seed: u64, addr: u64, repeats: usize) -> Request {
    let mut source = Buffer::allocate(LEN, Access::Local).unwrap();
    pattern(seed, 0, source.bytes_mut().unwrap());
    let spans = iter::repeat_n(Span::new(0, addr, LEN), repeats);
    Request::with_spans(Operation::Write, source, spans)
}

fn flood_of(seed: u64, addr: u64) -> Request {
    write_of(seed, addr, 1 << 16)
}

fn open(writer: &Node, descriptor: SegmentDescriptor) -> Arc<dyn Link> {
    let remote = Remote::new(descriptor).with_token(TOKEN);
    writer.transport.open(remote).unwrap()
}

async fn has_landed(offered: &Buffer, seed: u64) {
    let holds = async || te_testkit::check_pattern(seed, 0, &offered.to_vec().unwrap()).is_ok();
    eventually_async(TIMEOUT, holds).await;
}

/// Checks that `offered` is its owner's alone, even after `disturb`.
async fn assert_shut(offered: &mut Buffer, disturb: impl FnOnce()) {
    offered.copy_in(0, &vec![0xCA; LEN]).unwrap();
    disturb();
    sleep(WHILE).await;
    assert!(offered.to_vec().unwrap() == vec![0xCA; LEN]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transport_writes_its_own_memory_in_place_under_the_same_rules() {
    let node = Node::start(LocalConfig::default()).await;
    let read_only = node.offer(1, Access::ReadOnly).await;
    let [mut fenced, mut going] = [
        node.offer(1, Access::ReadWrite).await,
        node.offer(1, Access::ReadWrite).await,
    ];
    let (link, plain) = (
        open(&node, node.descriptor()),
        Remote::new(node.descriptor()),
    );
    assert_fails!(
        run(&link, write_of(2, read_only.addr(), 1)).await,
        Error::OutOfRange { .. }
    );

    let flood = link.transfer(vec![flood_of(2, fenced.addr())]);
    has_landed(&fenced, 2).await;
    node.transport.fence(Fence::Token(TOKEN)).await.unwrap();
    assert_shut(&mut fenced, || ()).await;
    assert_fails!(flood.await[0], Error::Fenced { .. });

    let flood = (node.transport.open(plain).unwrap()).transfer(vec![flood_of(2, going.addr())]);
    has_landed(&going, 2).await;
    node.transport
        .unregister(&[going.region().clone()])
        .await
        .unwrap();
    assert_shut(&mut going, || ()).await;
    assert_fails!(flood.await[0], Error::OutOfRange { .. });
}

#[tokio::test]
async fn a_write_lands_only_between_ends_with_the_same_secret() {
    let with = async |letter: &str| {
        let mut config = LocalConfig::default();
        config.secret = Secret::new(&letter.repeat(16)).ok();
        Node::start(config).await
    };
    for (ours, theirs) in [("a", "a"), ("b", "a"), ("", "a"), ("a", "")] {
        let (writer, target) = (with(ours).await, with(theirs).await);
        let offered = target.offer(1, Access::ReadWrite).await;
        let outcome = run(
            &open(&writer, target.descriptor()),
            write_of(2, offered.addr(), 1),
        )
        .await;
        if ours != theirs {
            assert_fails!(outcome, Error::Denied { .. });
        }
        assert_pattern(1 + u64::from(ours == theirs), 0, &offered.to_vec().unwrap());
    }
}

role!(flooding_writer);
#[tokio::main]
async fn flooding_writer(args: &[String]) {
    let descriptor: SegmentDescriptor = serde_json::from_str(&args[0]).unwrap();
    let (addr, node) = (
        descriptor.buffers[0].addr,
        Node::start(LocalConfig::default()).await,
    );
    let outcome = run(&open(&node, descriptor), flood_of(2, addr)).await;
    println!("ended: {}", outcome.result().unwrap_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_is_frozen_or_killed_in_a_copy_is_fenced_without_a_wait() {
    for is_killed in [false, true] {
        let target = Node::start(LocalConfig::default()).await;
        let mut offered = target.offer(1, Access::ReadWrite).await;
        let descriptor = serde_json::to_string(&target.descriptor()).unwrap();
        let mut writer = Process::role(flooding_writer, [descriptor]);
        has_landed(&offered, 2).await;
        if is_killed {
            writer.kill();
        } else {
            writer.freeze();
        }
        target.transport.fence(Fence::Token(TOKEN)).await.unwrap();
        assert_pattern(2, 0, &offered.to_vec().unwrap());
        assert_shut(&mut offered, || {
            if !is_killed {
                writer.thaw();
            }
        })
        .await;
        assert!(is_killed || writer.wait_for_line("ended: ").contains("has fenced"));
    }
}

role!(target);
#[tokio::main]
async fn target(_: &[String]) {
    let node = Node::start(LocalConfig::default()).await;
    let _offered = node.offer(1, Access::ReadWrite).await;
    println!("{}", serde_json::to_string(&node.descriptor()).unwrap());
    io::stdin().lines().count();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_to_a_frozen_target_may_yet_land_and_one_to_a_killed_target_cannot() {
    let mut config = LocalConfig::default();
    config.timeout = Duration::from_secs(2);
    let (writer, mut process) = (Node::start(config).await, Process::role(target, [""; 0]));
    let descriptor: SegmentDescriptor = serde_json::from_str(&process.wait_for_line("{")).unwrap();
    let addr = descriptor.buffers[0].addr;
    let reader = writer
        .transport
        .open(Remote::new(descriptor.clone()))
        .unwrap();
    let there = async || {
        run(&reader, read_of(addr, LEN))
            .await
            .into_result()
            .unwrap()
    };
    let start_flood = async |seed| {
        let link = open(&writer, descriptor.clone());
        let flood = link.transfer(vec![flood_of(seed, addr)]);
        let holds =
            async || te_testkit::check_pattern(seed, 0, there().await.bytes().unwrap()).is_ok();
        eventually_async(TIMEOUT, holds).await;
        (link, flood)
    };

    let (link, flood) = start_flood(2).await;
    process.freeze();
    // Those that wait for a channel do not each wait out a deadline of their own.
    let queued: Vec<_> = (0..20)
        .map(|_| link.transfer(vec![write_of(2, addr, 1)]))
        .collect();
    let outcome = flood.await.remove(0);
    let error = outcome.result().unwrap_err();
    assert!(error.is_outcome_unknown() && matches!(error.reason(), Error::TimedOut { .. }));
    outcome.into_buffer().copy_in(0, &vec![0xCA; LEN]).unwrap();
    assert!(queued.iter().all(|write| write.wait_ready(WHILE * 5)));
    process.thaw();
    sleep(WHILE).await;
    assert_pattern(2, 0, there().await.bytes().unwrap());

    let (_link, flood) = start_flood(3).await;
    process.kill();
    assert_fails!(flood.await[0], Error::Unreachable { .. });
}
