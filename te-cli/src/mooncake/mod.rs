//! `kvferry mooncake PROGRAM`: a command under the name, the flags and the defaults of Mooncake's.

pub(crate) mod client;

use std::{convert::Infallible, env, ffi::OsString};

use anyhow::anyhow;
use clap::{Arg, Command};
pub(crate) use store_donor::mooncake::CLUSTER_VARIABLE;

use crate::logging::glog;

const EVERY_INTERFACE: &str = "0.0.0.0";

/// The word for each program, the command that serves it, and its name.
const PROGRAMS: [(&str, &str, &str); 4] = [
    ("master", "master", "mooncake_master"),
    ("client", "node", "mooncake_client"),
    (
        "metadata-server",
        "metadata-server",
        "mooncake_http_metadata_server",
    ),
    ("bench", "bench", "transfer_engine_bench"),
];

/// Replaces `mooncake PROGRAM` in `args` with its command, and gives the program's name.
pub(crate) fn take_prefix(args: &mut Vec<OsString>) -> Result<Option<&'static str>, clap::Error> {
    if args.get(1).is_none_or(|it| it != "mooncake") {
        return Ok(None);
    }
    let is_named = |(word, ..): &&(&str, _, _)| args.get(2).is_some_and(|it| it == word);
    let (_, command, name) = PROGRAMS.iter().find(is_named).ok_or_else(|| {
        let words = PROGRAMS.map(|(word, ..)| word).join(", ");
        crate::usage_error(anyhow!("`kvferry mooncake` takes one of {words}"))
    })?;
    args.splice(1..3, [command.into()]);
    Ok(Some(name))
}

/// [`crate::program`], as Mooncake's users know it.
pub(crate) fn program() -> Command {
    let everywhere = |flag: Arg| flag.default_value(EVERY_INTERFACE);
    let metadata_host = |flag| everywhere(flag).help("The address for the HTTP metadata routes");
    let program = crate::program()
        .mut_subcommand("master", |it| {
            (it.mut_arg("rpc_address", everywhere))
                .mut_arg("http_metadata_server_host", metadata_host)
        })
        .mut_subcommand("metadata-server", |it| it.mut_arg("host", everywhere))
        .mut_subcommand("node", client::augment);
    PROGRAMS
        .iter()
        .fold(program, |program, &(_, command, name)| {
            program.mut_subcommand(command, |it| {
                (it.display_name(name)
                    .override_usage(format!("{name} [OPTIONS]")))
                .version(concat!("version ", env!("CARGO_PKG_VERSION"), " (kvferry)"))
                .mut_args(glog::with_variable)
            })
        })
}

/// Has `--master` follow the cluster that Mooncake's variable names, unless it names one itself.
pub(crate) fn in_cluster(flag: Arg) -> Arg {
    let parse = |master: &str| Ok::<_, Infallible>(store_donor::mooncake::in_cluster(master));
    match flag.get_id() == "master" {
        true => flag.value_parser(parse),
        false => flag,
    }
}
