//! A process's memory and descriptors over time, and whether they grow.

use std::fs;

use anyhow::{Context, Result, ensure};
use te_testkit::status_field;

const ALLOWED_KIB: u64 = 8 << 10;
/// A donor is frozen early on, so the early peak may lack the connections to it.
const ALLOWED_DESCRIPTORS: u64 = 24;

/// Samples at even intervals, from the end of the warm-up on.
#[derive(Default)]
pub(crate) struct Footprint {
    kib: Vec<u64>,
    descriptors: Vec<u64>,
}

impl Footprint {
    pub(crate) fn sample(&mut self, pid: u32) -> Result<()> {
        // Not the program's own pages, which come in as rare paths first run.
        let anonymous = status_field(pid, "RssAnon").context("the process has ended")?;
        self.kib.push(anonymous.parse()?);
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd"))?.count();
        self.descriptors.push(descriptors as u64);
        Ok(())
    }

    pub(crate) fn describe(&self) -> String {
        let (kib, descriptors) = (ends(&self.kib), ends(&self.descriptors));
        format!(
            "{} to {} KiB, {} to {} descriptors",
            kib.0, kib.1, descriptors.0, descriptors.1
        )
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (what, samples, allowed) in [
            ("memory", &self.kib, ALLOWED_KIB),
            ("descriptors", &self.descriptors, ALLOWED_DESCRIPTORS),
        ] {
            let (early, late) = ends(samples);
            ensure!(late <= early + allowed, "growth in {what}: {samples:?}");
        }
        Ok(())
    }
}

/// The peak of the first fifth, and the median of the last. Both rise and fall with the faults,
/// and a master's with its role.
fn ends(samples: &[u64]) -> (u64, u64) {
    let window = samples.len().div_ceil(5);
    let mut last = samples[samples.len() - window..].to_vec();
    last.sort_unstable();
    let peak = samples[..window].iter().max();
    (*peak.unwrap_or(&0), *last.get(window / 2).unwrap_or(&0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_is_growth_and_a_spike_is_not() {
        let check = |kib: fn(u64) -> u64, descriptors: fn(u64) -> u64| {
            let kib = (0..100).map(kib).collect();
            let descriptors = (0..100).map(descriptors).collect();
            Footprint { kib, descriptors }.check()
        };
        check(|_| 9000, |at| if at == 95 { 90 } else { 20 }).unwrap();
        assert!(check(|at| 9000 + 200 * at, |_| 20).is_err());
        assert!(check(|_| 9000, |at| 20 + at / 2).is_err());
    }
}
