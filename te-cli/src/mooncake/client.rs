//! From the flags of `mooncake_client` to those of `kvferry node`.

use std::{env, ffi::OsString};

use anyhow::Result;
use clap::{ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};
use store_donor::{DiskConfig, mooncake};
use transfer_engine::{PeerAddress, Protocols};

use super::EVERY_INTERFACE;
use crate::{
    gflags,
    ignored::{self, Handling, Ignored},
};

const IGNORED: &[Ignored] = &[
    Ignored {
        handling: Handling::Needless("attached processes read and write without the node's help"),
        flags: "local_buffer_size= start_offload_rpc_server=true threads=1",
    },
    Ignored {
        handling: Handling::Tuning,
        flags: "mmap_arena_pool_size=8589934592 use_mmap_arena_allocator=false",
    },
];

// Not a doc comment, which would become the command's description.
#[derive(Debug, Args)]
#[command(rename_all = "snake_case", next_help_heading = "Mooncake's flags")]
struct ClientFlags {
    /// The node's name, HOST or HOST:PORT; a wildcard is the address by which it reaches its master
    #[arg(long, default_value = EVERY_INTERFACE)]
    host: String,
    /// The port for setup_dummy, on 127.0.0.1 too
    #[arg(long, default_value_t = 50052)]
    port: u16,
    /// --capacity, with binary units [default: 4 GB]
    #[arg(long, value_name = "SIZE", value_parser = segment_size)]
    global_segment_size: Option<u64>,
    /// --master
    #[arg(long, value_name = "ADDRESS")]
    master_server_address: Option<String>,
    /// --device_name [default: the variable MC_MS_FILTERS, or all]
    #[arg(long, value_name = "NAMES")]
    device_names: Option<String>,
    /// --tenant
    #[arg(long, value_name = "NAME")]
    tenant_id: Option<String>,
    /// Use the disk that the variables MOONCAKE_OFFLOAD_* describe
    #[arg(long)]
    enable_offload: bool,
    /// Serve /health, /metrics and /metrics/summary
    #[arg(long)]
    enable_http_server: bool,
    /// The port for those
    #[arg(long, value_name = "PORT", default_value_t = 9300)]
    http_port: u16,
}

/// Gives `node` these flags beside its own, which win.
pub(super) fn augment(node: Command) -> Command {
    let node = node.mut_arg("protocol", |flag| {
        (flag.value_parser(protocols).default_value("tcp"))
            .help("tcp or rdma, for peers on other hosts; or a list such as rdma,tcp")
    });
    (ClientFlags::augment_args(node).mut_args(gflags::boolean)).args(ignored::flags(IGNORED))
}

/// The node's flags for those that are `given`, and for the defaults of the others.
pub(crate) fn translate(given: &ArgMatches) -> Result<[Vec<OsString>; 2]> {
    // A mistake has cut the parsing short, and the next pass will name it.
    let Ok(flags) = ClientFlags::from_arg_matches(given) else {
        return Ok(Default::default());
    };
    let host = Some(flags.host.trim()).filter(|it| !it.is_empty());
    let address = PeerAddress::with_default_port(host.unwrap_or(EVERY_INTERFACE), flags.port)?;
    let metrics_port = flags.enable_http_server.then_some(flags.http_port);
    // Probes and scripts ask for `localhost`.
    let everywhere = if address.host().contains(':') {
        "::"
    } else {
        EVERY_INTERFACE
    };
    let metrics_host =
        (metrics_port.is_some() && !address.is_on_every_host()).then_some(everywhere);
    // No flag of Mooncake's asks for these, so a variable or a file can narrow them.
    let mut defaults = vec![format!("--listen=:{}", address.port()).into()];
    defaults.extend(metrics_host.map(|it| format!("--metrics_host={it}").into()));
    let mut translated = [Vec::new(), defaults];
    let mut add = |theirs, ours: &str, value: String| {
        let is_default = given.value_source(theirs) != Some(ValueSource::CommandLine);
        let flag = (!value.is_empty()).then(|| format!("--{ours}={value}").into());
        translated[usize::from(is_default)].extend(flag);
    };
    let (capacity, master) = (flags.global_segment_size, flags.master_server_address);
    add("host", "local_server_name", address.to_string());
    add("port", "loopback-port", flags.port.to_string());
    add("global_segment_size", "capacity", text(capacity));
    add("master_server_address", "master", text(master));
    add("device_names", "device_name", text(flags.device_names));
    add("tenant_id", "tenant", text(flags.tenant_id));
    add("enable_http_server", "metrics_port", text(metrics_port));
    if flags.enable_offload {
        let disk = DiskConfig::from_mooncake(None)?;
        add(
            "enable_offload",
            "disk-dir",
            disk.folder.display().to_string(),
        );
        add("enable_offload", "disk-capacity", disk.capacity.to_string());
        add("enable_offload", "disk-objects", text(disk.max_objects));
    }
    Ok(translated)
}

fn text(value: Option<impl ToString>) -> String {
    value.map(|it| it.to_string()).unwrap_or_default()
}

fn segment_size(text: &str) -> Result<u64, &'static str> {
    mooncake::parse_size(text).ok_or("give a size, such as 4096, 16MB or 1.5GB")
}

/// Mooncake's daemon shares memory with its host, whichever of the two it is given.
fn protocols(text: &str) -> Result<Protocols> {
    let is_set = |name| env::var_os(name).is_some();
    let list = match &*text.trim().to_ascii_lowercase() {
        "tcp" | "rdma" if is_set("MC_FORCE_TCP") => "tcp",
        "rdma" if is_set("MC_FORCE_HCA") => "rdma",
        "tcp" => "local,tcp",
        "rdma" => "auto",
        _ => text,
    };
    Ok(list.parse()?)
}
