//! Runs a function of the test binary as a process of its own.

use std::any::type_name;
use std::path::PathBuf;
use std::process::Command;

use crate::Process;

/// The test harness rejects this flag, so an undeclared role fails instead of running every test.
const FLAG: &str = "--role-not-declared-with-te_testkit::role";

/// Declares a `fn(&[String])` as a role, which [`Process::role`] can then start.
///
/// ```no_run
/// use te_testkit::Process;
///
/// te_testkit::role!(greeter);
/// fn greeter(args: &[String]) {
///     println!("hello {}", args[0]);
///     std::io::stdin().lines().count();
/// }
///
/// let mut child = Process::role(greeter, ["world"]);
/// assert_eq!(child.wait_for_line("hello"), "hello world");
/// ```
///
/// The child plays the role before the test harness starts. It exits with 0 when the function
/// returns, and with 101 when it panics. An async role builds its own runtime.
#[macro_export]
macro_rules! role {
    ($function:path) => {
        const _: () = {
            #[used]
            #[unsafe(link_section = ".init_array")]
            static BEFORE_MAIN: extern "C" fn() = {
                extern "C" fn before_main() {
                    $crate::play_if_asked($function);
                }
                before_main
            };
        };
    };
}

impl Process {
    /// Starts this test binary again, to run `role` with `args`. Declare it with [`role!`].
    pub fn role<F: Fn(&[String])>(role: F, args: impl IntoIterator<Item: ToString>) -> Self {
        Self::role_under("", role, args)
    }

    /// Like [`role`](Self::role), behind the words of `wrapper`, such as `unshare --net`.
    pub fn role_under<F: Fn(&[String])>(
        wrapper: &str,
        _role: F,
        args: impl IntoIterator<Item: ToString>,
    ) -> Self {
        let binary = std::env::current_exe().expect("the test binary's path");
        let mut words: Vec<_> = wrapper.split_whitespace().map(PathBuf::from).collect();
        words.push(binary);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.args([FLAG, type_name::<F>()]);
        command.args(args.into_iter().map(|arg| arg.to_string()));
        Self::spawn(command)
    }
}

/// Runs `role` and exits, if this process was started for it.
pub fn play_if_asked<F: Fn(&[String]) + std::panic::UnwindSafe>(role: F) {
    let asked = std::env::args_os().skip(1).take(2);
    if !asked.eq([FLAG, type_name::<F>()]) {
        return;
    }
    // Rust's runtime would do this on the way to `main`; without it a dead peer kills its writer.
    // SAFETY: ignoring a signal installs no handler, so no code runs in signal context.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };

    let args: Vec<String> = std::env::args().skip(3).collect();
    let outcome = std::panic::catch_unwind(move || role(&args));
    std::process::exit(if outcome.is_ok() { 0 } else { 101 });
}
