//! Starts children that cannot outlive this process.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{LazyLock, mpsc};

use parking_lot::Mutex;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Held from a fork until its exec, while the child shares every descriptor of this process.
pub(crate) static FORKING: Mutex<()> = Mutex::new(());

type Order = (Command, mpsc::Sender<io::Result<Child>>);

/// Linux sends the death signal when the parent *thread* ends, so one that never does forks them all.
static PARENT_THREAD: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
    let (orders, inbox) = mpsc::channel::<Order>();
    std::thread::spawn(move || {
        for (mut command, reply) in inbox {
            let _forking = FORKING.lock();
            let _ = reply.send(command.spawn());
        }
    });
    orders
});

pub(crate) fn spawn_tethered(mut command: Command) -> io::Result<Child> {
    let parent = getpid();
    let tether = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        match getppid() == Some(parent) {
            true => Ok(()),
            false => Err(rustix::io::Errno::SRCH.into()),
        }
    };
    // SAFETY: `tether` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tether) };

    let (reply, outcome) = mpsc::channel();
    PARENT_THREAD
        .send((command, reply))
        .expect("the parent thread never ends");
    outcome
        .recv()
        .expect("the parent thread answers every order")
}
