//! Runs commands beside each other, and prints the output of each in one piece.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// How much of a failed job's log the verdict repeats.
const MAX_PANICS: usize = 4;
const PANIC_LINES: usize = 6;

pub(crate) struct Job {
    name: String,
    command: Command,
}

impl Job {
    pub(crate) fn new(name: impl Into<String>, command: Command) -> Self {
        let name = name.into();
        Self { name, command }
    }
}

pub(crate) struct Runner {
    /// Each job writes to a file here, which shows how far one that hangs has come.
    logs: PathBuf,
    failed: Mutex<Vec<String>>,
}

impl Runner {
    pub(crate) fn new(logs: PathBuf) -> Result<Self> {
        fs::create_dir_all(&logs)?;
        let failed = Mutex::default();
        Ok(Self { logs, failed })
    }

    /// Starts `jobs` in their order, `at_once` at a time. Runs them all, and says if all passed.
    pub(crate) fn run(&self, jobs: Vec<Job>, at_once: usize) -> bool {
        let queue = Mutex::new(jobs.into_iter());
        let next = || queue.lock().expect("no job panics").next();
        let work = || std::iter::from_fn(next).fold(true, |all, job| self.run_one(job) & all);
        thread::scope(|scope| {
            let workers = Vec::from_iter((0..at_once).map(|_| scope.spawn(work)));
            (workers.into_iter()).all(|worker| worker.join().expect("no job panics"))
        })
    }

    /// Fails if any job has. It repeats their panics, since the end is all that some CI shows.
    pub(crate) fn verdict(&self) -> Result<()> {
        let failed = self.failed.lock().expect("no job panics");
        for name in &*failed {
            let log = fs::read(self.log_of(name)).unwrap_or_default();
            for panic in panics_in(&String::from_utf8_lossy(&log)) {
                eprintln!("==> in {name}: {panic}");
            }
        }
        ensure!(
            failed.is_empty(),
            "these failed, and have their logs in {}: {}",
            self.logs.display(),
            failed.join(", ")
        );
        Ok(())
    }

    fn log_of(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.log"))
    }

    fn run_one(&self, Job { name, mut command }: Job) -> bool {
        eprintln!("==> {name} started");
        let (log, start) = (self.log_of(&name), Instant::now());
        let outcome = File::create(&log).map_err(Into::into).and_then(|file| {
            command.stdin(Stdio::null());
            let status = command.stdout(file.try_clone()?).stderr(file).status();
            let status = status.with_context(|| format!("cannot run {command:?}"))?;
            ensure!(status.success(), "{status}");
            Ok(())
        });

        let seconds = start.elapsed().as_secs();
        let mut report = format!("==> {name} printed:\n").into_bytes();
        report.extend(fs::read(log).unwrap_or_default());
        let ending = match &outcome {
            Ok(()) => format!("==> {name} passed in {seconds} s\n"),
            Err(error) => format!("==> {name} FAILED in {seconds} s: {error:#}\n"),
        };
        report.extend(ending.bytes());
        // The verdict does not depend on anyone's reading this.
        let _ = io::stderr().write_all(&report);
        if outcome.is_err() {
            self.failed.lock().expect("no job panics").push(name);
        }
        outcome.is_ok()
    }
}

/// The start of each panic's message, with the line that says where it was raised.
fn panics_in(log: &str) -> Vec<String> {
    let lines: Vec<_> = log.lines().collect();
    let starts = (0..lines.len()).filter(|&at| lines[at].contains(" panicked at "));
    let message = |at: usize| {
        let is_part = |line: &&str| !line.is_empty() && *line != "stack backtrace:";
        let message = lines[at..].iter().copied().take_while(is_part);
        Vec::from_iter(message.take(PANIC_LINES)).join("\n")
    };
    starts.take(MAX_PANICS).map(message).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_repeated_without_its_backtrace() {
        let panic = "thread 'a' panicked at a.rs:1:1:\nexpected one";
        let log = format!("test a ... FAILED\n{panic}\nstack backtrace:\n0: a\n\n{panic}\n\nend");
        assert_eq!(panics_in(&log), [panic; 2]);
    }

    #[test]
    fn jobs_run_beside_each_other_and_a_failure_stops_none() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let job = |name, script| {
            let mut command = Command::new("timeout");
            command.args(["60", "sh", "-c", script]);
            command.current_dir(folder.path());
            Job::new(name, command)
        };
        let runner = Runner::new(folder.path().into())?;
        let jobs = vec![
            job("waits", "until [ -e sign ]; do sleep 0.01; done"),
            job("fails", "echo out; echo err >&2; exit 3"),
            Job::new("absent", Command::new("/no/such/program")),
            job("signs", "touch sign"),
        ];
        assert!(!runner.run(jobs, 2));
        assert!(runner.run(vec![job("later", "true")], 2));

        let verdict = runner.verdict().unwrap_err().to_string();
        assert!(verdict.ends_with(": fails, absent"), "{verdict}");
        let log = fs::read_to_string(folder.path().join("fails.log"))?;
        assert_eq!(log, "out\nerr\n");
        Ok(())
    }
}
