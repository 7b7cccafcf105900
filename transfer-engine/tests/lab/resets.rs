//! Devices that leave the system and come back.
//!
//! That needs the Soft-RoCE guest. On a host's devices the same data moves with none removed.

use std::process::Command;

use te_testkit::{TIMEOUT, assert_pattern, eventually, lab, pattern};
use tokio::task::block_in_place;
use transfer_engine::{
    Access, Engine, EngineConfig, PathState, PathStatus, Protocol, Request,
    metadata::{Directory, Location},
};

use crate::common::{capture_logs, logged, run};

const LEN: usize = 300_000;

fn rdma(arguments: &str) {
    let status = block_in_place(|| Command::new("rdma").args(arguments.split(' ')).status());
    assert!(status.unwrap().success());
}

/// The deletion returns only once `engine` has closed the device.
fn reset(engine: &Engine, device: &str) {
    let is_out = || engine.rails()[0].outage.is_some();
    rdma(&format!("link delete {device}"));
    block_in_place(|| eventually(TIMEOUT, is_out));
    let netdev = device.trim_start_matches("rxe_");
    rdma(&format!("link add {device} type rxe netdev {netdev}"));
    block_in_place(|| eventually(TIMEOUT, || !is_out()));
    let log = logged(device);
    let is_error = |line: &str| line.contains("ERROR") && line.contains("an RDMA device is lost");
    assert!(log.lines().any(is_error), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn a_device_that_is_deleted_and_added_at_either_end_serves_the_same_memory() {
    capture_logs();
    let store: Location = "memory://resets".parse().unwrap();
    let start = async |name: &str, device: &str| {
        let mut config = EngineConfig::default();
        (config.protocols, config.timeout) = (Protocol::Rdma.into(), TIMEOUT);
        (config.name, config.metadata) = (Some(name.to_owned()), store.clone());
        config.rdma.devices = vec![device.to_owned()];
        Engine::start(config).await.unwrap()
    };
    let (ours, theirs) = (lab::side_a().remove(0), lab::side_b().remove(0));
    let (near, far) = (start("near", &ours).await, start("far", &theirs).await);
    let offered = far.allocate(LEN, Access::ReadWrite).await.unwrap();
    let mut local = near.allocate(LEN, Access::Local).await.unwrap();
    let peer = near.open("far").await.unwrap();

    let resets = [None, Some((&far, &theirs)), Some((&near, &ours))];
    for (seed, lost) in (1..).zip(resets) {
        if let Some((engine, device)) = lost.filter(|_| lab::is_guest()) {
            reset(engine, device);
        }
        let is_down = |path: &PathStatus| path.state == PathState::Down;
        block_in_place(|| eventually(TIMEOUT, || !near.paths().iter().any(is_down)));
        pattern(seed, 0, local.bytes_mut().unwrap());
        let outcome = run(&peer, Request::write(local, offered.addr())).await;
        local = outcome.into_result().unwrap();
        assert_pattern(seed, 0, &offered.to_vec().unwrap());
    }

    // Mooncake's nodes find the keys in the metadata store.
    let directory = Directory::connect(&store, Default::default())
        .await
        .unwrap();
    let published = directory.descriptor_fresh("far").await.unwrap();
    assert_eq!(published.buffers, peer.descriptor().buffers);
}
