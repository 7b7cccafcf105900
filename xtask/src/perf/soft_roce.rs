//! Reads on one RDMA cable of the lab, against perftest's and Mooncake's.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::Plan;
use super::engine::Target;
use super::figures::{Comparison, Figure, KIB, MIB, Section, size};
use super::service::Service;
use crate::command::CommandExt;
use crate::lab::{SIDE_A, SIDE_B};

const BATCH: u64 = 64;
const SECONDS: u64 = 4;
const MIB_PER_GB: f64 = 1e9 / MIB as f64;
const PERFTEST_PORT: u16 = 18515;

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let (near, far) = (first_device(SIDE_A)?, first_device(SIDE_B)?);
    let flags = format!(
        "--protocol=rdma --threads=1 --batch_size={BATCH} --buffer_size={} --device_name={near}",
        BATCH * 64 * KIB
    );
    let on_far_side = format!("--device_name={far}");
    let target = Target::ours(plan, &flags, &on_far_side)?;
    let work = format!("--operation=read --duration={SECONDS}");

    let method =
        format!("{near} reads from {far}: one thread, batches of {BATCH}, rounds of {SECONDS} s.");
    let mut section = Section::new("Engine on RDMA", method);
    for block in [4 * KIB, 64 * KIB] {
        let [mut ours, mut perftest, mut theirs] = <[Figure; 3]>::default();
        for _ in 0..plan.rounds {
            ours.add(target.run_ours(plan, block, &work)?.gb_per_second * MIB_PER_GB);
            perftest.add(ib_read_bw(&near, &far, block)?);
            if let Some(mooncake) = &plan.programs.mooncake {
                let mooncake = &mooncake.on_rdma();
                // Its target polls while idle, so it must not be there in the others' rounds.
                let target = Target::theirs(plan, mooncake, &flags, &on_far_side)?;
                theirs.add(target.run_theirs(mooncake, block, BATCH, &work)? * MIB_PER_GB);
            }
        }
        let work = format!("read {}", size(block));
        let compare = |against, goal| Comparison::new((&work, "MiB/s"), &ours, against, goal);
        section
            .comparisons
            .push(compare(("ib_read_bw", &perftest), Some(0.9)));
        let has_mooncake = plan.programs.mooncake.is_some();
        section
            .comparisons
            .extend(has_mooncake.then(|| compare(("Mooncake", &theirs), None)));
    }
    Ok(section)
}

fn first_device(side: &str) -> Result<String> {
    let devices = env::var(side).context("this is not the lab")?;
    Ok(devices.split(',').next().unwrap_or_default().into())
}

/// In MiB/s.
fn ib_read_bw(near: &str, far: &str, block: u64) -> Result<f64> {
    let on = |device| {
        let flags =
            format!("-d {device} -s {block} -D {SECONDS} -p {PERFTEST_PORT} -F --output=bandwidth");
        let mut command = Command::new("ib_read_bw");
        command.args(flags.split(' '));
        command
    };
    // It serves one connection, so a probe would use it up.
    let listening = format!(":{PERFTEST_PORT:04X} 00000000:0000 0A");
    let mut server = Service::spawn(on(far))?;
    server.wait_for(|_| fs::read_to_string("/proc/net/tcp").ok()?.find(&listening))?;
    let output = on(near).arg("127.0.0.1").read()?;
    let rate = output.lines().find_map(|line| line.trim().parse().ok());
    rate.with_context(|| format!("ib_read_bw gave no result:\n{output}"))
}
