//! The command over real verbs.

#![cfg(feature = "rdma")]

#[path = "cli/kvferry.rs"]
mod kvferry;
#[path = "lab/memory.rs"]
mod memory;

use kvferry::{across_every_gpu, command, report, serve, shares};
use te_testkit::{gpu, lab};

const SMALL: &str = "--threads=1 --batch_size=8 --block_size=70001 --buffer_size=1MiB";

/// A verified run from all of side A to all of side B, and its report.
fn between_the_sides(variables: &str, flags: &str) -> serde_json::Value {
    let (ours, theirs) = (lab::side_a().join(","), lab::side_b().join(","));
    let (_target, address) = serve(&format!(
        "bench --mode=target {SMALL} --device_name={theirs}"
    ));
    let initiator = format!("{SMALL} --device_name={ours} --segment_id={address} --verify");
    report(&format!("{variables} bench {initiator} {flags}")).0
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn a_run_takes_every_cable_whether_or_not_dead_paths_report_errors() {
    // Both sides are on one host, where `auto` would use shared memory.
    for (retries, work) in [
        (6, "--operation=read --protocol=rdma,tcp"),
        (7, "--operation=write --protocol=rdma,tcp"),
    ] {
        let report = between_the_sides(
            &format!("KVFERRY_RDMA_RETRY_COUNT={retries}"),
            &format!("{work} --duration=6"),
        );
        assert_eq!(report["transport"], "rdma");
        let shares = shares(&report["nics"]);
        assert_eq!(shares.len(), lab::side_a().len());
        // Paths connect as they are needed, so one cable may have a head start.
        assert!(
            !lab::is_guest() || shares.iter().all(|&(_, share)| share > 0.25),
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn with_every_nic_failed_a_run_goes_on_over_tcp() {
    let faults: Vec<_> = lab::side_a()
        .iter()
        .map(|nic| format!("{nic}=failed"))
        .collect();
    let variable = format!("KVFERRY_INJECT={}", faults.join(","));
    let report = between_the_sides(&variable, "--protocol=rdma,tcp --duration=300ms");
    assert_eq!(report["transport"], "tcp");
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn every_gpu_is_reached_over_rdma() {
    let on = |devices: Vec<String>| {
        let devices = devices.join(",");
        format!(
            "{}=1 MC_FORCE_HCA=1 MC_TE_FILTERS={devices}",
            gpu::HOST_ACCESS
        )
    };
    let (report, _) = across_every_gpu(&on(lab::side_b()), &on(lab::side_a()));
    assert_eq!(report["transport"], "rdma");
    assert!(
        gpu::is_real() || shares(&report["buffers"]).len() == 8,
        "{report}"
    );
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn a_replay_with_evictions_runs_over_rdma() {
    let (report, _) =
        report("replay --requests 100 --capacity 2MiB --concurrency 4 --protocol rdma");
    assert_eq!(report["transport"], "rdma");
    assert!(report["hit_blocks"].as_u64() > Some(0));
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn the_doctor_shows_what_the_filtered_devices_will_use() {
    let nic = lab::side_b().remove(0);
    let port = |variables: &str| {
        let (report, _) = report(&format!("MC_MS_FILTERS={nic} {variables} doctor"));
        let mut ports = report["rdma"]["ports"].as_array().unwrap().iter();
        assert!(ports.clone().all(|port| port["device"] == nic), "{report}");
        ports.find(|port| port["selected"] == true).unwrap().clone()
    };
    let usual = port("MC_PKEY_INDEX=0");
    assert!(
        usual["outage"].is_null() && usual["main"] == true,
        "{usual}"
    );
    assert!(usual["gbps"].as_f64() > Some(0.0), "{usual}");
    assert!(usual["page_bytes"].as_u64() >= Some(4096), "{usual}");
    assert!(
        usual["pkey"]["value"] == 0xffff || !lab::is_guest(),
        "{usual}"
    );

    let outage = port("MC_PKEY_INDEX=9999")["outage"].to_string();
    assert!(
        outage.contains("no P_Key at index 9999; the port has [0 = 0x"),
        "{outage}"
    );
}

#[test]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
fn the_doctor_shows_the_two_live_and_the_two_dead_paths() {
    let (ours, theirs) = (lab::side_a(), lab::side_b());
    let target = format!(
        "bench --mode=target {SMALL} --device_name={}",
        theirs.join(",")
    );
    let (_target, address) = serve(&target);
    let doctor = format!(
        "doctor {address} --device_name={} --timeout=30s",
        ours.join(",")
    );

    let (report, _) = report(&doctor);
    let paths = report["peer"]["paths"].as_array().unwrap();
    assert_eq!(paths.len(), ours.len() * theirs.len(), "{report}");
    for path in paths {
        let is_cabled =
            (ours.iter().zip(&theirs)).any(|(a, b)| path["local"] == *a && path["remote"] == *b);
        if is_cabled {
            assert!(
                path["state"] == "live" && path["latency_us"].as_f64() > Some(0.0),
                "{path}"
            );
        } else if lab::is_guest() {
            assert!(
                path["state"] == "down" && path["reason"].is_string(),
                "{path}"
            );
        }
    }
    for (index, transport) in ["rdma", "tcp"].into_iter().enumerate() {
        let trial = &report["peer"]["transports"][index];
        assert!(
            trial["transport"] == transport && trial["state"] == "live",
            "{trial}"
        );
    }
    if lab::is_guest() {
        let gid = &report["rdma"]["ports"][0]["gids"][1];
        assert!(
            gid["address"] == "10.7.0.1" && gid["chosen"] == true,
            "{report}"
        );
    }

    let nic = &ours[0];
    let cut_off =
        format!("KVFERRY_INJECT={nic}=failed {doctor} --device_name={nic} --protocol=rdma");
    let output = command(&cut_off).output().unwrap();
    assert_eq!(output.status.code(), Some(5), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("no path answers"));
}
