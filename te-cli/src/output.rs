//! Standard output, whose reader may be a terminal or may have left.

use std::{
    fmt,
    io::{self, Write},
    ops::ControlFlow,
};

use anyhow::{Context, Result};
use serde::Serialize;
use te_net::text::{one_line, printable_json};

/// Writes `bytes`, and breaks if the reader has gone, as `head` does once it has enough.
pub(crate) fn stream(bytes: &[u8]) -> Result<ControlFlow<()>> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(ControlFlow::Continue(())),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        Err(error) => Err(error).context("cannot write to standard output"),
    }
}

/// Prints `report` for a person, or as one line of JSON.
pub(crate) fn report(report: &(impl fmt::Display + Serialize), as_json: bool) -> Result<()> {
    let text = match as_json {
        true => json_line(report)?,
        false => (report.to_string().lines().map(|it| one_line(it) + "\n")).collect(),
    };
    stream(text.as_bytes()).map(drop)
}

/// `value` as a line that is safe to print, whatever keys and names it holds.
pub(crate) fn json_line(value: &impl Serialize) -> Result<String> {
    Ok(printable_json(&serde_json::to_string(value)?) + "\n")
}
