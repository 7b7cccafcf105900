//! What the kernel says of a process in `/proc/PID/status`.

use std::fs;

/// The first word of the field `name`, unless the process has ended.
pub fn status_field(process: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let value = (status.lines()).find_map(|it| it.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(Into::into)
}

/// A size among those fields, such as `RssAnon`.
pub fn status_kib(process: u32, name: &str) -> usize {
    let kib = status_field(process, name).and_then(|it| it.parse().ok());
    kib.unwrap_or_else(|| panic!("process {process} has ended, or has no size {name}"))
}
