//! The one layer that turns Mooncake's arguments and variables into an [`EngineConfig`].

#[cfg(feature = "rdma")]
mod rdma;
mod unread;
mod variables;

use std::{env, sync::Once, time::Duration};

use tracing::warn;
use transport_core::Topology;

use self::variables::{Variables, expected, text, within};
use crate::{EngineConfig, PeerAddress, PriorityMatrix, Protocol, Result, Secret, TransferError};

/// Long enough for servers that are started together, on other hosts, to come up.
const START_TIMEOUT: Duration = Duration::from_secs(60);

impl EngineConfig {
    /// The settings that Mooncake would take from these arguments of its `initialize`, and from the
    /// `MC_*` and `KVFERRY_*` variables. The engine itself never reads the environment.
    ///
    /// The host in `local_hostname` is [provisional](Self::is_host_provisional), and loopback if that
    /// is empty. Variables that only tune Mooncake get one warning. A bad value, or one that cannot
    /// be honoured, is an error that names its variable.
    pub fn from_mooncake(local_hostname: &str, metadata_server: &str) -> Result<Self> {
        let secret = Secret::from_env().map_err(|why| TransferError::Invalid(why.to_string()))?;
        Self::from_mooncake_with_secret(local_hostname, metadata_server, secret)
    }

    /// Like [`from_mooncake`](Self::from_mooncake), with `secret` in place of the secret's variables.
    pub fn from_mooncake_with_secret(
        local_hostname: &str,
        metadata_server: &str,
        secret: Option<Secret>,
    ) -> Result<Self> {
        let mut variables = Variables::new(env::vars_os());
        let mut config = configure(local_hostname.trim(), metadata_server, &mut variables)?;
        config.secret = secret;

        let ignored = unread::review(&variables)?;
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            for name in ignored {
                warn!("the variable {name} has no effect in kvferry");
            }
        });
        Ok(config)
    }

    /// Applies Mooncake's `protocol`. Unlike [`Protocols`](crate::Protocols), one name there does not
    /// rule the other transports out.
    pub fn set_mooncake_protocol(&mut self, protocol: &str) -> Result<()> {
        match protocol.trim().to_ascii_lowercase().as_str() {
            // Frameworks pass "rdma" on hosts with no device too.
            "" | "auto" | "rdma" => {}
            // `MC_FORCE_TCP` is set.
            "tcp" if self.protocols == Protocol::Tcp.into() => {}
            // The frameworks' default, which says only that there is no RDMA.
            "tcp" => self.protocols = "local,tcp".parse()?,
            list if list.contains(',') => self.protocols = list.parse()?,
            _ => {
                let reason = format!(
                    "there is no protocol {protocol:?}; use \"rdma\", \"tcp\" or \"local,tcp\""
                );
                return Err(TransferError::Invalid(reason).into());
            }
        }
        Ok(())
    }

    /// Applies Mooncake's `device_name`: the RDMA devices, with commas. An empty list changes nothing.
    pub fn set_mooncake_devices(&mut self, device_name: &str) {
        let devices = device_names(device_name);
        if !devices.is_empty() {
            #[cfg(feature = "rdma")]
            {
                self.rdma.devices = devices;
            }
            #[cfg(not(feature = "rdma"))]
            warn!("the choice of devices does nothing, since this build has no RDMA");
        }
    }

    /// Like [`set_mooncake_devices`](Self::set_mooncake_devices), with `MC_MS_FILTERS` in place of an
    /// empty list. That variable is the store's: another engine in its process may need other NICs.
    pub fn set_mooncake_store_devices(&mut self, device_name: &str) {
        match device_names(device_name).is_empty() {
            true => self.set_mooncake_devices(&env::var("MC_MS_FILTERS").unwrap_or_default()),
            false => self.set_mooncake_devices(device_name),
        }
    }
}

/// This host's priority matrix over the devices in Mooncake's `device_name`, or over all if that is
/// empty.
pub fn local_topology(device_name: &str) -> PriorityMatrix {
    let (topology, wanted) = (Topology::discover(), device_names(device_name));
    let mut nics = topology.nics();
    nics.retain(|nic| wanted.is_empty() || wanted.contains(nic));
    topology.matrix(&nics)
}

fn device_names(list: &str) -> Vec<String> {
    let names = list.split(',').map(str::trim);
    (names.filter(|name| !name.is_empty()).map(str::to_owned)).collect()
}

fn configure(name: &str, metadata: &str, variables: &mut Variables) -> Result<EngineConfig> {
    let mut config = EngineConfig {
        metadata: metadata.parse()?,
        start_timeout: (variables.get("KVFERRY_START_TIMEOUT", time)?).unwrap_or(START_TIMEOUT),
        ..EngineConfig::default()
    };
    read_metadata(&mut config, variables)?;
    let networks = variables.get("KVFERRY_TRUSTED_NETWORKS", |list| {
        list.parse()
            .map_err(|_| expected("networks such as 10.1.0.0/16, addresses, or `default`"))
    })?;
    config.trusted_networks = networks.unwrap_or_default();
    read_ports(&mut config, variables)?;
    read_address(&mut config, name, variables)?;
    read_transports(&mut config, variables)?;
    read_timeouts(&mut config, variables)?;
    #[cfg(feature = "rdma")]
    rdma::read(&mut config.rdma, variables)?;
    Ok(config)
}

fn time(text: &str) -> Result<Duration, TransferError> {
    let time = humantime::parse_duration(text).or_else(|_| text.parse().map(Duration::from_secs));
    time.map_err(|_| expected("a time such as 0, 20s or 5m"))
}

fn read_metadata(config: &mut EngineConfig, variables: &mut Variables) -> Result<()> {
    variables.read(
        "MC_METADATA_CLUSTER_ID",
        &mut config.directory.cluster_id,
        text,
    )?;
    let mut location = config.metadata.clone();
    if let Some(user) = variables.get("MC_REDIS_USERNAME", text)? {
        location = location.with_redis_user(user);
    }
    if let Some(password) = variables.secret("MC_REDIS_PASSWORD")? {
        location = location.with_redis_password(password);
    }
    if let Some(database) = variables.get("MC_REDIS_DB_INDEX", within(0..=255))? {
        location = location.with_redis_database(database);
    }
    let token = variables.secret("MC_METADATA_HTTP_TOKEN")?;
    let token = token
        .filter(|it| !it.trim().is_empty())
        .map(|it| it.parse());
    let unfit = |why| TransferError::Invalid(format!("MC_METADATA_HTTP_TOKEN: {why}"));
    config.metadata = location.with_token(token.transpose().map_err(unfit)?);
    Ok(())
}

/// Firewalls are opened for Mooncake's range, so it is the default here.
fn read_ports(config: &mut EngineConfig, variables: &mut Variables) -> Result<()> {
    let (mut least, mut most) = (15_000, 17_000);
    // The misspelt names came first, and the others win.
    for (names, bound) in [
        (["MC_MIN_PRC_PORT", "MC_MIN_RPC_PORT"], &mut least),
        (["MC_MAX_PRC_PORT", "MC_MAX_RPC_PORT"], &mut most),
    ] {
        for name in names {
            variables.read(name, bound, within(1024..=u16::MAX))?;
        }
    }
    if least > most {
        let problem = format!("MC_MIN_RPC_PORT ({least}) is above MC_MAX_RPC_PORT ({most})");
        return Err(TransferError::Invalid(problem).into());
    }
    config.free_ports = Some(least..=most);
    variables.read(
        "MC_HANDSHAKE_PORT",
        &mut config.default_peer_port,
        within(1..=u16::MAX),
    )?;
    Ok(())
}

/// As in Mooncake, a port in the name is only part of the name, unless the legacy switch is on.
fn read_address(config: &mut EngineConfig, name: &str, variables: &mut Variables) -> Result<()> {
    let advertised = variables.get("MC_TCP_BIND_ADDRESS", |host| {
        PeerAddress::with_default_port(host, 0)
    })?;
    let is_legacy = variables.is_set("MC_LEGACY_RPC_PORT_BINDING");
    config.prefers_ipv6 = variables.is_set("MC_USE_IPV6");
    config.is_host_provisional = true;
    if name.is_empty() {
        return Ok(());
    }

    let named = PeerAddress::with_default_port(name, config.default_peer_port);
    if config.metadata.is_peer_to_peer() {
        config.listen = PeerAddress::new(named?.host(), 0);
        return Ok(());
    }
    config.name = Some(name.to_owned());
    if is_legacy {
        config.listen = named?;
        let is_exact = !config.listen.is_on_every_host();
        config.advertised_host = is_exact.then(|| config.listen.host().to_owned());
    } else if let Some(address) = advertised {
        config.listen = PeerAddress::new(address.host(), 0);
        config.advertised_host = Some(address.host().to_owned());
    } else if let Ok(address) = named {
        config.listen = PeerAddress::new(address.host(), 0);
    }
    Ok(())
}

fn read_transports(config: &mut EngineConfig, variables: &mut Variables) -> Result<()> {
    for (name, only) in [
        ("MC_FORCE_HCA", Protocol::Rdma),
        ("MC_FORCE_TCP", Protocol::Tcp),
    ] {
        if variables.is_set(name) {
            config.protocols = only.into();
        }
    }
    for name in ["MC_TCP_MAX_CONNECTIONS_PER_PEER", "MC_TCP_LANES_PER_PEER"] {
        variables.read(name, &mut config.tcp_connections, within(1..=64))?;
    }
    Ok(())
}

/// Of two that contradict each other, the later wins.
fn read_timeouts(config: &mut EngineConfig, variables: &mut Variables) -> Result<()> {
    // Mooncake's default is -1, for none.
    #[cfg(feature = "rdma")]
    if let Some(seconds @ 1..) = variables.get("MC_SLICE_TIMEOUT", within(-1..=65_535i64))? {
        config.set_rdma_path_timeout(Duration::from_secs(seconds.unsigned_abs()));
    }
    for name in ["MC_TRANSFER_TIMEOUT", "MC_TCP_PROGRESS_TIMEOUT_SEC"] {
        let seconds = |text: &str| within(1..=86_400)(text).map(Duration::from_secs);
        variables.read(name, &mut config.timeout, seconds)?;
    }
    #[cfg(feature = "rdma")]
    if let Some(time) = variables.get("KVFERRY_RDMA_PATH_TIMEOUT", time)? {
        config.set_rdma_path_timeout(time);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORE: &str = "memory://mooncake";

    fn configured(name: &str, metadata: &str, variables: &[(&str, &str)]) -> Result<EngineConfig> {
        configure(
            name,
            metadata,
            &mut Variables::new(variables.iter().copied()),
        )
    }

    #[test]
    fn a_name_gives_the_host_but_not_the_port() {
        let legacy = [("MC_LEGACY_RPC_PORT_BINDING", "0")];
        let bound = [("MC_TCP_BIND_ADDRESS", "127.0.0.9")];
        for (name, metadata, variables, listen, is_named) in [
            ("", STORE, &[][..], "127.0.0.1:0", false),
            ("127.0.0.2:80", "P2PHANDSHAKE", &bound, "127.0.0.2:0", false),
            ("[::1]:80", STORE, &[], "[::1]:0", true),
            ("127.0.0.2:80", STORE, &legacy, "127.0.0.2:80", true),
            ("127.0.0.2", STORE, &legacy, "127.0.0.2:12001", true),
            ("pool/decode", STORE, &bound, "127.0.0.9:0", true),
        ] {
            let config = configured(name, metadata, variables).unwrap();
            assert_eq!(config.listen.to_string(), listen);
            assert_eq!(config.name.as_deref(), is_named.then_some(name));
        }
    }

    #[cfg(feature = "rdma")]
    #[test]
    fn a_longer_path_timeout_raises_the_timeout() {
        let (slice, ours) = ("MC_SLICE_TIMEOUT", "KVFERRY_RDMA_PATH_TIMEOUT");
        for (variables, expected) in [
            (&[(slice, "-1")][..], [7000, 10_000]),
            (&[(slice, "21")], [21_000, 30_000]),
            (
                &[(slice, "21"), ("MC_TRANSFER_TIMEOUT", "5")],
                [21_000, 5000],
            ),
            (&[(slice, "2"), (ours, " 500ms ")], [500, 10_000]),
            (
                &[(ours, "14"), ("MC_TRANSFER_TIMEOUT", "5")],
                [14_000, 20_000],
            ),
        ] {
            let config = configured("", STORE, variables).unwrap();
            let times = [config.rdma.path_timeout, config.timeout];
            assert_eq!(
                times.map(|time| time.as_millis()),
                expected,
                "{variables:?}"
            );
        }
    }

    #[test]
    fn variables_reach_their_settings_and_the_rest_are_singled_out() {
        let mut variables = Variables::new([
            ("MC_FORCE_TCP", ""),
            ("MC_METADATA_CLUSTER_ID", "blue\r"),
            ("MC_MIN_PRC_PORT", "2000"),
            ("MC_MAX_RPC_PORT", "2100"),
            ("MC_HANDSHAKE_PORT", "99"),
            ("MC_TRANSFER_TIMEOUT", "7"),
            ("MC_TCP_LANES_PER_PEER", "3"),
            ("MC_REDIS_DB_INDEX", "5"),
            ("MC_LOG_LEVEL", "INFO"),
            ("MC_TE_METRIC", "1"),
            ("HOME", "/"),
        ]);
        let config = configure("", STORE, &mut variables).unwrap();
        assert_eq!(config.protocols, Protocol::Tcp.into());
        assert_eq!(config.directory.cluster_id, "blue");
        assert_eq!(
            (config.free_ports, config.default_peer_port),
            (Some(2000..=2100), 99)
        );
        assert_eq!((config.timeout.as_secs(), config.tcp_connections), (7, 3));
        assert_eq!(unread::review(&variables).unwrap(), ["MC_TE_METRIC"]);
    }

    #[test]
    fn mooncakes_protocol_narrows_the_transports_and_yields_to_a_variable() {
        for (protocol, variables, expected) in [
            ("rdma", &[][..], Some("auto")),
            (" TCP", &[], Some("local,tcp")),
            ("tcp", &[("MC_FORCE_TCP", "1")], Some("tcp")),
            ("rdma,tcp", &[], Some("rdma,tcp")),
            ("nvlink", &[], None),
        ] {
            let mut config = configured("", STORE, variables).unwrap();
            let set = config.set_mooncake_protocol(protocol).ok();
            let protocols = set.map(|()| config.protocols.to_string());
            assert_eq!(protocols.as_deref(), expected);
        }
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (name, value) in [
            ("MC_MIN_RPC_PORT", "20000"),
            ("MC_REDIS_DB_INDEX", "first"),
            ("MC_TCP_BIND_ADDRESS", "a b"),
            ("KVFERRY_START_TIMEOUT", "soon"),
        ] {
            let error = configured("", STORE, &[(name, value)]).unwrap_err();
            assert!(error.to_string().starts_with(name), "{error}");
        }
    }
}
