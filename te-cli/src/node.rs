//! `kvferry node`.

mod take_over;

use std::{
    future,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use store_client::{AttachInfo, Tenant};
use store_donor::{Config, Donor, mooncake::reserved_pages};
use tracing::{info, warn};
use transfer_engine::Engine;

use crate::{
    child::Launcher,
    detach,
    disk_flags::DiskFlags,
    engine_flags::{EngineFlags, Running},
    exit::Exit,
    gflags,
    service::{self, StopSignals},
    units,
};

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// The master to join: HOST:PORT, or the etcd:// or redis:// URL where masters are elected
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:50051")]
    master: String,
    /// The memory to lend. With 0 the node only shows the processes that attach to it their store
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = capacity)]
    capacity: usize,
    #[command(flatten)]
    disk: DiskFlags,
    /// When stopped, how long to spend on moving objects that have no other copy to other nodes
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = units::seconds)]
    hand_over_timeout: Duration,
    /// Also answer on this port of 127.0.0.1, for Python's setup_dummy
    #[arg(long, value_name = "PORT")]
    loopback_port: Option<u16>,
    /// The tenant of the processes that attach with setup_dummy; the memory serves all tenants
    #[arg(long, value_name = "NAME", default_value_t)]
    tenant: Tenant,
    /// Replace the node that runs on this host with the same settings, keeping its objects in place
    #[arg(long)]
    take_over: bool,
    /// Go on in another process, and return once that serves
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    engine: EngineFlags,
}

pub(crate) async fn run(args: Args, launcher: &Launcher) -> Result<()> {
    if args.detach && detach::advance(launcher).await?.is_break() {
        return Ok(());
    }
    if args.capacity == 0 {
        return only_invite(&args).await;
    }
    let mut config = Config::new(args.capacity);
    config.disk = args.disk.config();
    config.reserved_pages = reserved_pages().map_err(|why| Exit::Usage.because(why))?;
    config.is_replaceable = true;
    let (running, donor) = match args.take_over {
        true => take_over::start(&args, &config).await?,
        false => start(&args, config).await?,
    };
    let engine = running.engine.clone();
    let served = serve(running, donor, &args).await;
    engine.shutdown().await;
    served
}

fn capacity(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(ByteSize(0)) => Ok(0),
        _ => units::size(text),
    }
}

async fn only_invite(args: &Args) -> Result<()> {
    ensure!(
        args.disk.config().is_none() && !args.take_over,
        Exit::Usage.because("a disk and --take-over need lent memory, and the capacity is 0")
    );
    let running = args.engine.start(Some(&args.master.parse()?)).await?;
    let engine = &running.engine;
    let served = async {
        listen_on_loopback(engine, args).await?;
        invite(engine, args);
        if let Some(metrics) = &running.metrics {
            metrics.serve_health(|| future::ready(true));
        }
        service::serve_until_stopped(engine.address())
            .await
            .map(drop)
    };
    let served = served.await;
    engine.shutdown().await;
    served
}

async fn start(args: &Args, config: Config) -> Result<(Running, Donor)> {
    let running = args.engine.start(Some(&args.master.parse()?)).await?;
    let engine = &running.engine;
    let lent = async {
        listen_on_loopback(engine, args).await?;
        Ok(Donor::start(engine.clone(), &args.master, config).await?)
    };
    match lent.await {
        Ok(donor) => {
            invite(engine, args);
            Ok((running, donor))
        }
        Err(error) => {
            engine.shutdown().await;
            Err(error)
        }
    }
}

async fn serve(running: Running, donor: Donor, args: &Args) -> Result<()> {
    info!("lending {}", ByteSize(args.capacity as u64));
    if let Some(metrics) = &running.metrics {
        let is_joined = donor.joined_probe();
        metrics.serve_health(move || future::ready(is_joined()));
    }
    let replaced = take_over::replaced(&donor, &running);
    tokio::select! {
        signals = service::serve_until_stopped(running.engine.address().clone()) => {
            leave(donor, args.hand_over_timeout, signals?).await;
        }
        () = replaced => {
            // Scrapes are the successor's from now on.
            drop(running.metrics);
            donor.shutdown().await;
        }
    }
    Ok(())
}

fn invite(engine: &Engine, args: &Args) {
    AttachInfo::publish(
        engine,
        master_for_clients(engine, &args.master),
        &args.tenant,
    );
}

async fn listen_on_loopback(engine: &Engine, args: &Args) -> Result<()> {
    if let Some(port) = args.loopback_port
        && !answers_on_loopback(engine.local_addr(), port)
    {
        let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        engine.listen_also(&loopback.into()).await?;
    }
    Ok(())
}

fn answers_on_loopback(bound: SocketAddr, port: u16) -> bool {
    bound.port() == port && (bound.ip() == Ipv4Addr::LOCALHOST || bound.ip().is_unspecified())
}

/// What `setup_dummy` is told. Anyone can ask a node that has no secret, so that keeps a password.
fn master_for_clients<'a>(engine: &Engine, master: &'a str) -> &'a str {
    match master.contains('@') && engine.secret().is_none() {
        true => "",
        false => master,
    }
}

async fn leave(donor: Donor, within: Duration, mut signals: StopSignals) {
    let copies = donor.usage().copies;
    if copies > 0 && !within.is_zero() {
        info!("handing over for up to {within:?}; another signal cuts that short");
    }
    tokio::select! {
        _ = donor.hand_over(within) => {}
        () = signals.next() => {}
    }
    match donor.shutdown().await.lost_objects {
        Some(lost @ 1..) if !within.is_zero() => {
            warn!("left the store; objects lost with their only copy: {lost}");
        }
        Some(lost) => info!("left the store; objects lost with their only copy: {lost}"),
        None if copies == 0 => {}
        None => warn!("left with no answer from a master; copies given up: {copies}"),
    }
}
