//! Partitions, and devices that are lost and come back.

use te_testkit::{TIMEOUT, eventually_async};
use transport_core::{Access, Error, Identity, Operation, Request, Transport};

use super::{
    MIB, peer,
    support::{Peer, assert_holds, only},
    transport,
};
use crate::{RdmaConfig, device::sim::Fabric};

/// Regions of two chunks.
fn chunked() -> RdmaConfig {
    RdmaConfig {
        max_region_bytes: MIB as u64 / 2,
        ..RdmaConfig::default()
    }
}

async fn outage_becomes(node: &Peer, is_out: bool) {
    let has_become = async || node.rails()[0].outage.is_some() == is_out;
    eventually_async(TIMEOUT, has_become).await;
}

/// The device's losses, and how many of them last.
fn losses(device: &str) -> [String; 2] {
    let page = te_metrics::render().unwrap();
    ["te_rdma_device_losses_total", "te_rdma_devices_lost"].map(|name| {
        let series = format!("{name}{{nic=\"{device}\"}} ");
        let value = page.lines().find_map(|line| line.strip_prefix(&series));
        value.expect(&page).to_owned()
    })
}

#[tokio::test]
async fn limited_members_meet_in_the_partition_that_they_fully_belong_to() {
    for (pkey_index, connects) in [(None, true), (Some(2), true), (Some(0), false)] {
        let fabric = Fabric::default();
        let config = RdmaConfig {
            pkey_index,
            ..RdmaConfig::default()
        };
        let [a, b] = [
            ("a", [0x7fff, 0x800a, 0x800b]),
            ("b", [0x7fff, 0x800a, 0x000b]),
        ]
        .map(|(name, table)| {
            let (identity, nic) = (Identity::new(name), format!("{name}0"));
            let device = fabric.add_device(&nic, 4096);
            fabric.set_pkeys(&nic, &table);
            let transport = transport(&identity, config.clone(), [device]);
            Peer::new(identity, transport)
        });
        let (offered, link) = (b.buffer(7, 64, Access::ReadOnly).await, a.link_to(&b));
        match only(a.start(&*link, Operation::Read, 0, &offered).await).await {
            Ok(local) if connects => assert_holds(&local, 7),
            Err(Error::Unreachable { .. }) if !connects => {}
            other => panic!("{pkey_index:?}: {other:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_device_comes_back_with_the_memory_of_before_and_of_meanwhile() {
    let fabric = Fabric::default();
    let (a, b) = (
        peer(&fabric, "lost", 1, chunked()),
        peer(&fabric, "b", 1, chunked()),
    );
    let (offered, link) = (b.buffer(0, MIB, Access::ReadWrite).await, a.link_to(&b));
    let before = a.buffer(1, MIB, Access::Local).await;
    a.round_trip(&*link, 9, &offered).await;
    assert_eq!(losses("lost0"), ["0", "0"]);

    fabric.unplug("lost0");
    let meanwhile = a.buffer(2, MIB, Access::Local).await;
    outage_becomes(&a, true).await;
    eventually_async(TIMEOUT, async || a.queue_pairs() == 0).await;
    assert_eq!(losses("lost0"), ["1", "1"]);
    let later = a.buffer(3, MIB, Access::Local).await;

    fabric.plug_in("lost0");
    eventually_async(TIMEOUT, async || losses("lost0") == ["1", "0"]).await;
    eventually_async(TIMEOUT, async || link.health().is_ok()).await;
    for (seed, local) in (1..).zip([before, meanwhile, later]) {
        let write = link.transfer(vec![Request::write(local, offered.addr())]);
        let local = only(write).await.unwrap();
        assert_holds(&offered, seed);
        a.unregister(&[local.region().clone()]).await.unwrap();
    }
    assert_eq!(fabric.regions(), 2, "only the target's are left");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_is_refused_its_old_keys_and_gets_in_with_the_new_descriptor() {
    let fabric = Fabric::default();
    let [a, b] = ["a", "b"].map(|name| peer(&fabric, name, 1, chunked()));
    let (offered, link) = (b.buffer(0, MIB, Access::ReadWrite).await, a.link_to(&b));
    let mut changes = b.descriptor_changes();
    for seed in [1, 2] {
        a.round_trip(&*link, seed, &offered).await;
        fabric.unplug("b0");
        outage_becomes(&b, true).await;
        eventually_async(TIMEOUT, async || b.queue_pairs() == 0).await;
        fabric.plug_in("b0");
        changes.changed().await.unwrap();

        let is_refused = async || {
            let write = only(a.start(&*link, Operation::Write, 9, &offered).await).await;
            matches!(write.unwrap_err(), Error::OutOfRange { .. })
        };
        eventually_async(TIMEOUT, is_refused).await;
        assert_holds(&offered, seed);
        link.update(b.descriptor().into());
    }
    a.round_trip(&*link, 3, &offered).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_other_device_carries_until_all_memory_is_registered_again() {
    let fabric = Fabric::default();
    let (a, b) = (
        peer(&fabric, "a", 2, chunked()),
        peer(&fabric, "b", 1, chunked()),
    );
    let (offered, link) = (b.buffer(0, MIB, Access::ReadWrite).await, a.link_to(&b));
    let _kept = a.buffer(0, MIB, Access::Local).await;
    a.round_trip(&*link, 1, &offered).await;
    fabric.unplug("a0");
    a.round_trip(&*link, 2, &offered).await;
    outage_becomes(&a, true).await;

    // There is room for one of the two chunks.
    let (held, refused) = (fabric.regions(), fabric.refused_regions());
    fabric.limit_regions(held + 1);
    fabric.plug_in("a0");
    let has_given_up = async || fabric.refused_regions() > refused && fabric.regions() == held;
    eventually_async(TIMEOUT, has_given_up).await;
    assert!(a.rails()[0].outage.is_some());

    fabric.limit_regions(usize::MAX);
    let before = fabric.carried("a0");
    let carries = async || {
        a.round_trip(&*link, 3, &offered).await;
        fabric.carried("a0") > before
    };
    eventually_async(TIMEOUT, carries).await;
}
