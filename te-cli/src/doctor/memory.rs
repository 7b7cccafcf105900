//! What the kernel allows this process in the way of memory.

use std::{fmt, fs};

use bytesize::ByteSize;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};
use serde::Serialize;
use store_donor::mooncake::reserved_pages;
use transfer_engine::PageForecast;

use super::findings::Findings;

/// Holds a list such as `always [madvise] never`.
const HUGE_PAGE_MODES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

#[derive(Debug, Serialize)]
pub(super) struct Memory {
    /// `None` is no limit.
    locked_limit_bytes: Option<u64>,
    /// Whether the process has `CAP_IPC_LOCK`, to which the limit does not apply.
    exempt_from_limit: bool,
    transparent_huge_pages: Option<String>,
    /// The size of the pages that lent memory would get, unless the settings for them are bad.
    pub(super) lent_page_bytes: Option<usize>,
}

impl Memory {
    pub(super) fn examine(nics: usize, findings: &mut Findings) -> Self {
        let modes = fs::read_to_string(HUGE_PAGE_MODES).unwrap_or_default();
        let reserved = reserved_pages().inspect_err(|error| {
            findings.problem(error, "A node does not start with that setting.");
        });
        let forecast = reserved.ok().map(PageForecast::for_lent_memory);
        if let Some(PageForecast {
            page_bytes,
            reason,
            remedy: Some(remedy),
            ..
        }) = &forecast
        {
            let what = format!("lent memory will lack huge pages, since {reason}");
            // Without reserved pages that were asked for, a node does not start.
            match nics > 0 || *page_bytes > rustix::param::page_size() {
                true => findings.warning(what, remedy),
                false => findings.note(what, remedy),
            }
        }
        let memory = Self {
            lent_page_bytes: forecast.map(|forecast| forecast.page_bytes),
            locked_limit_bytes: getrlimit(Resource::Memlock).current,
            exempt_from_limit: capabilities(None)
                .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)),
            transparent_huge_pages: modes.split(['[', ']']).nth(1).map(str::to_owned),
        };
        memory.judge(nics, findings);
        memory
    }

    fn judge(&self, nics: usize, findings: &mut Findings) {
        // Each device counts a registered byte once more.
        if let Some(limit) = self.locked_limit_bytes.filter(|_| !self.exempt_from_limit)
            && let Some(share) = limit.checked_div(nics as u64)
        {
            findings.warning(
                format!("the locked-memory limit lets a node register at most {}", ByteSize(share)),
                "Lift it: `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, or Docker's --ulimit memlock=-1.",
            );
        }
        if self.transparent_huge_pages.as_deref() == Some("never") {
            findings.note(
                "transparent huge pages are off, so memory is slower to touch and to register",
                &format!("As root, `echo madvise > {HUGE_PAGE_MODES}`."),
            );
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = match (
            self.locked_limit_bytes.map(ByteSize),
            self.exempt_from_limit,
        ) {
            (None, _) => "none".to_owned(),
            (Some(limit), false) => limit.to_string(),
            (Some(limit), true) => format!("{limit}, lifted by CAP_IPC_LOCK"),
        };
        let mode = self.transparent_huge_pages.as_deref().unwrap_or("unknown");
        writeln!(f, "Locked-memory limit: {limit}")?;
        writeln!(f, "Transparent huge pages: {mode}")?;
        match self.lent_page_bytes {
            Some(bytes) => writeln!(f, "Lent memory: pages of {}", ByteSize(bytes as u64)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_shared_by_the_devices_and_matters_only_where_it_binds() {
        let findings = |nics, exempt_from_limit| {
            let memory = Memory {
                locked_limit_bytes: Some(8 << 20),
                exempt_from_limit,
                transparent_huge_pages: None,
                lent_page_bytes: None,
            };
            let mut findings = Findings::default();
            memory.judge(nics, &mut findings);
            findings.to_string()
        };
        assert!(findings(4, false).contains("at most 2.0 MiB"));
        assert_eq!(
            [findings(0, false), findings(4, true)],
            ["No findings\n"; 2]
        );
    }
}
