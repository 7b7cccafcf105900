//! `kvferry master`.

use std::time::Duration;

use anyhow::Result;
use store_master::{Config, Master};
use transfer_engine::PeerAddress;

use crate::{
    service::{self, MetricsFlags},
    units,
};

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case")]
pub(crate) struct Args {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    rpc_address: String,
    /// The port for clients and donors; 0 picks a free one
    #[arg(long, alias = "port", value_name = "PORT", default_value_t = 50051)]
    rpc_port: u16,
    /// How long an exists or a get keeps an object from eviction, in ms or with a unit
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::milliseconds)]
    default_kv_lease_ttl: Duration,
    /// How long a donor may be silent before it is dropped, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::seconds)]
    client_ttl: Duration,
    #[command(flatten)]
    metrics: MetricsFlags,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let address = PeerAddress::with_default_port(&args.rpc_address, args.rpc_port)?;
    let mut config = Config::default();
    config.lease = args.default_kv_lease_ttl;
    config.donor_timeout = args.client_ttl;

    let _metrics = args.metrics.serve(address.host()).await?;
    let master = Master::start(&address.to_string(), config).await?;
    service::serve_until_stopped(master.address()).await?;
    master.shutdown().await;
    Ok(())
}
