//! The private parsers, for the targets in `testing/fuzz`.

use rustix::thread::CpuSet;

use crate::topology::sysfs;

/// Checks that a list of CPUs holds none that a CPU set cannot.
pub fn read_sysfs_list(text: &str) {
    assert!(sysfs::numbers(text).iter().all(|&n| n < CpuSet::MAX_CPU));
}
