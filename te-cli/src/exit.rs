//! Exit statuses, for scripts that must tell one failure from another.

use std::fmt;

/// A failure with a status of its own. Any other has the status 1.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exit {
    Usage = 2,
    /// The master answers, and lacks what was looked for: a key, or any donor.
    Absent = 3,
    /// A value stays that was to be overwritten or removed.
    Kept = 4,
    /// The doctor has found a problem.
    Unhealthy = 5,
}

impl Exit {
    pub(crate) fn because(self, reason: impl fmt::Display) -> anyhow::Error {
        anyhow::Error::msg(Failure(self, reason.to_string()))
    }
}

pub(crate) fn status_of(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Failure(exit, _)) => *exit as u8,
        None => 1,
    }
}

#[derive(Debug)]
struct Failure(Exit, String);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}
