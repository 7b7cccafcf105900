//! A run from start to verdict: warm-up, faults, recovery, and what must hold at the end.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::board::Board;
use crate::cluster::{CLIENTS, Cluster, DONORS, Topology};
use crate::member::{Member, STALL};
use crate::schedule::{Fault, Kind, Schedule};

const TICK: Duration = Duration::from_millis(50);
const SAMPLE_EVERY: Duration = Duration::from_millis(500);
const REPORT_EVERY: Duration = Duration::from_secs(30);

/// Runs a cluster of each of `topologies`, side by side.
pub(crate) fn run(
    kvferry: &Path,
    topologies: &[Topology],
    length: Duration,
    seed: u64,
) -> Result<()> {
    println!("seed {seed}, for {length:.0?}");
    let has_failed = AtomicBool::new(false);
    let findings: Vec<_> = thread::scope(|scope| {
        let start = |&topology: &Topology| {
            let has_failed = &has_failed;
            scope.spawn(move || {
                let verdict = judge(kvferry, topology, length, seed, has_failed);
                has_failed.fetch_or(verdict.is_err(), Relaxed);
                verdict.with_context(|| format!("{topology:?}"))
            })
        };
        let runs: Vec<_> = topologies.iter().map(start).collect();
        let verdicts = runs
            .into_iter()
            .map(|run| run.join().expect("no run panics"));
        verdicts
            .filter_map(|it| Some(format!("{:#}", it.err()?)))
            .collect()
    });
    ensure!(findings.is_empty(), findings.join("\n"));
    println!("passed: no wrong byte, no hang, no growth");
    Ok(())
}

fn judge(
    kvferry: &Path,
    topology: Topology,
    length: Duration,
    seed: u64,
    has_failed: &AtomicBool,
) -> Result<()> {
    let mut cluster = Cluster::new(kvferry.to_owned(), topology)?;
    let Err(finding) = exercise(&mut cluster, length, Rng::with_seed(seed), has_failed) else {
        return Ok(());
    };
    let logs = tempfile::tempdir()?.keep();
    for member in &cluster.members {
        fs::write(logs.join(member.name() + ".log"), member.log())?;
    }
    Err(finding.context(format!("seed {seed} failed; logs in {}", logs.display())))
}

fn exercise(
    cluster: &mut Cluster,
    length: Duration,
    mut rng: Rng,
    has_failed: &AtomicBool,
) -> Result<()> {
    warm_up(cluster, &mut rng)?;
    let mut schedule = Schedule::new(rng, cluster.topology);
    let (start, mut samples, mut reports) = (Instant::now(), 0, 1);
    // However short the run, it has one fault of each kind.
    while start.elapsed() < length + 2 * STALL * u32::from(schedule.rounds() == 0) {
        if has_failed.load(Relaxed) {
            return Ok(());
        }
        cluster.tend()?;
        if start.elapsed() >= SAMPLE_EVERY * samples {
            survivors(cluster, Member::sample)?;
            samples += 1;
        }
        if start.elapsed() >= REPORT_EVERY * reports {
            let (topology, counts) = (cluster.topology, describe(cluster.board));
            println!("{topology:?}, {:.0?}: {counts}", start.elapsed());
            reports += 1;
        }
        schedule.advance(cluster)?;
        thread::sleep(TICK);
    }
    recover(cluster)?;

    summarize(cluster, &schedule, start.elapsed());
    cluster.each(|member| member.check_output())?;
    survivors(cluster, |member| member.footprint.check())?;
    check_work(cluster.board, &schedule, length)
}

/// Starts the members, and fills the store until it evicts.
fn warm_up(cluster: &mut Cluster, rng: &mut Rng) -> Result<()> {
    // The surviving master leads first, so that its early footprint is a leader's.
    cluster.add_master(0);
    wait_until(cluster, |it| !it.targets(Kind::Master).is_empty()).context("no master leads")?;
    (1..cluster.master_count()).for_each(|index| cluster.add_master(index));
    (0..DONORS).for_each(|index| cluster.add_donor(index));
    wait_until(cluster, all_run)?;
    (0..CLIENTS).try_for_each(|client| cluster.add_client(client, rng.fork()))?;
    wait_until(cluster, |it| all_run(it) && it.board.evictions.get() >= 100)
        .context("in the warm-up")
}

/// Once the faults are over, every member must get something done.
fn recover(cluster: &mut Cluster) -> Result<()> {
    cluster.members.iter_mut().for_each(Member::relieve);
    wait_until(cluster, |it| {
        all_run(it) && it.board.sweeps.get() == it.board.sweeps_due.get()
    })?;
    let before = cluster.pulses().concat();
    wait_until(cluster, |cluster| {
        let now = cluster.pulses().concat();
        now.iter().zip(&before).all(|(now, before)| now > before)
    })
    .context("after the last fault")
}

fn all_run(cluster: &mut Cluster) -> bool {
    cluster.members.iter().all(Member::is_running)
}

/// Waits longer than a member may stall, so that the finding names the member.
fn wait_until(cluster: &mut Cluster, is_done: impl Fn(&mut Cluster) -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_done(cluster) {
        ensure!(start.elapsed() < 2 * STALL, "the cluster hangs");
        cluster.tend()?;
        thread::sleep(TICK);
    }
    Ok(())
}

fn survivors(cluster: &mut Cluster, step: fn(&mut Member) -> Result<()>) -> Result<()> {
    cluster.each(|member| match member.is_survivor {
        true => step(member),
        false => Ok(()),
    })
}

/// A store that only fails returns no wrong byte either.
fn check_work(board: &Board, schedule: &Schedule, length: Duration) -> Result<()> {
    let seconds = length.as_secs();
    let successes = board.hits.get() + board.puts.get() + board.upserts.get();
    for (what, done, least) in [
        ("hits", board.hits.get(), 20 * seconds),
        ("puts", board.puts.get(), 5 * seconds),
        ("upserts", board.upserts.get(), 5 * seconds),
        ("puts over local", board.local_puts.get(), 1),
        ("puts over tcp", board.tcp_puts.get(), 1),
        ("removes", board.removes.get(), seconds / 2),
        ("evictions", board.evictions.get(), seconds),
        (
            "percent of the disks in use",
            board.fullest_disks_percent.get(),
            80,
        ),
        ("bytes from disk", board.bytes_loaded.get(), seconds << 16),
        // A short run may kill only the donor with no disk, or one together with its master.
        (
            "hits on a killed donor's disk",
            board.hits_after_kills.get(),
            seconds / 120,
        ),
        ("damaged copies", board.disk_failures.get(), seconds / 60),
        ("successes", successes, 10 * board.failures.get()),
        ("rounds of faults", schedule.rounds(), 1 + seconds / 60),
    ] {
        ensure!(done >= least, "too few {what}: {done}, not {least}");
    }
    Ok(())
}

fn summarize(cluster: &Cluster, schedule: &Schedule, elapsed: Duration) {
    let board = cluster.board;
    let longest = Duration::from_millis(board.longest_call_millis.get());
    let faults = schedule.dealt.iter().map(|(fault, count)| match fault {
        Fault::Signal(kind, signal) => format!("{kind:?}{signal:?} {count}"),
        fault => format!("{fault:?} {count}"),
    });
    let mut lines = vec![
        format!("{:?}, {elapsed:.0?}: {}", cluster.topology, describe(board)),
        format!("longest call: {longest:.1?}"),
        format!("faults: {}", faults.collect::<Vec<_>>().join(", ")),
        format!("faults at the start of a long put: {}", schedule.aimed),
        format!("disks: {}", describe_disks(board)),
    ];
    let survivors = cluster.members.iter().filter(|it| it.is_survivor);
    lines.extend(survivors.map(|it| format!("{}: {}", it.name(), it.footprint.describe())));
    println!("{}", lines.join("\n  "));
}

fn describe(board: &Board) -> String {
    let counts = [
        (board.hits.get(), "hits"),
        (board.bytes_checked.get() >> 20, "MiB checked"),
        (board.misses.get(), "misses"),
        (board.puts.get(), "puts"),
        (board.upserts.get(), "upserts"),
        (board.local_puts.get(), "written over local"),
        (board.tcp_puts.get(), "written over tcp"),
        (board.removes.get(), "removes"),
        (board.evictions.get(), "evictions"),
        (board.failures.get(), "errors"),
    ];
    counts
        .map(|(count, what)| format!("{count} {what}"))
        .join(", ")
}

fn describe_disks(board: &Board) -> String {
    format!(
        "up to {}% full, {} MiB loaded, {} hits on what outlived a kill, {} bits flipped, {} copies lost",
        board.fullest_disks_percent.get(),
        board.bytes_loaded.get() >> 20,
        board.hits_after_kills.get(),
        board.flipped_bits.get(),
        board.disk_failures.get(),
    )
}
