//! The `kvferry` command.

fn main() -> std::process::ExitCode {
    te_cli::run(std::env::args_os())
}
