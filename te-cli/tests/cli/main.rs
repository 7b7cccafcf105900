//! The command as users run it, between real processes.

mod addresses;
mod admin_port;
mod bench;
mod disk;
mod doctor;
mod eviction;
mod faults;
mod gpus;
mod hit_rate;
mod kvferry;
#[cfg(feature = "rdma")]
mod libibverbs;
mod limits;
mod logs;
mod master;
mod monitoring;
mod mooncake;
mod objects;
mod pool;
mod secret;
mod settings;
mod shutdown;
mod standby;
mod status;
mod store;
mod take_over;
mod tenants;

/// The standard error of a command that must exit with `code`.
fn failure(line: &str, code: i32) -> String {
    let output = kvferry::command(line).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "kvferry {line}\n{stderr}");
    stderr
}
