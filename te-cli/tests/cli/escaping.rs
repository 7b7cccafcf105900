//! Keys, names and peers' errors stay text wherever they are shown.

use serde_json::{Value, json};
use store_client::Client;
use store_donor::Donor;
use store_protocol::{Reason, Refusal};
use te_net::{Admission, Listener, PortSpec};
use te_testkit::{TIMEOUT, eventually};
use transfer_engine::{Access, Engine, EngineConfig};

use crate::{
    kvferry::command,
    master::{ask, ask_json},
    pool::Master,
};

/// It would clear the screen in two ways, start a line and reverse it.
const NAME: &str = "a\x1b[2J\u{9b}2J\x7f\r\nforged\u{202e}";
const SPELT_OUT: &str = r"a\x1b[2J\xc2\x9b2J\x7f\x0d\x0aforged\xe2\x80\xae";
const IN_URL: &str = "a%1B[2J%C2%9B2J%7F%0D%0Aforged%E2%80%AE";
/// A tenant's name can hold no control character.
const TENANT: &str = "t\u{2028}forged\u{202e}";
const OF_TENANT: &str = "tenant_id=t%E2%80%A8forged%E2%80%AE";

/// `shown` must quote the name, and so is no proof by omission.
#[track_caller]
fn assert_stays_text(shown: &str) {
    let is_plain = |it: char| it == '\n' || it == 'µ' || (' '..='~').contains(&it);
    assert!(shown.chars().all(is_plain), "{shown:?}");
    assert!(shown.contains("forged"), "{shown}");
    assert!(!shown.contains("\nforged"), "{shown}");
}

/// Both outputs of a command, with colours on as on a terminal, less clap's own.
fn output(line: &str, words: &[&str]) -> String {
    let mut command = command(&format!("CLICOLOR_FORCE=1 {line}"));
    let output = command.args(words).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let styles = [0, 1, 4, 31, 32, 33].map(|it| format!("\x1b[{it}m"));
    styles.iter().fold(text, |text, it| text.replace(it, ""))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_a_node_and_a_tenant_stay_text_in_routes_and_commands() {
    let master = Master::start("");
    let mut config = EngineConfig::default();
    config.name = Some(NAME.to_owned());
    config.metadata = "memory://escaping".parse().unwrap();
    let engine = Engine::start(config).await.unwrap();
    let lent = store_donor::Config::new(1 << 20);
    let _donor = (Donor::start(engine.clone(), &master.address, lent).await).unwrap();
    let value = engine.allocate(8, Access::Local).await.unwrap();
    let mut config = store_client::Config::default();
    config.tenant = TENANT.parse().unwrap();
    let client = Client::connect(engine, &master.address, config).await;
    client.unwrap().put(NAME, value).await.result.unwrap();

    let get = |route: &str| ask(&master.admin, &format!("GET {route}")).1;
    let one_line = format!("{SPELT_OUT}\n");
    assert_eq!(get(&format!("/get_all_keys?{OF_TENANT}")), one_line);
    assert_eq!(get("/get_all_segments"), one_line);
    assert!(get(&format!("/query_segment?segment={IN_URL}")).starts_with(&one_line));
    eventually(TIMEOUT, || get("/metrics").contains("tenant_id=\"t"));
    for route in [
        "/metrics",
        "/get_segments_detail",
        &format!("/query_key?key={IN_URL}&{OF_TENANT}"),
        &format!("/batch_query_keys?keys={IN_URL}&{OF_TENANT}"),
    ] {
        assert_stays_text(&get(route));
    }
    let details = ask_json(&master.admin, "GET /get_segments_detail");
    assert_eq!(details["segments"][0]["segment_name"], NAME);

    let run =
        |line: &str, words: &[&str]| output(&format!("{line} --master={}", master.address), words);
    assert_eq!(run("ls", &["--tenant", TENANT]), one_line);
    assert_stays_text(&run("status", &[]));
    assert_stays_text(&run("get", &[NAME, "-"]));
    let status = run("status --json", &[]);
    assert_stays_text(&status);
    let status: Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status.pointer("/donors/0/name"), Some(&json!(NAME)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peers_error_stays_text_in_reports_and_the_log() {
    let spec = PortSpec {
        name: "a master that refuses all",
        max_connections: 16,
    };
    let listener = Listener::bind(spec, "127.0.0.1:0", Admission::default());
    let listener = listener.await.unwrap();
    let master = format!("--master={}", listener.local_addr().unwrap());
    let refuse = |stream, caller| {
        store_protocol::refuse(stream, caller, Refusal::new(Reason::Incompatible, NAME))
    };
    tokio::spawn(async move { listener.serve(refuse).await });
    for line in ["ls", "ls --log-format=json", "doctor", "doctor --json"] {
        assert_stays_text(&output(line, &[&master]));
    }
}

#[test]
fn a_refused_word_of_the_command_line_stays_text() {
    let (flag, dashless) = (format!("--{NAME}"), format!("tenant={NAME}"));
    for words in [
        &[NAME][..],
        &["ls", &flag],
        &["ls", &dashless],
        &["ls", "--tenant", NAME],
        &["ls", "--timeout", NAME],
        &["ls", "--protocol", NAME],
        &["ls", "--listen", NAME],
    ] {
        assert_stays_text(&output("", words));
    }
}
