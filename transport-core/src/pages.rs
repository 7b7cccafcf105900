//! The size of the pages that memory gets.
//!
//! A NIC maps a whole memory region in pages of one size: that of its smallest. So memory starts
//! and ends on a huge page, whatever its length.

use std::{fmt, fs, io, path::Path};

use crate::shared::SharedMemory;

/// A transparent huge page.
pub(crate) const HUGE_PAGE_LEN: usize = 2 << 20;

const TRANSPARENT: &str = "transparent_hugepage";

/// What to map for `len` bytes. Less than a huge page is not worth one.
pub(crate) fn padded(len: usize) -> usize {
    match len {
        ..HUGE_PAGE_LEN => len,
        _ => len.next_multiple_of(HUGE_PAGE_LEN),
    }
}

/// A size of the huge pages that an operator reserves, as with `vm.nr_hugepages`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePageSize {
    /// 2 MiB.
    Mib2,
    /// 512 MiB, on Arm with base pages of 64 KiB.
    Mib512,
    /// 1 GiB.
    Gib1,
}

impl HugePageSize {
    /// The size that is `bytes` long, if there is one.
    pub fn from_bytes(bytes: u64) -> Option<Self> {
        let mut sizes = [Self::Mib2, Self::Mib512, Self::Gib1].into_iter();
        sizes.find(|size| size.bytes() as u64 == bytes)
    }

    /// The length of a page.
    pub fn bytes(self) -> usize {
        match self {
            Self::Mib2 => 2 << 20,
            Self::Mib512 => 512 << 20,
            Self::Gib1 => 1 << 30,
        }
    }

    pub(crate) fn remedy(self) -> String {
        let pool = self.pool();
        format!("As root, raise the number in /sys/kernel/mm/{pool}/nr_hugepages.")
    }

    fn pool(self) -> String {
        format!("hugepages/hugepages-{}kB", self.bytes() >> 10)
    }
}

impl fmt::Display for HugePageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mib2 => "2 MiB",
            Self::Mib512 => "512 MiB",
            Self::Gib1 => "1 GiB",
        })
    }
}

/// The pages that lent memory will get on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageForecast {
    /// The length of a page.
    pub page_bytes: usize,
    /// Why, as a clause.
    pub reason: String,
    /// What to do, as a sentence, if the pages are small or none is free.
    pub remedy: Option<String>,
}

/// What came of asking for one huge page of shared memory.
#[derive(Debug)]
pub(crate) enum Trial {
    Granted,
    Refused(io::Error),
    /// Lent memory will be private.
    CannotShare,
}

impl PageForecast {
    /// For memory in `reserved` pages, or else in the default ones. This tries a page, and may block.
    pub fn for_lent_memory(reserved: Option<HugePageSize>) -> Self {
        let settings = Path::new("/sys/kernel/mm");
        match reserved {
            Some(size) => Self::reserved(settings, size),
            None => Self::transparent(settings, SharedMemory::try_huge_page()),
        }
    }

    fn reserved(settings: &Path, size: HugePageSize) -> Self {
        let pool = settings.join(size.pool());
        let count = |name| read(&pool.join(name)).parse().unwrap_or(0_u64);
        let free = count("free_hugepages").saturating_sub(count("resv_hugepages"));
        Self {
            page_bytes: size.bytes(),
            reason: format!("reserved pages are asked for, of which {free} are free"),
            remedy: (free == 0).then(|| size.remedy()),
        }
    }

    fn transparent(settings: &Path, trial: Trial) -> Self {
        let setting = |name| read(&settings.join(TRANSPARENT).join(name));
        let (name, wanted) = match trial {
            Trial::CannotShare => ("enabled", "madvise"),
            _ => ("shmem_enabled", "advise"),
        };
        // It is a list such as `always [madvise] never`.
        let modes = setting(name);
        let mode = modes.split(['[', ']']).nth(1).unwrap_or("never");
        let huge = |reason| Self {
            page_bytes: HUGE_PAGE_LEN,
            reason,
            remedy: None,
        };
        let small = |reason, remedy| Self {
            page_bytes: rustix::param::page_size(),
            reason,
            remedy: Some(remedy),
        };
        let allow = format!("As root, `echo {wanted} > /sys/kernel/mm/{TRANSPARENT}/{name}`.");
        match trial {
            _ if setting("hpage_pmd_size").parse() != Ok(HUGE_PAGE_LEN) => small(
                "the kernel has no transparent huge pages of 2 MiB".into(),
                "Reserve huge pages, and set MC_STORE_USE_HUGEPAGE=1.".into(),
            ),
            _ if !["never", "deny"].contains(&mode) => huge(format!("{name} is {mode}")),
            Trial::Granted => huge("the kernel grants them on request (MADV_COLLAPSE)".into()),
            Trial::Refused(cause) if mode == "never" => small(
                format!("{name} is never, and MADV_COLLAPSE, of Linux 6.1, fails: {cause}"),
                allow,
            ),
            _ => small(format!("{name} is {mode}"), allow),
        }
    }
}

fn read(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.trim().to_owned()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn settings(folder: &str, files: &[(&str, &str)]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        for (name, text) in files {
            fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
        root
    }

    #[test]
    fn the_forecast_follows_the_trial_and_the_kernels_settings() {
        let refused = || Trial::Refused(io::ErrorKind::InvalidInput.into());
        for (pmd, shmem, trial, is_huge, reason) in [
            (2, "advise [never]", Trial::Granted, true, "on request"),
            (2, "advise [never]", refused(), false, "Linux 6.1"),
            (2, "[advise] never", refused(), true, "is advise"),
            (2, "never [deny]", refused(), false, "is deny"),
            (2, "never [deny]", Trial::CannotShare, true, "is madvise"),
            (512, "[advise] never", Trial::Granted, false, "of 2 MiB"),
        ] {
            let files = [
                ("hpage_pmd_size", &*(pmd << 20).to_string()),
                ("enabled", "always [madvise] never"),
                ("shmem_enabled", shmem),
            ];
            let forecast = PageForecast::transparent(settings(TRANSPARENT, &files).path(), trial);
            assert!(forecast.reason.contains(reason), "{forecast:?}");
            assert_eq!(forecast.page_bytes == HUGE_PAGE_LEN, is_huge, "{reason}");
            assert_eq!(forecast.remedy.is_none(), is_huge, "{reason}");
        }
    }

    #[test]
    fn reserved_pages_that_are_promised_to_others_are_not_free() {
        for (promised, is_short) in [("3", false), ("4", true)] {
            let files = [("free_hugepages", "4"), ("resv_hugepages", promised)];
            let settings = settings("hugepages/hugepages-1048576kB", &files);
            let forecast = PageForecast::reserved(settings.path(), HugePageSize::Gib1);
            assert_eq!(forecast.page_bytes, 1 << 30);
            assert_eq!(forecast.remedy.is_some(), is_short);
        }
    }
}
