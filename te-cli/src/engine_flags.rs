use std::{fs, time::Duration};

use anyhow::{Context, Result};
use te_metrics::Exporter;
use tokio::process::Command;
use transfer_engine::{
    Engine, EngineConfig, PeerAddress, PriorityMatrix, Protocols, metadata::MasterAddress,
};

use crate::{admission_flags::AdmissionFlags, service::MetricsFlags, units};

const METADATA_VARIABLE: &str = "KVFERRY_METADATA_SERVER";

/// The flags of every command that runs a transfer engine.
#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", next_help_heading = "Engine")]
pub(crate) struct EngineFlags {
    /// Where names are looked up: P2PHANDSHAKE, redis://…, etcd://… or http://…
    // Parsed later, since clap would quote a password back in its error.
    #[arg(long, value_name = "URL", default_value = "P2PHANDSHAKE")]
    #[arg(env = METADATA_VARIABLE, hide_env_values = true)]
    metadata_server: String,
    /// This node's HOST or HOST:PORT; with a metadata store also its name [default: the address
    /// by which it reaches its master or that store]
    #[arg(long, value_name = "NAME")]
    local_server_name: Option<String>,
    /// Exactly where to listen, whatever the name: HOST, HOST:PORT, or :PORT to fix only the port
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// The transports allowed, best first: auto, rdma, tcp, or a list such as local,tcp [default: auto]
    #[arg(long)]
    protocol: Option<Protocols>,
    /// The RDMA devices to use, separated by commas [default: the variable MC_MS_FILTERS, or all]
    #[arg(long, value_name = "NAMES")]
    device_name: Option<String>,
    /// Find the devices nearest to each NUMA node and GPU in sysfs; if false, all count as near
    #[arg(long, default_value = "true")]
    auto_discovery: bool,
    /// A JSON file that says which devices suit which memory, in place of discovery
    #[arg(long, value_name = "FILE")]
    nic_priority_matrix: Option<String>,
    /// How long an RDMA path may be silent while no other to its peer answers, as when the fabric
    /// pauses [default: 7s]
    #[arg(long, value_name = "TIME", value_parser = units::seconds)]
    rdma_path_timeout: Option<Duration>,
    #[command(flatten)]
    pub(crate) admission: AdmissionFlags,
    #[command(flatten)]
    pub(crate) metrics: MetricsFlags,
}

/// An engine, and the metrics port that was asked for with it.
#[derive(Debug)]
pub(crate) struct Running {
    pub(crate) engine: Engine,
    pub(crate) metrics: Option<Exporter>,
}

impl EngineFlags {
    /// Waits for the metadata store and any `master` first.
    pub(crate) async fn start(&self, master: Option<&MasterAddress>) -> Result<Running> {
        let mut config = self.config()?;
        config.settle(master).await?;
        Ok(Running {
            metrics: self.metrics.serve(None, &config).await?,
            engine: Engine::start(config).await?,
        })
    }

    /// Gives a child process the same settings, on the host of `engine` and with a name of its own.
    pub(crate) fn pass_on(&self, engine: &Engine, child: &mut Command) {
        // Arguments are visible to every user of the host, and this may hold a password.
        child.env(METADATA_VARIABLE, &self.metadata_server);
        child.arg(format!(
            "--listen={}",
            PeerAddress::new(engine.local_addr().ip().to_string(), 0)
        ));
        child.args(
            self.protocol
                .iter()
                .map(|protocol| format!("--protocol={protocol}")),
        );
        self.admission.pass_on(child);
        child.arg(format!("--auto_discovery={}", self.auto_discovery));
        let path_timeout = (self.rdma_path_timeout).map(|time| format!("{}ns", time.as_nanos()));
        for (flag, value) in [
            ("device_name", &self.device_name),
            ("nic_priority_matrix", &self.nic_priority_matrix),
            ("rdma_path_timeout", &path_timeout),
        ] {
            child.args(value.iter().map(|value| format!("--{flag}={value}")));
        }
    }

    pub(crate) fn config(&self) -> Result<EngineConfig> {
        let name = self.local_server_name.as_deref().unwrap_or_default();
        let admission = self.admission.read()?;
        let mut config =
            EngineConfig::from_mooncake_with_secret(name, &self.metadata_server, admission.secret)?;
        config.trusted_networks = admission.trusted_networks;
        if let Some(protocol) = &self.protocol {
            config.protocols = protocol.clone();
        }
        // Unlike Mooncake we keep the port of a name that is an address, so that it can be fixed.
        let is_address = config.metadata.is_peer_to_peer() && !name.is_empty();
        if is_address {
            config.listen = PeerAddress::with_default_port(name, 0)?;
        }
        if let Some(address) = &self.listen {
            listen_on(&mut config, address, is_address)?;
        }

        config.set_mooncake_store_devices(self.device_name.as_deref().unwrap_or_default());
        let matrix = self.matrix()?;
        #[cfg(feature = "rdma")]
        {
            let rdma = &mut config.rdma;
            let all_near = (!self.auto_discovery).then(PriorityMatrix::default);
            rdma.priority_matrix = matrix.or(rdma.priority_matrix.take()).or(all_near);
            if let Some(time) = self.rdma_path_timeout {
                config.set_rdma_path_timeout(time);
            }
        }
        #[cfg(not(feature = "rdma"))]
        if matrix.is_some() {
            tracing::warn!("the priority matrix does nothing, since this build has no RDMA");
        }
        Ok(config)
    }

    fn matrix(&self) -> Result<Option<PriorityMatrix>> {
        // Scripts pass an empty value for a flag that they leave unset.
        let path = self
            .nic_priority_matrix
            .as_ref()
            .filter(|path| !path.is_empty());
        let read = |path| -> Result<_> { Ok(fs::read_to_string(path)?.parse()?) };
        path.map(|path| read(path).with_context(|| format!("cannot use {path}")))
            .transpose()
    }
}

/// Applies `--listen`. Only a wildcard leaves open what is advertised.
fn listen_on(config: &mut EngineConfig, address: &str, is_name_an_address: bool) -> Result<()> {
    if let Some(Ok(port)) = address.strip_prefix(':').map(str::parse) {
        config.listen = PeerAddress::new(config.listen.host(), port);
        return Ok(());
    }
    let listen = PeerAddress::with_default_port(address, 0)?;
    if !listen.is_wildcard() {
        config.advertised_host = None;
    } else if is_name_an_address && !config.listen.is_on_every_host() {
        config.advertised_host = Some(config.listen.host().to_owned());
    }
    (config.listen, config.is_host_provisional) = (listen, false);
    Ok(())
}
