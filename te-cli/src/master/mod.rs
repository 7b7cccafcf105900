//! `kvferry master`, which takes the flags of `mooncake_master`.

pub(crate) mod config_file;
mod disks;
mod election;
mod events;
mod eviction;
mod ignored;
mod quotas;
mod tasks;

use std::{ffi::OsString, num::NonZeroUsize, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use store_master::{
    Config, Master,
    admin::{self, AdminServer},
};
use te_net::Admission;
use tracing::info;
use transfer_engine::PeerAddress;

use self::{
    disks::DiskGrantFlags, election::ElectionFlags, events::EventFlags, eviction::EvictionFlags,
    quotas::QuotaFlags, tasks::TaskFlags,
};
use crate::{admission_flags::AdmissionFlags, gflags, metadata_server, service, units};

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", mut_args = gflags::boolean)]
#[command(args = crate::ignored::flags(ignored::FLAGS))]
#[command(after_help = "Any other flag of mooncake_master gets a line in the log, or is refused.")]
pub(crate) struct Args {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    rpc_address: String,
    /// Listen on the IPv4 address of this network interface instead
    #[arg(
        long,
        value_name = "NAME",
        default_value = "",
        hide_default_value = true
    )]
    rpc_interface: String,
    /// The port for clients and donors; 0 picks a free one
    #[arg(long, alias = "port", value_name = "PORT", default_value_t = 50051)]
    rpc_port: u16,
    /// The most threads that serve calls; 0 is one for each core
    #[arg(long, alias = "max_threads", value_name = "N", default_value_t = 0)]
    rpc_thread_num: usize,
    /// The port for /metrics and the admin routes [default: 9003, if it is free]
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The address for that port [default: the one listened on, and 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    metrics_host: Option<String>,
    /// Also serve the HTTP metadata routes
    #[arg(long)]
    enable_http_metadata_server: bool,
    /// The address for those routes [default: the one listened on]
    #[arg(long, value_name = "HOST")]
    http_metadata_server_host: Option<String>,
    /// The port for those routes
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    http_metadata_server_port: u16,
    /// How long an exists or a get keeps an object from eviction, in ms or with a unit
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::milliseconds)]
    default_kv_lease_ttl: Duration,
    /// How long a soft pin lasts, in ms or with a unit
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = units::milliseconds)]
    default_kv_soft_pin_ttl: Duration,
    /// A longer soft pin is cut to this, in ms or with a unit; none lasts over 24h
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = units::milliseconds)]
    max_kv_soft_pin_ttl: Duration,
    /// Evict soft-pinned objects when nothing else is left
    #[arg(long, default_value = "true")]
    allow_evict_soft_pinned_objects: bool,
    /// How long a donor may be silent before it is dropped, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::seconds)]
    #[arg(alias = "client_live_ttl_sec")]
    client_ttl: Duration,
    /// How long the objects on a departed donor's disk await its return, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = units::seconds)]
    disk_grace: Duration,
    /// A read guard's length, and a donor's silence before calls go around it, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = units::seconds)]
    read_guard: Duration,
    /// How long a writer may be silent before its put is revoked, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::seconds)]
    put_start_discard_timeout_sec: Duration,
    /// How long a new master's calls wait for donors to report, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = units::seconds)]
    recovery_wait: Duration,
    /// The rate at which lost copies are rebuilt; 0 rebuilds none
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    repair_bytes_per_second: ByteSize,
    /// The memory that the index may take, keys included
    #[arg(long, value_name = "SIZE", default_value = "16GiB")]
    index_budget: ByteSize,
    #[command(flatten)]
    eviction: EvictionFlags,
    #[command(flatten)]
    disks: DiskGrantFlags,
    #[command(flatten)]
    quotas: QuotaFlags,
    #[command(flatten)]
    events: EventFlags,
    #[command(flatten)]
    tasks: TaskFlags,
    #[command(flatten)]
    admission: AdmissionFlags,
    #[command(flatten)]
    election: ElectionFlags,
    /// A YAML or JSON file of these settings; flags win over it
    #[arg(long, value_name = "FILE")]
    config_path: Option<OsString>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let address = args.address()?;
    let mut config = args.config()?;
    if let Some(store) = config.election.as_ref().and_then(|it| it.election_store())
        && address.is_wildcard()
        && config.advertised_address.is_none()
    {
        let own = transfer_engine::address_to_publish(address.host().parse()?, store).await;
        config.advertised_address = Some(own.to_string());
    }
    let policy = args.quotas.load(args.election.cluster(&config)).await?;
    let mut admin = admin::Config::default();
    (admin.host, admin.port) = (args.metrics_host, args.metrics_port);
    config.quotas = policy.as_ref().map(|it| it.quotas().clone());
    admin.quota_policy = policy;
    let admission = Admission::new(&config.secret, &config.trusted_networks);
    let master = Arc::new(Master::start(&address.to_string(), config).await?);
    if let Some(address) = master.kv_events_address() {
        info!("KV events at tcp://{address}");
    }

    let mut metadata = None;
    if args.enable_http_metadata_server {
        let host = args
            .http_metadata_server_host
            .as_deref()
            .unwrap_or(address.host());
        let server = metadata_server::bind(host, args.http_metadata_server_port, admission).await?;
        info!("metadata at http://{}/metadata", server.local_addr());
        metadata = Some(server);
    }
    let admin = AdminServer::start(master.clone(), admin).await?;
    info!("metrics and admin routes at http://{}", admin.address());
    tokio::select! {
        stopped = service::serve_until_stopped(master.address()) => drop(stopped?),
        () = master.stopped() => bail!("the master has stopped after an internal error"),
    }
    admin.shutdown().await;
    master.shutdown().await;
    // Dropping the server closes its port.
    drop(metadata);
    Ok(())
}

impl Args {
    pub(crate) fn file(&self) -> Option<&Path> {
        let path = self.config_path.as_ref().filter(|path| !path.is_empty());
        path.map(Path::new)
    }

    /// The most threads that are to serve calls.
    pub(crate) fn threads(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(self.rpc_thread_num)
    }

    fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        config.lease = self.default_kv_lease_ttl;
        config.soft_pin_ttl = self.default_kv_soft_pin_ttl;
        config.max_soft_pin_ttl = self.max_kv_soft_pin_ttl;
        config.evict_soft_pinned = self.allow_evict_soft_pinned_objects;
        config.guard = self.read_guard;
        config.donor_timeout = self.client_ttl;
        config.disk_grace = self.disk_grace;
        config.reservation = self.put_start_discard_timeout_sec;
        config.recovery_wait = self.recovery_wait;
        config.repair_bytes_per_second = self.repair_bytes_per_second.as_u64();
        config.index_budget = self.index_budget.as_u64();
        self.tasks.configure(&mut config.tasks);
        self.eviction.configure(&mut config)?;
        Admission {
            secret: config.secret,
            trusted_networks: config.trusted_networks,
        } = self.admission.read()?;
        self.events.configure(&mut config)?;
        let is_cluster_used = self.quotas.use_cluster_id() || self.disks.use_cluster_id();
        self.election.configure(&mut config, is_cluster_used)?;
        config.disk_grant = self.disks.grant(self.election.cluster(&config))?;
        Ok(config)
    }

    fn address(&self) -> Result<PeerAddress> {
        let name = &self.rpc_interface;
        if name.is_empty() {
            return Ok(PeerAddress::with_default_port(
                &self.rpc_address,
                self.rpc_port,
            )?);
        }
        let mut interfaces = if_addrs::get_if_addrs()?.into_iter();
        let found =
            interfaces.find(|interface| interface.name == *name && interface.ip().is_ipv4());
        let found = found.with_context(|| {
            format!("--rpc_interface: no interface {name:?} has an IPv4 address")
        })?;
        Ok(PeerAddress::new(found.ip().to_string(), self.rpc_port))
    }
}
