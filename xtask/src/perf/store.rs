//! The store through Mooncake's Python interface, on both projects' modules.

use std::collections::HashMap;
use std::net::TcpStream;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Plan;
use super::figures::{Comparison, Figure, Section};
use super::programs::Mooncake;
use super::service::{Service, report_of};
use crate::cargo;

/// The names that the script gives, with their units and goals.
const WORK: [(&str, &str, f64); 8] = [
    ("get 32 x 4 KiB", "GB/s", 12.0),
    ("put 32 x 4 KiB", "GB/s", 8.0),
    ("get 256 x 20 KiB", "GB/s", 9.0),
    ("put 256 x 20 KiB", "GB/s", 8.0),
    ("get 128 x 1280 KiB", "GB/s", 3.5),
    ("put 128 x 1280 KiB", "GB/s", 2.8),
    ("exists of 256", "keys/s", 2.5),
    ("get 1 x 4 KiB", "calls/s", 2.5),
];

/// Its default, which is free in the namespace.
const THEIR_MASTER: &str = "127.0.0.1:50051";

#[derive(Deserialize)]
struct Measured {
    rate: f64,
    busy_cores: f64,
}

type Figures = [Figure; WORK.len()];

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let mooncake = plan
        .programs
        .mooncake
        .as_ref()
        .context("Mooncake is not installed")?;
    let (mut ours, mut theirs) = (Figures::default(), Figures::default());
    for _ in 0..plan.rounds {
        let (master, address) = Service::master(plan)?;
        run(mooncake, "kvferry.store", &address, &mut ours)?;
        drop(master);

        let mut master = Service::spawn(mooncake.program("mooncake_master", "")?)?;
        master.wait_for(|_| TcpStream::connect(THEIR_MASTER).ok())?;
        run(mooncake, "mooncake.store", THEIR_MASTER, &mut theirs)?;
    }

    let method = "One Python thread, a master and a donor process, over loopback TCP. The bytes are checked.";
    let mut section = Section::new("Store", method);
    for (((work, unit, goal), ours), theirs) in WORK.into_iter().zip(&ours).zip(&theirs) {
        let comparison = Comparison::new((work, unit), ours, ("Mooncake", theirs), Some(goal));
        section.comparisons.push(comparison);
    }
    Ok(section)
}

fn run(mooncake: &Mooncake, module: &str, master: &str, figures: &mut Figures) -> Result<()> {
    let mut python = mooncake.python()?;
    python.arg(cargo::root().join("xtask/src/perf/time_store.py"));
    let report: HashMap<String, Measured> = report_of(python.args([module, master]))?;
    for ((work, unit, _), figure) in WORK.into_iter().zip(figures) {
        let measured = report
            .get(work)
            .with_context(|| format!("no figure for {work}"))?;
        match unit {
            "GB/s" => figure.add_throughput(measured.rate, measured.busy_cores),
            _ => figure.add(measured.rate),
        }
    }
    Ok(())
}
