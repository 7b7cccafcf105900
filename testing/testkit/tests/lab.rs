//! The lab as the test kit describes it.

use std::process::Command;

use te_testkit::{Port, Process, lab, role};

role!(namer);
fn namer(_: &[String]) {
    println!("side A is {:?}", lab::side_a());
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn a_role_runs_in_the_lab() {
    let mut child = Process::role(namer, [""]);
    assert_eq!(
        child.wait_for_line("side A"),
        format!("side A is {:?}", lab::side_a())
    );
    assert!(child.wait().success());
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn the_kernel_counts_the_queue_pairs_of_each_process() {
    // With no client, this server makes one queue pair, prints its address, and waits.
    let port = Port::reserve();
    let mut server = Command::new("stdbuf");
    server.args(["-oL", "ibv_rc_pingpong", "-d", &lab::side_b()[0]]);
    server.args(["-p", &port.number().to_string()]);
    let mut server = Process::spawn(server);
    server.wait_for_line("local address");
    assert_eq!(lab::queue_pairs_of(server.id()), 1);
    assert_eq!(lab::queue_pairs(), 0);
}
