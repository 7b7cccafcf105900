use std::{
    env,
    io::{self, IsTerminal},
};

use anyhow::{Result, anyhow};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// Logs to standard error. `KVFERRY_LOG` wins over `level`, and that over `MC_LOG_LEVEL`.
pub(crate) fn start(level: Option<LevelFilter>) -> Result<()> {
    let variable = env::var("MC_LOG_LEVEL")
        .ok()
        .filter(|text| !text.trim().is_empty());
    let named =
        |text: String| parse_level(&text).map_err(|why| anyhow!("MC_LOG_LEVEL={text:?}: {why}"));
    let level = level
        .or(variable.map(named).transpose()?)
        .unwrap_or(LevelFilter::INFO);
    let filter = EnvFilter::builder()
        .with_env_var("KVFERRY_LOG")
        .with_default_directive(level.into())
        .from_env_lossy();
    // A program that embeds the command may have a subscriber of its own.
    let _ = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .try_init();
    Ok(())
}

/// A level as glog or Python names it.
pub(crate) fn parse_level(text: &str) -> Result<LevelFilter, &'static str> {
    match &*text.trim().to_ascii_uppercase() {
        "TRACE" | "DEBUG" => Ok(LevelFilter::DEBUG),
        "INFO" => Ok(LevelFilter::INFO),
        "WARN" | "WARNING" => Ok(LevelFilter::WARN),
        "ERROR" | "CRITICAL" => Ok(LevelFilter::ERROR),
        _ => Err("the levels are DEBUG, INFO, WARNING and ERROR"),
    }
}
