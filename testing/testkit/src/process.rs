//! A child process that a test talks to, freezes and kills.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use crate::spawn::spawn_tethered;
use crate::{TIMEOUT, eventually};

/// How much of a child's output a failing test shows.
const SHOWN_LINES: usize = 40;

/// A child that is killed when this value is dropped, and when the test process dies.
///
/// Its stdout and stderr are read as one stream, whose end is printed if the test panics.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    output: Arc<Output>,
    lines_seen: usize,
}

impl Process {
    /// Starts `command`, taking over its standard streams.
    pub fn spawn(command: Command) -> Self {
        let program = command.get_program().to_owned();
        Self::try_spawn(command).unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"))
    }

    /// Starts a program that comes with the Debian package `package`.
    pub(crate) fn spawn_packaged(command: Command, package: &str) -> Self {
        let program = command.get_program().to_owned();
        Self::try_spawn(command).unwrap_or_else(|error| {
            panic!(
                "cannot start {program:?}: {error}; \
                 install Debian's package {package}, or run `cargo xtask setup`"
            )
        })
    }

    /// Runs a packaged program to a successful end and returns its output.
    pub(crate) fn output_of(command: Command, package: &str) -> String {
        let mut process = Self::spawn_packaged(command, package);
        let status = process.wait();
        assert!(status.success(), "{} ended with {status}", process.name);
        process.output()
    }

    fn try_spawn(mut command: Command) -> io::Result<Self> {
        let name = command.get_program().display().to_string();
        let (reader, writer) = io::pipe()?;
        command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let child = spawn_tethered(command)?;
        let output = Arc::<Output>::default();
        std::thread::spawn({
            let output = output.clone();
            move || output.collect(reader)
        });
        Ok(Self {
            name,
            child,
            output,
            lines_seen: 0,
        })
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns the next line that contains `containing`, skipping others, within [`TIMEOUT`].
    #[track_caller]
    pub fn wait_for_line(&mut self, containing: &str) -> String {
        self.wait_for_line_within(TIMEOUT, containing)
    }

    /// [`wait_for_line`](Self::wait_for_line) with a deadline of the caller's choice.
    #[track_caller]
    pub fn wait_for_line_within(&mut self, deadline: Duration, containing: &str) -> String {
        let (name, until) = (&self.name, Instant::now() + deadline);
        let mut log = self.output.log.lock();
        loop {
            for line in &log.lines[self.lines_seen..] {
                self.lines_seen += 1;
                if line.contains(containing) {
                    return line.clone();
                }
            }
            assert!(!log.ended, "{name} ended without printing {containing:?}");
            assert!(
                Instant::now() < until,
                "{name} did not print {containing:?} in {deadline:?}"
            );
            self.output.changed.wait_until(&mut log, until);
        }
    }

    /// Everything printed so far. It is complete once [`wait`](Self::wait) has returned.
    pub fn output(&self) -> String {
        self.output.log.lock().lines.join("\n")
    }

    /// Writes `line` and a newline to the child's stdin.
    pub fn send_line(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("stdin is piped");
        writeln!(stdin, "{line}").expect("the child reads its stdin");
    }

    /// Stops the child with SIGSTOP, and returns once all its threads have stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(self.pid()), options));
        let stopped = matches!(status, Ok(Some(status)) if status.stopped());
        assert!(stopped, "{} ended before it could be frozen", self.name);
    }

    /// Lets a frozen child go on.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Ends the child with SIGKILL, and returns once it is gone.
    pub fn kill(&mut self) {
        self.child.kill().expect("a child can be killed");
        self.child.wait().expect("a child can be awaited");
    }

    /// Sends the child SIGTERM, and returns at once.
    pub fn ask_to_end(&self) {
        self.signal(Signal::TERM);
    }

    /// [Asks the child to end](Self::ask_to_end), and [waits](Self::wait) until it has.
    pub fn terminate(&mut self) -> ExitStatus {
        self.ask_to_end();
        self.wait()
    }

    /// Waits up to [`TIMEOUT`] for the child to exit and its output to end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let mut status = None;
        eventually(TIMEOUT, || {
            status = self.child.try_wait().expect("a child can be awaited");
            status.is_some() && self.output.log.lock().ended
        });
        status.expect("the child has exited")
    }

    fn signal(&self, signal: Signal) {
        // Once the child has been reaped, its id may belong to a stranger.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), options)
            .and_then(|_| kill_process(self.pid(), signal))
            .unwrap_or_else(|error| panic!("cannot signal {}: {error}", self.name));
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let lines = &self.output.log.lock().lines;
            let last = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
            eprintln!("--- last output of {} ({})\n{last}", self.name, self.id());
        }
    }
}

#[derive(Debug, Default)]
struct Output {
    log: Mutex<Log>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Log {
    lines: Vec<String>,
    ended: bool,
}

impl Output {
    fn collect(&self, pipe: io::PipeReader) {
        for line in BufReader::new(pipe).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).into_owned();
            self.log.lock().lines.push(line);
            self.changed.notify_all();
        }
        self.log.lock().ended = true;
        self.changed.notify_all();
    }
}
