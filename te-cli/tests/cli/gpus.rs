use memory_cuda::Cuda;
use te_testkit::gpu;

use crate::{
    failure,
    kvferry::{across_every_gpu, command, report, shares},
};

#[test]
fn threads_spread_over_every_gpu_and_wrap_round_a_target_with_fewer() {
    let (report, log) = across_every_gpu(&format!("{}=3", gpu::COUNT), "");
    let gpus = shares(&report["buffers"]);
    assert!(gpu::is_real() || gpus.len() == 8, "{report}");
    for (index, (name, share)) in gpus.into_iter().enumerate() {
        assert_eq!(name, format!("cuda:{index}"));
        assert!(
            share > 0.0 && log.contains(&format!("allocated 2.0 MiB on {name}")),
            "{log}"
        );
    }
}

#[test]
fn one_gpu_can_be_chosen_and_a_missing_one_is_named() {
    let flags = "--use_vram --threads=2 --batch_size=2 --duration=100ms --verify";
    let (report, _) = report(&format!("bench {flags} --gpu_id=0"));
    assert_eq!(shares(&report["buffers"]), [("cuda:0", 1.0)]);
    assert!(failure(&format!("bench {flags} --gpu_id=99"), 1).contains("99"));
}

#[test]
fn a_replay_on_a_gpu_hits_what_one_in_host_memory_does() {
    let flags = "--requests=60 --block-size=1000 --capacity=64MiB";
    let (on_host, _) = report(&format!("replay {flags}"));
    let (on_gpu, _) = report(&format!("replay {flags} --gpu=0"));
    assert_eq!(on_gpu["memory"], "cuda:0");
    assert_ne!(on_gpu["hit_blocks"], 0);
    assert_eq!(on_gpu["hit_blocks"], on_host["hit_blocks"]);
}

#[test]
fn a_replay_on_a_gpu_checks_its_bytes_while_requests_overlap_and_evict() {
    let line = "replay --gpu=0 --requests=200 --concurrency=8 --capacity=4MiB --protocol=tcp";
    let output = command(line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    for part in ["cuda:0", "get tcp, put tcp", "200 in"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_replay_says_why_it_cannot_use_a_gpu() {
    let replay = "replay --requests=1 --capacity=1MiB";
    let log = failure(&format!("{replay} --gpu=99"), 1);
    assert!(log.contains("--gpu 99: there is no GPU 99"), "{log}");
    let log = failure(&format!("{replay} --gpu -1"), 2);
    assert!(log.contains("-1 is not in 0..=1023"), "{log}");
    // This process has no stand-in, so only a machine's own driver loads here.
    if !gpu::is_real() && Cuda::load().is_err() {
        let log = failure(&format!("LD_LIBRARY_PATH= {replay} --gpu=0"), 1);
        assert!(
            log.contains("cannot use --gpu 0") && log.contains("driver"),
            "{log}"
        );
    }
}

#[test]
fn the_doctor_says_which_way_each_gpu_takes_and_why() {
    let ways = |refused: &str| {
        let (report, _) = report(&format!(
            "{}=1 {}={refused} doctor",
            gpu::COUNT,
            gpu::REFUSE
        ));
        let is_warned = report["findings"].to_string().contains("slower way");
        (
            report["gpus"][0]["ways"].as_array().unwrap().clone(),
            is_warned,
        )
    };
    let (best, is_warned) = ways("");
    assert_eq!(best.len(), 5);
    if gpu::is_real() {
        return;
    }
    assert!(
        !is_warned && best.iter().all(|way| way["reason"].is_null()),
        "{best:?}"
    );

    let (worse, is_warned) = ways("batch,read-only-pin,ipc-export");
    let taken: Vec<_> = worse
        .iter()
        .map(|way| way["takes"].as_str().unwrap())
        .collect();
    let expected = [
        "the copy kernel",
        "the copy kernel",
        "copied in place, once pinned",
        "through pinned buffers",
        "through host memory",
    ];
    assert_eq!((taken, is_warned), (expected.to_vec(), true));
    assert!(
        worse[0]["reason"]
            .as_str()
            .unwrap()
            .contains("NOT_SUPPORTED")
    );
}
