//! A run from start to verdict: warm-up, faults, recovery, and what must hold at the end.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::board::Board;
use crate::cluster::{CLIENTS, Cluster, DONORS, MASTERS};
use crate::member::{Member, STALL};
use crate::schedule::{Kind, Schedule};

const TICK: Duration = Duration::from_millis(50);
const SAMPLE_EVERY: Duration = Duration::from_millis(500);
const REPORT_EVERY: Duration = Duration::from_secs(30);

pub(crate) fn run(kvferry: PathBuf, length: Duration, seed: u64) -> Result<()> {
    println!("seed {seed}, for {length:.0?}");
    let mut cluster = Cluster::new(kvferry)?;
    let Err(finding) = exercise(&mut cluster, length, Rng::with_seed(seed)) else {
        println!("passed: no wrong byte, no hang, no growth");
        return Ok(());
    };
    let logs = tempfile::tempdir()?.keep();
    for member in &cluster.members {
        fs::write(logs.join(member.name() + ".log"), member.log())?;
    }
    Err(finding.context(format!("seed {seed} failed; logs in {}", logs.display())))
}

fn exercise(cluster: &mut Cluster, length: Duration, mut rng: Rng) -> Result<()> {
    warm_up(cluster, &mut rng)?;
    let mut schedule = Schedule::new(rng);
    let (start, mut samples, mut reports) = (Instant::now(), 0, 1);
    // However short the run, it has one fault of each kind.
    while start.elapsed() < length + 2 * STALL * u32::from(schedule.rounds() == 0) {
        cluster.tend()?;
        if start.elapsed() >= SAMPLE_EVERY * samples {
            survivors(cluster, Member::sample)?;
            samples += 1;
        }
        if start.elapsed() >= REPORT_EVERY * reports {
            println!("{:>5.0?}: {}", start.elapsed(), describe(cluster.board));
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
    (1..MASTERS).for_each(|index| cluster.add_master(index));
    (0..DONORS).for_each(|index| cluster.add_donor(index));
    wait_until(cluster, all_run)?;
    (0..CLIENTS).try_for_each(|client| cluster.add_client(client, rng.fork()))?;
    wait_until(cluster, |it| all_run(it) && it.board.evictions.get() >= 100)
        .context("in the warm-up")
}

/// Once the faults are over, every member must get something done.
fn recover(cluster: &mut Cluster) -> Result<()> {
    wait_until(cluster, all_run)?;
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
    cluster.each(|member| match member.is_survivor() {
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
    println!("{elapsed:>5.0?}: {}", describe(cluster.board));
    let longest = Duration::from_millis(cluster.board.longest_call_millis.get());
    println!("longest call: {longest:.1?}");
    println!("faults at the start of a long put: {}", schedule.aimed);
    println!("disks: {}", describe_disks(cluster.board));
    for member in cluster.members.iter().filter(|it| it.is_survivor()) {
        let faults = schedule.dealt.iter().filter(|it| it.0.0 == member.kind);
        let faults = faults.map(|((_, blow), count)| format!("{blow:?} {count}"));
        let faults = faults.collect::<Vec<_>>().join(", ").to_lowercase();
        let footprint = member.footprint.describe();
        println!("{:?}s: {faults}; the survivor {footprint}", member.kind);
    }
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
