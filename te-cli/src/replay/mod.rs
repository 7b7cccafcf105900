//! `kvferry replay`.

mod args;
mod calls;
mod contents;
mod lru;
mod player;
mod pool;
mod report;
mod synthetic;
pub(crate) mod trace;

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use store_client::{Client, Config};
use store_donor::DiskConfig;
use tempfile::TempDir;
use tracing::info;
use transfer_engine::Engine;

pub(crate) use self::args::Args;
use self::{
    calls::KeyLayout,
    player::Player,
    report::{MasterView, Report},
    trace::Prompt,
};
use crate::{
    child::{Child, Launcher},
    disk_flags::DISK_BLOCK,
    exit::Exit,
    output,
    service::StopSignals,
};

const SYNTHETIC_REQUESTS: usize = 10_000;
/// A script may start the replay in the same moment as its first donor.
const DONOR_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn run(args: Args, launcher: &Launcher) -> Result<()> {
    let layout = KeyLayout::new(args.calls, args.ranks.into(), args.block_size);
    let layout = layout.map_err(|error| Exit::Usage.because(error))?;
    let limit = args.requests.map(|requests| requests as usize);
    let prompts = match &args.trace {
        Some(path) => trace::read(path, limit.unwrap_or(usize::MAX))?,
        None => synthetic::conversations(limit.unwrap_or(SYNTHETIC_REQUESTS)),
    };

    let mut signals = StopSignals::listen()?;
    let mut disk = args.disk.config();
    // Dropped after the donors have stopped.
    let _scratch = disk.as_mut().map(use_scratch_folder).transpose()?;
    let running = args.engine.start(None).await?;
    let mut children = Vec::new();
    let report = async {
        let master = match &args.master {
            Some(master) => master.clone(),
            None => start_store(&args, disk, &running.engine, launcher, &mut children).await?,
        };
        replay(&args, layout, &running.engine, &master, prompts).await
    };
    let report = tokio::select! {
        biased;
        () = signals.next() => Err(anyhow!("stopped by a signal")),
        report = report => report,
    };
    running.engine.shutdown().await;
    for child in children.into_iter().rev() {
        child.stop().await;
    }
    output::report(&report?, args.json)
}

/// Keeps the run apart from earlier ones, and from the objects of a real node in the same folder.
fn use_scratch_folder(disk: &mut DiskConfig) -> Result<TempDir> {
    let scratch = fs::create_dir_all(&disk.folder)
        .and_then(|()| TempDir::with_prefix_in("replay-", &disk.folder));
    let scratch = scratch.with_context(|| format!("cannot use {}", disk.folder.display()))?;
    disk.folder = scratch.path().to_owned();
    Ok(scratch)
}

/// Starts a master and then its donors, and returns the master's address.
async fn start_store(
    args: &Args,
    disk: Option<DiskConfig>,
    engine: &Engine,
    launcher: &Launcher,
    children: &mut Vec<Child>,
) -> Result<String> {
    let share = args.capacity / usize::from(args.donors);
    ensure!(
        share >= args.block_size,
        "each of the {} donors would lend {share} bytes, less than one block; raise --capacity",
        args.donors
    );
    let donors = u64::from(args.donors);
    let objects = disk.as_ref().and_then(|it| it.max_objects);
    let disk = disk.map(|it| (it.folder, it.capacity / donors));
    if let Some((_, share)) = disk {
        ensure!(
            share >= args.block_size.next_multiple_of(DISK_BLOCK) as u64,
            "each of the {} donors would have {share} bytes of disk, less than one block takes; \
             raise --disk-capacity",
            args.donors
        );
    }
    let mut command = launcher.command("master")?;
    // An hour of requests passes in seconds, so a real lease would hold every object.
    command.args([
        "--rpc_port=0",
        "--metrics_port=0",
        "--default_kv_lease_ttl=0",
    ]);
    args.engine.admission.pass_on(&mut command);
    let master = Child::start("master", command).await?;
    let address = master.address.clone();
    children.push(master);

    for _ in 0..args.donors {
        let mut command = launcher.command("node")?;
        command.args([format!("--master={address}"), format!("--capacity={share}")]);
        command.arg("--hand-over-timeout=0");
        if let Some((folder, share)) = &disk {
            command.arg("--disk-dir").arg(folder);
            command.arg(format!("--disk-capacity={share}"));
            command.args(objects.map(|it| format!("--disk-objects={}", it.get().div_ceil(donors))));
        }
        args.engine.pass_on(engine, &mut command);
        children.push(Child::start("donor", command).await?);
    }
    info!(
        donors = args.donors,
        "started a store with its master at {address}"
    );
    Ok(address)
}

async fn replay(
    args: &Args,
    layout: KeyLayout,
    engine: &Engine,
    master: &str,
    prompts: Vec<Prompt>,
) -> Result<Report> {
    let (mut clients, mut config) = (Vec::new(), Config::default());
    (config.timeout, config.exists_timeout) = (args.timeout, args.exists_timeout);
    for _ in 0..layout.ranks {
        clients.push(Client::connect(engine.clone(), master, config.clone()).await?);
    }
    let client = clients[0].clone();
    let deadline = Instant::now() + DONOR_TIMEOUT;
    while client.usage().await?.donors == 0 {
        ensure!(
            Instant::now() < deadline,
            "the master at {master} has no donor; start one with `kvferry node`"
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    let usage = client.usage().await?;
    let capacity = (usage.capacity_bytes + usage.disk_capacity_bytes) as usize / args.block_size;
    let lru_hit_rate = lru::hit_rate(&prompts, capacity);
    let player = Player::new(clients, layout, prompts, args).await?;
    let before = client.report().await?;
    let started = Instant::now();
    let stats = player.play().await?;
    let elapsed = started.elapsed();
    let master = MasterView::new(&before, client.report().await?, elapsed);
    Ok(Report::new(args, &stats, elapsed, lru_hit_rate, master))
}
