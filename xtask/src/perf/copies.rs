//! A put with three copies against a put with one, on donors that are some way off.

use std::collections::HashMap;
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Plan;
use super::figures::{Comparison, Figure, KIB, Section, size};
use super::service::report_of;

/// Three copies take under twice as long as one.
const GOAL: f64 = 0.5;
const PAGES: u64 = 4;
const PAGE: u64 = 20 * KIB;
const DELAY_MICROS: u64 = 1000;

#[derive(Deserialize)]
struct Measured {
    /// By the number of copies, for each round.
    put_micros: HashMap<u32, Vec<f64>>,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let mut program = Command::new(&plan.programs.copies);
    program.args([PAGES, PAGE, DELAY_MICROS].map(|it| it.to_string()));
    let Measured { put_micros } = report_of(&mut program)?;
    let figure = |copies| {
        let rounds = put_micros.get(&copies);
        let rates = rounds.map(|it| it.iter().map(|micros| 1e6 / micros).collect::<Figure>());
        rates.with_context(|| format!("no figure for {copies} copies"))
    };

    let method = format!(
        "One put at a time, over TCP, to a store of three donors in one process. Relays hold all \
         that goes to a donor or comes from it for {DELAY_MICROS} us. A round gives its median put."
    );
    let mut section = Section::new("Copies", method);
    let work = format!("put {PAGES} x {}, 3 copies", size(PAGE));
    section.comparisons.push(Comparison::new(
        (&work, "puts/s"),
        &figure(3)?,
        ("1 copy", &figure(1)?),
        Some(GOAL),
    ));
    Ok(section)
}
