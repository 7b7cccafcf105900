//! Gets through shared memory, against the copy that they cannot do without.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use super::Plan;
use super::figures::{Comparison, Figure, Section};
use super::service::{Service, report_of};

const GOAL: f64 = 0.8;

/// In GB/s, for each round.
#[derive(Deserialize)]
struct Rates {
    /// By the objects in one call.
    gets: BTreeMap<u32, Vec<f64>>,
    threads: u32,
    memcpy_on_one: Vec<f64>,
    memcpy_on_all: Vec<f64>,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let (_master, master) = Service::master(plan)?;
    let mut node = plan.programs.kvferry("node --capacity=512MiB");
    node.args(["--master", &master]);
    let _node = Service::listening(node)?;
    let rates: Rates = report_of(Command::new(&plan.programs.same_host).arg(&master))?;

    let method = "One call at a time gets 256 objects from a node's process, in turns with memcpy \
                  of as many, on as many threads as copy for the call. The bytes are checked.";
    let mut section = Section::new("Same host", method);
    for (batch, gets) in rates.gets.into_iter().rev() {
        let (against, memcpy) = match batch {
            1 => ("memcpy, 1 thread".to_owned(), &rates.memcpy_on_one),
            _ => (
                format!("memcpy, {} threads", rates.threads),
                &rates.memcpy_on_all,
            ),
        };
        section.comparisons.push(Comparison::new(
            (&format!("get {batch} x 1.25 MiB"), "GB/s"),
            &Figure::from_iter(gets),
            (&against, &memcpy.iter().copied().collect()),
            (batch > 1).then_some(GOAL),
        ));
    }
    Ok(section)
}
