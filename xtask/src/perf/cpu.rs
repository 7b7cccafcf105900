//! How busy the machine is. Much of a transfer's work is done by the kernel on no process's account.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};

use super::figures::median;

const SAMPLE_EVERY: Duration = Duration::from_millis(200);

/// Does `work`, and gives the cores that were busy meanwhile. It is a median over time, so that a
/// program's start does not count.
pub(super) fn cores_during<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let (working, ended) = mpsc::channel::<()>();
    let sampler = thread::spawn(move || {
        let (mut samples, mut last) = (Vec::new(), (busy_seconds()?, Instant::now()));
        while ended.recv_timeout(SAMPLE_EVERY) == Err(RecvTimeoutError::Timeout) {
            let now = (busy_seconds()?, Instant::now());
            samples.push((now.0 - last.0) / (now.1 - last.1).as_secs_f64());
            last = now;
        }
        anyhow::Ok(median(&samples))
    });
    let output = work();
    drop(working);
    Ok((output?, sampler.join().expect("it does not panic")?))
}

/// The time that a virtual machine's cores have waited for their host, on average.
pub(super) fn stolen_seconds() -> Result<f64> {
    let [.., steal] = seconds_by_state()?;
    Ok(steal / thread::available_parallelism()?.get() as f64)
}

fn busy_seconds() -> Result<f64> {
    let [user, nice, system, _idle, _iowait, irq, softirq, _steal] = seconds_by_state()?;
    Ok(user + nice + system + irq + softirq)
}

fn seconds_by_state() -> Result<[f64; 8]> {
    let stat = fs::read_to_string("/proc/stat")?;
    let (mut seconds, mut ticks) = ([0.0; 8], stat.split_whitespace().skip(1));
    for seconds in &mut seconds {
        let ticks: f64 = ticks.next().context("/proc/stat is short")?.parse()?;
        *seconds = ticks / rustix::param::clock_ticks_per_second() as f64;
    }
    Ok(seconds)
}

/// The CPU time of the living threads of a process.
pub(super) fn time_of(pid: u32) -> Result<Duration> {
    let mut nanos = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanos += stat.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanos))
}
