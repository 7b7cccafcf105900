use te_testkit::{Port, Process, Redis, TIMEOUT, eventually};

use crate::{
    failure,
    kvferry::{command, report, serve},
};

const SMALL: &str = "--threads=2 --batch_size=8 --block_size=70001 --buffer_size=1MiB";

#[test]
fn by_default_it_goes_through_shared_memory() {
    for operation in ["read", "write"] {
        let line = format!("bench {SMALL} -duration=100ms -operation {operation} -verify");
        let (report, _) = report(&line);
        assert_eq!(report["transport"], "local", "{report}");
    }
}

#[test]
fn alone_it_starts_a_target_and_prints_what_mooncakes_scripts_look_for() {
    for operation in ["read", "write"] {
        let (report, log) = report(&format!(
            "bench {SMALL} -duration=100ms -operation {operation} -verify --protocol=tcp \
             --report_unit=Mb --report_precision=1 --use_vram=false"
        ));
        assert_eq!(report["transport"], "tcp");
        assert_eq!(report["operation"], operation);
        assert_eq!(report["verified"], true);
        assert!(report["latency_us"]["p99"].as_f64() > Some(0.0));
        assert!(log.contains("started a target of our own"), "{log}");

        let megabits = report["gb_per_second"].as_f64().unwrap() * 8e3;
        let line = format!(
            "batch count {}, throughput {megabits:.1} Mb/s",
            report["batches"]
        );
        assert!(
            log.contains("Test completed: duration ") && log.contains(&line),
            "{log}"
        );
    }
}

fn find_each_other_through(url: &str) {
    let flags = format!("{SMALL} --protocol=tcp --metadata_server={url}");
    let (mut target, address) = serve(&format!(
        "bench --mode=target {flags} --local_server_name=127.0.0.2"
    ));
    assert!(address.starts_with("127.0.0.2:"), "{address}");

    let initiator = format!("bench {flags} --local_server_name=127.0.0.3 --segment_id=127.0.0.2");
    let (report, _) = report(&format!("{initiator} --duration=100ms --verify"));
    assert_eq!(report["verified"], true);
    assert_eq!(report["transport"], "tcp");

    assert!(target.terminate().success());
    assert!(failure(&initiator, 1).contains("no segment \"127.0.0.2\""));
}

#[test]
fn two_processes_meet_through_redis() {
    find_each_other_through(&Redis::start().url());
}

#[cfg(feature = "etcd")]
#[test]
fn two_processes_meet_through_etcd() {
    find_each_other_through(&te_testkit::Etcd::start().url());
}

#[test]
fn verification_fails_when_the_target_holds_other_bytes() {
    let flags = format!("{SMALL} --protocol=tcp");
    let (_target, address) = serve(&format!("bench --mode=target {flags}"));
    let initiator = format!("bench {flags} --segment_id={address}");
    let _scribbler = Process::spawn(command(&format!(
        "{initiator} --operation=write --duration=60"
    )));
    eventually(TIMEOUT, || {
        let run = command(&format!("{initiator} --duration=200ms --verify")).output();
        String::from_utf8_lossy(&run.unwrap().stderr).contains("verification failed")
    });
}

#[test]
fn mistakes_are_explained() {
    assert!(failure("bench threads=2", 2).contains("write `--threads=2`"));
    assert!(failure("bench --block_size=0", 2).contains("above zero"));

    let closed = Port::reserve();
    let log = failure(
        &format!(
            "KVFERRY_START_TIMEOUT=200ms bench --metadata_server=redis://:hunter2@{}",
            closed.address()
        ),
        1,
    );
    assert!(
        log.contains("unavailable") && !log.contains("hunter2"),
        "{log}"
    );

    let (_target, address) = serve(&format!("bench --mode=target {SMALL}"));
    let log = failure(&format!("bench --segment_id={address} --threads=1"), 1);
    assert!(log.contains("--buffer_size=8388608"), "{log}");
}
