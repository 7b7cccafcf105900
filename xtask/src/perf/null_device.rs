//! The engine's own cost for each request, on an RDMA device that does nothing.

use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Plan;
use super::figures::{Section, Table, digits, verdict};
use super::service::report_of;

#[derive(Deserialize)]
struct Run {
    shape: String,
    pages_per_second: f64,
    allocations_per_batch: f64,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let examples = plan
        .programs
        .rdma
        .as_ref()
        .context("this build has no RDMA")?;
    let runs: Vec<Run> = report_of(&mut Command::new(&examples.null_device))?;
    let rows = runs.into_iter().map(|run| {
        let millions = run.pages_per_second / 1e6;
        [
            run.shape,
            digits(millions),
            digits(run.allocations_per_batch),
            verdict(millions >= 5.0, 5),
        ]
    });
    let method = "One thread submits reads of 64 KiB pages through Peer::submit to one RDMA worker. No byte moves.";
    let mut section = Section::new("Requests a second", method);
    let headings = ["batch", "million pages/s", "allocations a batch", "goal"];
    section.tables.push(Table::new(headings, rows));
    Ok(section)
}
