//! A port that several network namespaces share.

use std::{fs::File, os::fd::AsFd, process::Command, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use te_testkit::{TIMEOUT, eventually, lab};
use transport_rdma::GidStatus;

use crate::config;

const POD_ADDRESS: &str = "10.7.0.77";

/// A network namespace with a macvlan interface on the guest's `a0`.
struct Pod;

impl Pod {
    fn new() -> Self {
        ip("netns add pod");
        let pod = Self;
        ip("link add net1 link a0 netns pod type macvlan");
        ip(&format!("-netns pod address add {POD_ADDRESS}/24 dev net1"));
        ip("-netns pod link set net1 up");
        pod
    }

    fn gids(&self) -> Vec<GidStatus> {
        let namespace = File::open("/run/netns/pod").unwrap();
        let inside = thread::spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            gids()
        });
        inside.join().unwrap()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        ip("-netns pod link delete net1");
        ip("netns delete pod");
    }
}

fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status();
    assert!(status.unwrap().success(), "ip {arguments}");
}

fn gids() -> Vec<GidStatus> {
    config(lab::side_a()).survey().unwrap().remove(0).gids
}

fn chosen(gids: Vec<GidStatus>) -> GidStatus {
    gids.into_iter().find(|gid| gid.is_chosen).unwrap()
}

/// Only the guest's interfaces may be changed. On a host, its own choice is checked alone.
#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn a_pod_on_macvlan_and_its_host_each_take_their_own_address() {
    let alone = chosen(gids());
    assert!(!alone.is_foreign, "{alone:?}");
    if lab::is_guest() {
        let pod = Pod::new();
        let is_the_pods = |gid: &GidStatus| gid.address == POD_ADDRESS && gid.is_foreign;
        eventually(TIMEOUT, || gids().iter().any(is_the_pods));
        assert_eq!(chosen(gids()), alone);
        assert_eq!(chosen(pod.gids()).address, POD_ADDRESS);
    }
}
