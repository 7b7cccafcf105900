//! Flags, variables and the file.

use std::{fs, process::Command};

use te_testkit::Port;
use tempfile::NamedTempFile;

use crate::{
    failure,
    kvferry::{command, report, serve},
};

/// A file of settings, and its path.
fn file(text: impl AsRef<[u8]>) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let path = file.path().display().to_string();
    (file, path)
}

#[test]
fn a_flag_wins_over_a_variable_that_over_a_table_and_that_over_a_shared_key() {
    let (_yaml, yaml) = file("rpc_address: 127.0.0.2\nrpc_port: 0\nmetrics_port: 0");
    let host = |line: String| serve(&line).1.split_once(':').unwrap().0.to_owned();
    let mut text = format!("config_path = '{yaml}'\n");
    for (line, expected) in [
        ("", "127.0.0.2"),
        ("rpc_address = '127.0.0.3'\n", "127.0.0.3"),
        ("[master]\nrpc_address = '127.0.0.4'\n", "127.0.0.4"),
    ] {
        text += line;
        let (_file, path) = file(&text);
        assert_eq!(host(format!("KVFERRY_CONFIG={path} master")), expected);
    }
    let (_file, path) = file(&text);
    let line = format!("KVFERRY_CONFIG=/ KVFERRY_RPC_ADDRESS=127.0.0.5 master -config {path}");
    assert_eq!(host(format!("{line} --rpc-address 127.0.0.6")), "127.0.0.6");
    assert_eq!(host(line), "127.0.0.5");
}

#[test]
fn one_file_as_windows_saves_it_runs_a_whole_store() {
    let port = Port::reserve();
    let (_file, path) = file(format!(
        "\u{feff}# The cluster\r\nmaster_address = \"{}\"\r\nProtocol = [\"tcp\"]\r\n\r\n\
         [Master]\r\nrpc-port = {}\r\nmetrics_port = 0\r\n\
         [node]\r\ncapacity = \"3 MiB\"\r\nauto_discovery = false\r\n[replay]\r\nrequests = 3\r\n",
        port.address(),
        port.number()
    ));
    let _master = serve(&format!("master --config={path}"));
    let (node, _) = serve(&format!("node --config={path}"));
    assert!(node.output().contains("lending 3.0 MiB"));
    let (joined, log) = report(&format!("replay --config={path}"));
    assert!(joined["requests"] == 3 && !log.contains("its master at"));

    // This flag cannot go with the file's master, which gives way. The children take no settings.
    let (_, log) = report(&format!(
        "KVFERRY_CONFIG={path} KVFERRY_RPC_ADDRESS=: replay --capacity=8MiB"
    ));
    assert!(log.contains("its master at"), "{log}");
}

#[test]
fn a_mistake_is_named_wherever_it_is_and_no_password_is_shown() {
    for (text, expected) in [
        (
            "capcity = 1",
            "`capcity` is not a setting of any command; did you mean `capacity`?",
        ),
        (
            "[master]\nelektion = 'redis://:hunter2@a'",
            "`elektion` is not a setting of [master]",
        ),
        ("[node]\nrpc_port = 1", "is not a setting of [node]"),
        ("[nodes]", "[nodes] is not a command; did you mean `node`?"),
        ("[node]\n[Node]", "[node] is there twice"),
        ("secret = 'hunter2'", "`secret` is not a setting"),
        ("config = 'other'", "`config` is not a setting"),
        ("rpc_port = 1\nrpc-port = 2", "is there twice"),
        ("listen = [['hunter2']]", "`listen` must be text"),
        ("master = 'a'\n[master]", "is called `master_address`"),
        ("\nmaster = redis://:hunter2@a", "line 2 is not valid TOML"),
        ("protocol = 'redis://:hunter2@a'", "`protocol` at the top"),
        ("[node]\ncapacity = 'lots'", "value: give a size above zero"),
        ("log_format = 'xml'", "use one of text, json"),
        (&"#".repeat((1 << 20) + 1), "longer than 1048576 bytes"),
    ] {
        let (_file, path) = file(text);
        let error = failure(&format!("node --config={path}"), 2);
        assert!(error.contains(expected) && error.contains(&path), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
    let error = failure("KVFERRY_PROTOCOL=redis://:hunter2@a node", 2);
    assert!(error.contains("KVFERRY_PROTOCOL") && !error.contains("hunter2"));
}

#[test]
fn blank_variables_and_those_that_kubernetes_sets_are_not_settings() {
    let (_master, address) = serve(
        "KVFERRY_PORT=tcp://127.0.0.9:1 KVFERRY_MASTER_PORT=tcp://127.0.0.9:1 KVFERRY_CONFIG= \
         KVFERRY_RPC_PORT=0 KVFERRY_RPC_ADDRESS= KVFERRY_METRICS_PORT=0 master",
    );
    serve(&format!(
        "KVFERRY_METRICS_PORT=tcp://127.0.0.9:1 KVFERRY_MASTER={address} KVFERRY_CAPACITY=1MiB node"
    ));
}

#[test]
fn the_variables_of_the_secret_win_over_the_file_even_if_blank() {
    let (_file, path) = file("secret_file = '/no/such/secret'");
    for (variable, expected) in [
        ("", "/no/such/secret"),
        ("KVFERRY_SECRET=", "one line of"),
        ("KVFERRY_SECRET_FILE=", "secret from its file"),
    ] {
        let error = failure(&format!("{variable} node --config={path}"), 1);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = command("KVFERRY_CONFIG=/ completions bash").output();
    let (_script, path) = file(script.unwrap().stdout);
    let complete = r#". "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _kvferry kvferry "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
    for (line, expected) in [
        ("kvferry repl", "replay\n"),
        ("kvferry node --conf", "--config\n"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", complete, &path]).args(line.split(' '));
        assert_eq!(bash.output().unwrap().stdout, expected.as_bytes());
    }
}
