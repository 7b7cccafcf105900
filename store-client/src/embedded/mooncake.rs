//! From the arguments of Mooncake's `setup`, and its variables, to an [`EmbeddedConfig`].

use std::collections::HashMap;
use std::env;
use std::sync::Once;
use std::time::Duration;

use store_donor::DiskConfig;
use store_donor::mooncake::{in_cluster, parse_size, reserved_pages};
use tracing::warn;
use transfer_engine::{Engine, EngineConfig, PeerAddress, Protocol};

use super::config::{EmbeddedConfig, OpenError};
use crate::Config;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_METRICS_PORT: u16 = 9300;

type Result<T> = std::result::Result<T, OpenError>;

/// What a setting must be, and how to read that.
type Kind<T> = (&'static str, fn(&str) -> Option<T>);

const SIZE: Kind<usize> = ("a size such as 4096, 16mb or 1.5gb", |text| {
    let bytes = isize::try_from(parse_size(text)?).ok()?;
    Some(bytes.unsigned_abs())
});
const COUNT: Kind<u32> = ("a whole number from 1", |text| {
    text.parse().ok().filter(|&it| it > 0)
});
const PORT: Kind<u16> = ("a port number", |text| text.parse().ok());
const NAME_PORT: Kind<u16> = ("a port number from 1", |text| {
    text.parse().ok().filter(|&it| it > 0)
});
const SWITCH: Kind<bool> = ("true or false", |text| match &*text.to_lowercase() {
    "1" | "true" | "yes" | "on" => Some(true),
    "0" | "false" | "no" | "off" => Some(false),
    _ => None,
});
const TIME: Kind<Duration> = ("a time such as 500ms, 20s or 2m", parse_time);
const TIMEOUT: Kind<Duration> = ("a time from 1ms to 24h, such as 20s", |text| {
    parse_time(text).filter(|it| (Duration::from_millis(1)..=LONGEST_TIMEOUT).contains(it))
});
/// Mooncake's word for no limit is a negative number.
const MILLISECONDS: Kind<Duration> = (COUNT.0, |text| match text.starts_with('-') {
    true => Some(LONGEST_TIMEOUT),
    false => Some(Duration::from_millis(COUNT.1(text)?.into()).min(LONGEST_TIMEOUT)),
});

impl EmbeddedConfig {
    /// The settings that Mooncake would take from the `arguments` of its `setup`, given as text, and
    /// from the `MC_*`, `MOONCAKE_*` and `KVFERRY_*` variables. Where those are silent, the client's
    /// are as in `client`.
    ///
    /// A bad value is an error that names its setting. One with no effect gets one warning.
    pub fn from_mooncake(
        arguments: &HashMap<String, String>,
        shared_engine: Option<Engine>,
        client: Config,
    ) -> Result<Self> {
        let given = Arguments(arguments);
        let master = in_cluster(given.text("master_server_addr"));
        let mut config = Self::new(&master, given.size("global_segment_size")?);
        config.staging_bytes = given.size("local_buffer_size")?;
        config.client = read_client(given, client)?;
        config.donor.disk = read_disk(given, config.donor.capacity)?;
        config.donor.reserved_pages =
            reserved_pages().map_err(|error| OpenError::Setting(error.to_string()))?;
        (config.name, config.engine) = read_engine(given, shared_engine.as_ref())?;
        config.shared_engine = shared_engine;

        let hand_over = variable("KVFERRY_HAND_OVER_TIMEOUT", TIME)?;
        config.hand_over_timeout = hand_over.unwrap_or(config.hand_over_timeout);
        if given.get("enable_client_http_server", SWITCH)? == Some(true) {
            let port = given.get("client_http_port", PORT)?;
            config.metrics_port = port.or(Some(DEFAULT_METRICS_PORT));
        }
        let [low, high] = ["MC_STORE_CLIENT_MIN_PORT", "MC_STORE_CLIENT_MAX_PORT"];
        let least = variable(low, NAME_PORT)?.unwrap_or(*config.name_ports.start());
        let most = variable(high, NAME_PORT)?.unwrap_or(*config.name_ports.end());
        config.name_ports = least..=most;
        if least > most {
            let problem = format!("{low} and {high} give no range of ports: {least} to {most}");
            return Err(OpenError::Setting(problem));
        }
        // It has no effect, since gets fill any memory.
        given.get("mem_pool_size", SIZE)?;
        if arguments.contains_key("ipc_socket_path") {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                warn!("ipc_socket_path has no effect: setup_dummy attaches to mooncake_client");
            });
        }
        Ok(config)
    }
}

fn read_client(given: Arguments<'_>, mut config: Config) -> Result<Config> {
    // It is not trimmed, lest two names become one.
    let tenant = given.0.get("tenant_id").map_or("", String::as_str);
    let unfit = |error| OpenError::Setting(format!("tenant_id is {tenant:?}, but {error}"));
    config.tenant = tenant.parse().map_err(unfit)?;
    config.timeout = match variable("KVFERRY_TIMEOUT", TIMEOUT)? {
        Some(timeout) => timeout,
        None => variable("MC_RPC_TIMEOUT_MS", MILLISECONDS)?.unwrap_or(config.timeout),
    };
    let exists_timeout = variable("KVFERRY_EXISTS_TIMEOUT", TIMEOUT)?;
    config.exists_timeout = exists_timeout.unwrap_or(config.exists_timeout);
    let bytes = variable("MC_STORE_LOCAL_HOT_CACHE_SIZE", SIZE)?;
    config.hot_cache_bytes = bytes.unwrap_or(config.hot_cache_bytes);
    let gets = variable("MC_STORE_LOCAL_HOT_ADMISSION_THRESHOLD", COUNT)?;
    config.hot_cache_admit_after = gets.unwrap_or(config.hot_cache_admit_after);
    Ok(config)
}

fn read_disk(given: Arguments<'_>, lent_bytes: usize) -> Result<Option<DiskConfig>> {
    static WARNED: [Once; 2] = [Once::new(), Once::new()];
    let folder = Some(given.text("ssd_offload_path")).filter(|it| !it.is_empty());
    match given.get("enable_ssd_offload", SWITCH)? {
        Some(true) if lent_bytes > 0 => {
            let disk = DiskConfig::from_mooncake(folder).map(Some);
            return disk.map_err(|error| OpenError::Setting(error.to_string()));
        }
        Some(true) => WARNED[0].call_once(|| {
            warn!(
                "enable_ssd_offload has no effect: a disk lies behind lent memory, and none is lent"
            );
        }),
        _ if folder.is_some() => WARNED[1].call_once(|| {
            warn!("ssd_offload_path has no effect: enable_ssd_offload is off");
        }),
        _ => {}
    }
    Ok(None)
}

/// The segment's name, and the settings of the store's own engine.
fn read_engine(given: Arguments<'_>, shared: Option<&Engine>) -> Result<(String, EngineConfig)> {
    let (name, metadata, protocol) = match shared {
        Some(it) if it.protocols().contains(&Protocol::Rdma) => ("", "P2PHANDSHAKE", "rdma"),
        Some(_) => ("", "P2PHANDSHAKE", "tcp"),
        None => (
            given.required("local_hostname")?,
            given.required("metadata_server")?,
            given.text("protocol"),
        ),
    };
    let mut config = EngineConfig::from_mooncake(name, metadata)?;
    config.set_mooncake_protocol(protocol)?;
    config.set_mooncake_store_devices(given.text("rdma_devices"));
    // Every rank of a host gives its store the same name, unless that has a port.
    if name.parse::<PeerAddress>().is_err() {
        config.name = None;
        config.listen = PeerAddress::new(config.listen.host(), 0);
    }
    Ok((name.to_owned(), config))
}

#[derive(Clone, Copy)]
struct Arguments<'a>(&'a HashMap<String, String>);

impl<'a> Arguments<'a> {
    fn text(self, name: &str) -> &'a str {
        self.0.get(name).map_or("", |text| text.trim())
    }

    fn required(self, name: &str) -> Result<&'a str> {
        let missing = || OpenError::Setting(format!("{name} is missing"));
        self.0.get(name).map(|it| it.trim()).ok_or_else(missing)
    }

    fn size(self, name: &str) -> Result<usize> {
        parse(name, self.required(name)?, SIZE)
    }

    fn get<T>(self, name: &str, kind: Kind<T>) -> Result<Option<T>> {
        unless_blank(name, self.text(name), kind)
    }
}

fn variable<T>(name: &str, kind: Kind<T>) -> Result<Option<T>> {
    let value = env::var_os(name).unwrap_or_default();
    unless_blank(name, value.to_string_lossy().trim(), kind)
}

fn unless_blank<T>(name: &str, text: &str, kind: Kind<T>) -> Result<Option<T>> {
    ((!text.is_empty()).then(|| parse(name, text, kind))).transpose()
}

fn parse<T>(name: &str, text: &str, (what, read): Kind<T>) -> Result<T> {
    read(text).ok_or_else(|| OpenError::Setting(format!("{name} must be {what}, not {text:?}")))
}

/// A time such as `500ms` or `1.5 h`. A bare number counts seconds.
fn parse_time(text: &str) -> Option<Duration> {
    let unit = text.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
    let number: f64 = text.strip_suffix(unit)?.parse().ok()?;
    let seconds = match &*unit.trim_start().to_lowercase() {
        "ms" => number / 1000.0,
        "" | "s" => number,
        "m" | "min" => number * 60.0,
        "h" => number * 3600.0,
        _ => return None,
    };
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
