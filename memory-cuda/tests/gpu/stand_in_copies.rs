//! Which calls a put and a get make, on drivers that refuse this or that.

use std::{fs, process::Command, time::Duration};

use te_testkit::{Process, eventually_async, gpu::counts};

use crate::{
    Place::*,
    paged::{Shape, Store},
    *,
};

const GIB: usize = 1 << 30;
const MAX_CALLS_PER_GIB: usize = 1000;

/// In a network namespace of its own, whose loopback then carries nothing else.
#[test]
fn a_put_and_a_get_on_one_host_take_few_calls_and_no_socket() {
    let process = Process::role_under("unshare --map-root-user --net", frugal, [""; 0]);
    print!("{}", assert_succeeds(process));
}

te_testkit::role!(frugal);
#[tokio::main]
async fn frugal(_: &[String]) {
    let up = Command::new("sh")
        .args(["-c", "PATH=$PATH:/usr/sbin:/sbin ip link set lo up"])
        .status();
    assert!(up.unwrap().success());
    let shape = Shape::LONG_PIECES;
    let store = Store::start(shape.len() * 5 / 4, true).await;
    let mut source = store.cache(Gpu(0), shape, Some(1)).await;
    let mut target = store.cache(Gpu(0), shape, None).await;

    let spent = || (counts().calls, loopback_bytes());
    let start = spent();
    store.put("key", &mut source).await;
    let middle = spent();
    store.get("key", &mut target).await;
    for (name, before, after) in [("put", start, middle), ("get", middle, spent())] {
        let (calls, bytes) = (after.0 - before.0, after.1 - before.1);
        println!("the {name} of 1 GiB made {calls} driver calls and sent {bytes} bytes");
        assert!(calls < MAX_CALLS_PER_GIB * shape.len() / GIB && bytes < shape.len() / 50);
    }
    target.assert_holds(1);
    let maps = fs::read_to_string(format!("/proc/{}/maps", store.donor.as_ref().unwrap().id()));
    assert!(!maps.unwrap().contains("libcuda"), "the donor uses CUDA");
}

fn loopback_bytes() -> usize {
    let devices = fs::read_to_string("/proc/net/dev").unwrap();
    let (_, counters) = devices.split_once("lo:").unwrap();
    counters.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn where_the_driver_refuses_one_way_the_next_takes_over_with_one_line() {
    const BY_KERNEL: &str = "kernel takes long pieces";
    const BY_ENGINE: &str = "engine takes short pieces";
    const BOUNCED: &str = "through pinned buffers";
    for (version, refused, told, methods) in [
        ("13", "", &[][..], "batches, launches"),
        ("12.8", "", &[], "batches, launches"),
        ("12.4", "", &[BY_KERNEL], "launches"),
        ("13", "batch", &[BY_KERNEL], "launches"),
        ("13", "ptx", &[BY_ENGINE], "batches"),
        ("13", "wrong-kernel", &[BY_ENGINE], "batches"),
        ("13", "read-only-pin", &[BOUNCED], "batches, launches"),
        ("12.4", "ptx", &[BY_KERNEL, BY_ENGINE], "a call each"),
        (
            "13",
            "pin,pinned-alloc",
            &[BOUNCED, BOUNCED, BY_ENGINE, "pageable memory"],
            "a call each",
        ),
    ] {
        let settings = format!("env {}={version} {}={refused}", gpu::VERSION, gpu::REFUSE);
        let log = assert_succeeds(Process::role_under(&settings, refused_client, [""; 0]));
        let warnings: Vec<_> = log.lines().filter(|it| it.contains("WARN")).collect();
        let is_told = |what: &&str| warnings.iter().any(|line| line.contains(what));
        assert!(
            warnings.len() == told.len() && told.iter().all(is_told),
            "{settings}: {log}"
        );
        assert!(log.contains(&format!("by {methods}.")), "{settings}: {log}");
    }
}

te_testkit::role!(refused_client);
#[tokio::main]
async fn refused_client(_: &[String]) {
    log_warnings();
    let store = Store::start(128 << 20, true).await;
    let mut used = [0; 3];
    for (nth, shape) in [Shape::LONG_PIECES, Shape::SHORT_PIECES]
        .into_iter()
        .enumerate()
    {
        let (shape, prefix) = (Shape { keys: 8, ..shape }, nth.to_string());
        let mut source = store.cache(Gpu(0), shape, Some(1)).await;
        let mut target = store.cache(Gpu(0), shape, None).await;
        store.put(&prefix, &mut source).await;
        store.get(&prefix, &mut target).await;
        // What was touched is pinned by now, or has been refused.
        tokio::time::sleep(Duration::from_millis(100)).await;

        let before = counts();
        store.get(&prefix, &mut target).await;
        let after = counts();
        used[0] += after.batches - before.batches;
        used[1] += after.launches - before.launches;
        used[2] += (after.single_copies - before.single_copies) / shape.layers;
        target.assert_holds(1);
    }
    let methods = ["batches", "launches", "a call each"].into_iter().zip(used);
    let methods: Vec<_> = methods
        .filter_map(|(way, used)| (used > 0).then_some(way))
        .collect();
    println!("by {}.", methods.join(", "));
}

#[test]
fn lent_memory_is_pinned_in_steps_once_it_is_used_and_let_go_with_its_donor() {
    for is_donor_apart in [true, false] {
        assert_succeeds(Process::role(pinning_client, [is_donor_apart]));
    }
}

te_testkit::role!(pinning_client);
#[tokio::main]
async fn pinning_client(args: &[String]) {
    let shape = Shape {
        keys: 64,
        ..Shape::LONG_PIECES
    };
    let mut store = Store::start(2 * GIB, args[0] == "true").await;
    let mut source = store.cache(Host, shape, Some(1)).await;
    let mut target = store.cache(Gpu(0), shape, None).await;
    store.put("key", &mut source).await;
    assert_eq!(counts().registered_bytes, 0);

    store.get("key", &mut target).await;
    eventually_async(TIMEOUT, async || counts().registered_bytes >= shape.len()).await;
    store.get("key", &mut target).await;
    target.assert_holds(1);
    let counts_now = counts();
    assert!(
        counts_now.registered_bytes < 2 * shape.len(),
        "{counts_now:?}"
    );
    assert_eq!(
        (counts_now.longest_registration, counts_now.pageable_copies),
        (32 << 20, 0)
    );

    if let Ok(donor) = &mut store.donor {
        donor.kill();
        eventually_async(TIMEOUT, async || counts().registered_bytes == 0).await;
    }
}
