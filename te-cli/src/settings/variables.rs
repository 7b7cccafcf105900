//! `KVFERRY_<FLAG>`.

use std::{env, ffi::OsString};

use clap::{Arg, Command};

use super::Setting;

/// Kubernetes sets `NAME_PORT=tcp://…` in every pod for each service, and ours may well be called
/// `kvferry` or `kvferry-metrics`.
const SERVICE_LINKS: [&str; 3] = ["tcp://", "udp://", "sctp://"];
const SECRET: [&str; 2] = ["KVFERRY_SECRET", "KVFERRY_SECRET_FILE"];

pub(super) fn read(command: &Command) -> Vec<Setting<'_>> {
    let read = |(name, flag): (String, _)| {
        let origin = format!("KVFERRY_{}", name.to_ascii_uppercase());
        let value = meant(&origin, env::var_os(&origin)?)?;
        Some(Setting {
            flag,
            value,
            origin,
        })
    };
    super::of(command).filter_map(read).collect()
}

/// Whether variables that the command reads by itself settle `flag`. Those of the secret have
/// stricter rules than ours, and must win over the file all the same.
pub(super) fn preempt(flag: &Arg) -> bool {
    flag.get_id() == "secret_file" && SECRET.iter().any(|name| env::var_os(name).is_some())
}

fn meant(variable: &str, value: OsString) -> Option<OsString> {
    let Some(text) = value.to_str().map(str::trim) else {
        return Some(value);
    };
    let is_link =
        variable.ends_with("_PORT") && SERVICE_LINKS.iter().any(|link| text.starts_with(link));
    (!text.is_empty() && !is_link).then(|| text.into())
}
