use te_testkit::gpu;

use crate::{
    failure,
    kvferry::{across_every_gpu, report, shares},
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
