//! One place in the cluster, and the processes that fill it one after another.

use std::fmt::Write;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use te_testkit::{Process, status_field};

use crate::footprint::Footprint;
use crate::schedule::{Kind, Signal};

/// What a process prints once it serves.
pub(crate) const READY: &str = "listening on ";
/// What a client prints before it ends over something that the store did.
pub(crate) const FINDING: &str = "the store misbehaved";
/// How long a process may take to start, to end, or to get something done.
pub(crate) const STALL: Duration = Duration::from_secs(30);
const GAVE_UP: [&str; 2] = ["cannot reach the master", "cannot join"];

pub(crate) struct Member {
    pub(crate) kind: Kind,
    pub(crate) index: usize,
    /// It is only ever frozen, so that growth can show.
    pub(crate) is_survivor: bool,
    pub(crate) footprint: Footprint,
    command: Box<dyn FnMut() -> Command>,
    process: Process,
    state: State,
    /// Each sign of progress as last read, and the running time since it changed.
    pulses: Vec<(u64, Duration)>,
    /// The faults, and what earlier processes printed.
    log: String,
}

#[derive(Clone, Copy)]
enum State {
    Starting { since: Instant },
    Running,
    Frozen { until: Instant },
    Ending { since: Instant, rest: Duration },
    Down { until: Instant },
}

impl Member {
    pub(crate) fn start(
        kind: Kind,
        index: usize,
        is_survivor: bool,
        mut command: impl FnMut() -> Command + 'static,
    ) -> Self {
        Self {
            kind,
            index,
            is_survivor,
            footprint: Footprint::default(),
            process: Process::spawn(command()),
            command: Box::new(command),
            state: State::Starting {
                since: Instant::now(),
            },
            pulses: Vec::new(),
            log: String::new(),
        }
    }

    pub(crate) fn name(&self) -> String {
        format!("{:?}-{}", self.kind, self.index).to_lowercase()
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.state, State::Running)
    }

    /// Sends a signal that the member recovers from after `length`.
    pub(crate) fn signal(&mut self, signal: Signal, length: Duration) -> Result<()> {
        self.note(&format!("{signal:?} for {length:?}"));
        let now = Instant::now();
        match signal {
            Signal::Kill if matches!(self.state, State::Down { .. }) => {
                self.state = State::Down {
                    until: now + length,
                };
            }
            Signal::Kill => {
                self.process.kill();
                self.bury(length)?;
            }
            Signal::Terminate => {
                self.process.ask_to_end();
                self.state = State::Ending {
                    since: now,
                    rest: length,
                };
            }
            Signal::Freeze => {
                self.process.freeze();
                self.state = State::Frozen {
                    until: now + length,
                };
            }
        }
        Ok(())
    }

    /// Makes the end of its outage due now.
    pub(crate) fn relieve(&mut self) {
        if let State::Frozen { until } | State::Down { until } = &mut self.state {
            *until = Instant::now();
        }
    }

    /// Thaws or restarts the member when that is due, and fails if it did what nobody asked for.
    pub(crate) fn tend(&mut self) -> Result<()> {
        let now = Instant::now();
        let has_ended = status_field(self.process.id(), "State").is_some_and(|it| it == "Z");
        match self.state {
            State::Down { until } if now >= until => {
                self.log += &self.process.output();
                self.note("restart");
                self.process = Process::spawn((self.command)());
                self.state = State::Starting { since: now };
            }
            State::Down { .. } => {}
            State::Ending { rest, .. } if has_ended => {
                let status = self.bury(rest)?;
                ensure!(status.success(), "SIGTERM ended it with {status}");
            }
            // Faults in a row can leave a donor with no master for as long as it waits.
            State::Starting { .. }
                if has_ended && GAVE_UP.iter().any(|it| self.process.output().contains(it)) =>
            {
                self.bury(Duration::ZERO)?;
            }
            _ if has_ended => bail!("it ended unasked, with {}", self.bury(Duration::ZERO)?),
            State::Starting { .. } if self.process.output().contains(READY) => {
                self.state = State::Running;
            }
            State::Starting { since } => ensure!(now - since < STALL, "it hangs at its start"),
            State::Ending { since, .. } => ensure!(now - since < STALL, "it hangs after SIGTERM"),
            State::Frozen { until } if now >= until => {
                self.process.thaw();
                self.state = State::Running;
            }
            State::Frozen { .. } | State::Running => {}
        }
        Ok(())
    }

    /// Fails if one of `pulses` has stood still for too much of the member's running time.
    pub(crate) fn take_pulse(&mut self, pulses: &[u64], elapsed: Duration) -> Result<()> {
        let elapsed = elapsed * u32::from(self.is_running());
        self.pulses.resize(pulses.len(), (0, Duration::ZERO));
        for ((seen, still), &pulse) in self.pulses.iter_mut().zip(pulses) {
            *still = (*still + elapsed) * u32::from(*seen == pulse);
            *seen = pulse;
            ensure!(*still < STALL, "it hangs: no progress in {STALL:?}");
        }
        Ok(())
    }

    pub(crate) fn sample(&mut self) -> Result<()> {
        self.footprint.sample(self.process.id())
    }

    /// Fails if the process has panicked, in any task, or has made a finding.
    pub(crate) fn check_output(&self) -> Result<()> {
        let output = self.process.output();
        let found = output.find(FINDING).or_else(|| output.find("panicked at"));
        let lines = |at: usize| output[at..].lines().take(8).collect::<Vec<_>>();
        found.map_or(Ok(()), |at| bail!(lines(at).join("\n")))
    }

    pub(crate) fn log(&self) -> String {
        format!("{}{}\n", self.log, self.process.output())
    }

    fn bury(&mut self, rest: Duration) -> Result<ExitStatus> {
        let status = self.process.wait();
        self.state = State::Down {
            until: Instant::now() + rest,
        };
        self.check_output().map(|()| status)
    }

    pub(crate) fn note(&mut self, event: &str) {
        let now = humantime::format_rfc3339_micros(SystemTime::now());
        let _ = writeln!(self.log, "\n{now} CHAOS {event}");
    }
}
