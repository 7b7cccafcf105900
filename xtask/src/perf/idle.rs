//! The CPU time of a store that nobody uses.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::figures::{Section, Table, verdict};
use super::service::Service;
use super::{Plan, cpu};

const SPELL: Duration = Duration::from_secs(3);

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let (master, address) = Service::master(plan)?;
    let services = [
        ("master", master),
        ("node", Service::donor(plan, &address)?),
    ];
    let times = || services.each_ref().map(|(_, it)| cpu::time_of(it.id()));
    let before = times();
    thread::sleep(SPELL);

    let mut rows = Vec::new();
    for (((name, _), before), after) in services.iter().zip(before).zip(times()) {
        let share = 100.0 * after?.saturating_sub(before?).div_duration_f64(SPELL);
        rows.push([
            name.to_string(),
            format!("{share:.2}%"),
            verdict(share < 1.0, "under 1%"),
        ]);
    }
    let mut section = Section::new(
        "Idle",
        format!("A master and a node with no client, for {SPELL:?}."),
    );
    section
        .tables
        .push(Table::new(["process", "of a core", "goal"], rows));
    Ok(section)
}
