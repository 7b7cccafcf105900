//! Every flag that Mooncake's programs list is one of ours, and its default asks for nothing.

use crate::kvferry::serve;
use crate::wheel;

/// Each flag in the help of `program`, set to its default.
fn defaults(program: &str) -> String {
    let help = wheel::program(program).arg("--help").output().unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let flag = |entry: &str| {
        let words: Vec<_> = entry.split_whitespace().collect();
        let default = words.iter().rposition(|it| *it == "default:").unwrap();
        format!("--{}={}", words[0], words[default + 1].trim_matches('"'))
    };
    let flags: Vec<_> = help.split("\n    -").skip(1).map(flag).collect();
    assert!(flags.len() > 40, "{help}");
    flags.join(" ")
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn a_master_and_a_client_start_with_every_flag_at_its_default() {
    let (master, address) = serve(&format!(
        "mooncake master {} --rpc_address=127.0.0.1 --metrics_host=127.0.0.1 --port=0 --metrics_port=0",
        defaults("mooncake_master")
    ));
    let (client, _) = serve(&format!(
        "mooncake client {} --host=127.0.0.1 --port=0 --global_segment_size=1MB \
         --metadata_server=P2PHANDSHAKE --master_server_address={address}",
        defaults("mooncake_client")
    ));
    for log in [master.output(), client.output()] {
        assert!(
            !log.contains("no effect") && !log.contains("no need"),
            "{log}"
        );
    }
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn a_bench_starts_with_every_flag() {
    serve(&format!(
        "mooncake bench {} --mode=target --protocol=tcp --device_name= --threads=1 --buffer_size=1 \
         --local_server_name=127.0.0.1 --metadata_server=P2PHANDSHAKE --segment_id=127.0.0.1",
        defaults("transfer_engine_bench")
    ));
}
