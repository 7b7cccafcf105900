//! Puts and gets through shared memory, against the copy that they cannot do without.

use std::collections::HashMap;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Plan;
use super::figures::{Comparison, Figure, Section};
use super::service::{Service, report_of};

/// The names that the program gives, the threads that `memcpy` has against them, and the goals.
const WORK: [(&str, Threads, f64); 5] = [
    ("get 128 x 1.25 MiB", Threads::All, 0.8),
    ("get 16 x 1.25 MiB", Threads::All, 0.8),
    ("get 1 x 1.25 MiB", Threads::One, 0.6),
    ("get 512 x 80 x 8 KiB", Threads::All, 0.7),
    ("put 128 x 1.25 MiB", Threads::All, 0.4),
];

enum Threads {
    One,
    /// As many as copy for a large batch.
    All,
}

#[derive(Deserialize)]
struct Measured {
    threads: u32,
    /// In GB/s, for each round.
    rates: HashMap<String, Vec<f64>>,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let (_master, master) = Service::master(plan)?;
    let mut node = plan.programs.kvferry("node --capacity=1GiB");
    node.args(["--master", &master]);
    let _node = Service::listening(node)?;
    let Measured { threads, rates } =
        report_of(Command::new(&plan.programs.same_host).arg(&master))?;
    let figure = |work: &str| {
        let rounds = rates
            .get(work)
            .map(|it| it.iter().copied().collect::<Figure>());
        rounds.with_context(|| format!("no figure for {work}"))
    };

    let method = "One call at a time moves 320 MiB to or from a node's process, in turns with \
                  memcpy of as much in pieces of 1.25 MiB, on one thread against a single get, \
                  and else on as many as copy for the call. The bytes are checked.";
    let mut section = Section::new("Same host", method);
    for (work, memcpy_threads, goal) in WORK {
        let (against, memcpy) = match memcpy_threads {
            Threads::One => ("memcpy, 1 thread".to_owned(), figure("memcpy on one")?),
            Threads::All => (
                format!("memcpy, {threads} threads"),
                figure("memcpy on all")?,
            ),
        };
        let comparison = Comparison::new(
            (work, "GB/s"),
            &figure(work)?,
            (&against, &memcpy),
            Some(goal),
        );
        section.comparisons.push(comparison);
    }
    Ok(section)
}
