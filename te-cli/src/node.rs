//! `kvferry node`.

use anyhow::Result;
use bytesize::ByteSize;
use store_donor::{Config, Donor};
use tracing::info;

use crate::{engine_flags::EngineFlags, gflags, service, units};

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// The master to join
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
    master: String,
    /// The memory to lend
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = units::size)]
    capacity: usize,
    #[command(flatten)]
    engine: EngineFlags,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let running = args.engine.start().await?;
    let engine = &running.engine;
    let lent = async {
        let donor = Donor::start(engine.clone(), &args.master, Config::new(args.capacity)).await?;
        info!(
            "lending {} to the master at {}",
            ByteSize(args.capacity as u64),
            args.master
        );
        service::serve_until_stopped(engine.address()).await?;
        donor.shutdown().await;
        Ok(())
    }
    .await;
    engine.shutdown().await;
    lent
}
