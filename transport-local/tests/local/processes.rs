//! A target that freezes, forks and dies. Its reader is a process of its own too, so that every
//! mapping there is the test's.

use std::{fs, io, sync::Arc, time::Duration};

use te_testkit::{Process, TIMEOUT, assert_pattern, eventually, role};
use tokio::runtime::Runtime;
use transport_core::{Access, Error, Link, Remote, SegmentDescriptor, Transport};
use transport_local::LocalConfig;

use crate::{LEN, Node, assert_fails, read_of, run};

role!(target);
fn target(_: &[String]) {
    Runtime::new().unwrap().block_on(async {
        let node = Node::start(LocalConfig::default()).await;
        let _offered = node.offer(1, Access::ReadOnly).await;
        println!("{}", serde_json::to_string(&node.descriptor()).unwrap());
        io::stdin().lines().next();
        // SAFETY: the child makes only calls that are safe after a fork. It keeps every descriptor
        // of this process until the test closes its input.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
            child
        };
        println!("forked {child}");
        std::future::pending().await
    })
}

fn has_mapping(process: &str) -> bool {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    maps.contains("memfd:kvferry")
}

async fn open(reader: &Node, target: &mut Process) -> (Arc<dyn Link>, u64) {
    let descriptor: SegmentDescriptor = serde_json::from_str(&target.wait_for_line("{")).unwrap();
    let addr = descriptor.buffers[0].addr;
    (
        reader.transport.open(Remote::new(descriptor)).unwrap(),
        addr,
    )
}

async fn assert_reads(link: &Arc<dyn Link>, addr: u64) {
    let buffer = run(link, read_of(addr, LEN)).await.into_result().unwrap();
    assert_pattern(1, 0, buffer.bytes().unwrap());
}

role!(reader);
fn reader(_: &[String]) {
    Runtime::new().unwrap().block_on(async {
        let reader = Node::start(LocalConfig::default()).await;
        let mut dying = Process::role(target, [""; 0]);
        let (link, addr) = open(&reader, &mut dying).await;
        assert_reads(&link, addr).await;
        dying.send_line("fork");
        let child = dying.wait_for_line("forked ").replace("forked ", "");
        assert!(has_mapping("self") && !has_mapping(&child));

        dying.kill();
        assert_fails!(
            run(&link, read_of(addr, 8)).await,
            Error::Unreachable { .. }
        );
        eventually(TIMEOUT, || !has_mapping("self"));

        let mut living = Process::role(target, [""; 0]);
        let (link, addr) = open(&reader, &mut living).await;
        assert_reads(&link, addr).await;
        drop(link);
        eventually(TIMEOUT, || !has_mapping("self"));
    });
}

#[test]
fn a_mapping_goes_with_its_link_or_its_target_even_if_that_leaves_a_child() {
    let mut reader = Process::role(reader, [""; 0]);
    assert!(reader.wait().success(), "{}", reader.output());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_target_is_read_if_it_is_mapped_and_else_times_out() {
    let mut config = LocalConfig::default();
    config.timeout = Duration::from_secs(1);
    let (reader, mut frozen) = (Node::start(config).await, Process::role(target, [""; 0]));
    let descriptor: SegmentDescriptor = serde_json::from_str(&frozen.wait_for_line("{")).unwrap();
    let addr = descriptor.buffers[0].addr;
    let remote = Remote::new(descriptor);
    let [mapped, unmapped] = [(); 2].map(|()| reader.transport.open(remote.clone()).unwrap());
    assert_reads(&mapped, addr).await;

    frozen.freeze();
    let [waiting, cancelled] = [(); 2].map(|()| unmapped.transfer(vec![read_of(addr, 8)]));
    assert_reads(&mapped, addr).await;
    cancelled.cancel();
    assert_fails!(cancelled.await[0], Error::Cancelled);
    assert_fails!(waiting.await[0], Error::TimedOut { .. });
    frozen.thaw();
    assert_reads(&unmapped, addr).await;
}
