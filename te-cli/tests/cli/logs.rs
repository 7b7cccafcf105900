use std::{io::Write, net::TcpStream};

use serde_json::Value;
use te_testkit::{Process, TIMEOUT, eventually};

use crate::{
    failure,
    kvferry::{command, report, serve},
};

fn json(line: &str) -> Value {
    serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))
}

#[test]
fn a_flood_is_cut_short_and_counted() {
    const CALLERS: u64 = 130;
    let (master, address) = serve("master --port=0 --metrics_port=0 --log_format=json");
    for _ in 0..CALLERS {
        let mut caller = TcpStream::connect(&address).unwrap();
        caller.write_all(b"not a client").unwrap();
    }
    eventually(TIMEOUT, || {
        let output = master.output();
        let lines = output.lines().filter(|line| line.starts_with('{'));
        let lines: Vec<_> = lines.map(json).collect();
        let shown = lines.iter().filter(|line| line["peer"].is_string());
        let suppressed = lines.iter().filter_map(|line| line["lines"].as_u64());
        shown.count() == 100 && suppressed.sum::<u64>() == CALLERS - 100
    });
}

#[test]
fn children_and_failures_log_json_too() {
    let (_, log) =
        report("KVFERRY_LOG=info KVFERRY_LOG_FORMAT=json replay --requests=1 --capacity=1MiB");
    let lines: Vec<_> = log.lines().map(json).collect();
    let is_the_masters = |line: &Value| line["message"] == "a donor is joining";
    assert!(lines.iter().any(is_the_masters), "{log}");

    let failure = json(&failure("KVFERRY_LOG=off replay / --log-format=json", 1));
    assert_eq!(failure["level"], "ERROR");
}

#[test]
fn text_from_outside_stays_on_its_line() {
    const FORGERY: &str = "a\nERROR forged\u{1b}[2J\u{2028}";
    const ESCAPED: &str = r"a\nERROR forged\u{1b}[2J\u{2028}";
    let mut replay = command("replay");
    let failure = replay.arg(FORGERY).output().unwrap().stderr;
    assert!(String::from_utf8(failure).unwrap().contains(ESCAPED));

    let mut target = command("bench --mode=target --threads=1 --buffer_size=1");
    target.env(format!("MC_{FORGERY}"), "1");
    Process::spawn(target).wait_for_line(ESCAPED);
}
