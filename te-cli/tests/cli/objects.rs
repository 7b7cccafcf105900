//! `put`, `get`, `ls` and `rm`.

use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{PermissionsExt, symlink},
    process::{Command, Output, Stdio},
};

use serde_json::{Value, json};
use store_client::Client;
use te_testkit::{Port, Process, TIMEOUT, eventually, pattern};
use tempfile::TempDir;
use transfer_engine::{Access, Engine, EngineConfig};

use crate::{
    failure,
    kvferry::{command, serve},
};

/// A master, a node, and a folder for the commands to run in.
struct Store {
    _master: Process,
    node: Process,
    address: String,
    folder: TempDir,
}

impl Store {
    fn start() -> Self {
        let (master, address) = serve("master -port=0 --metrics_port=0");
        let (node, _) = serve(&format!("node --master {address} --capacity 32MiB"));
        Self {
            _master: master,
            node,
            address,
            folder: TempDir::new().unwrap(),
        }
    }

    fn command(&self, line: &str) -> Command {
        let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = command(&format!("{verb} --master={} {rest}", self.address));
        command.current_dir(&self.folder);
        command
    }

    /// Runs a command that must exit with `code`.
    fn run(&self, line: &str, code: i32) -> Output {
        let output = self.command(line).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "kvferry {line}\n{stderr}");
        output
    }

    fn report(&self, line: &str, code: i32) -> Value {
        serde_json::from_slice(&self.run(&format!("{line} --json"), code).stdout).unwrap()
    }

    fn error(&self, line: &str, code: i32) -> String {
        String::from_utf8(self.run(line, code).stderr).unwrap()
    }

    fn lines(&self, line: &str) -> BTreeSet<String> {
        let text = String::from_utf8(self.run(line, 0).stdout).unwrap();
        text.lines().map(str::to_owned).collect()
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    fn file_count(&self) -> usize {
        fs::read_dir(&self.folder).unwrap().count()
    }

    #[tokio::main]
    async fn fill(&self, keys: &[Vec<u8>]) {
        let engine = Engine::start(EngineConfig::default()).await.unwrap();
        let values = engine.allocate(keys.len(), Access::Local).await.unwrap();
        let client = Client::connect(engine, &self.address, Default::default());
        let (client, options) = (client.await.unwrap(), Default::default());
        for put in client
            .batch_put(keys, values.into_chunks(1), &options)
            .await
        {
            put.result.unwrap();
        }
    }
}

/// A value that a put and a get each take in several pieces.
fn long_value() -> Vec<u8> {
    let mut value = vec![0; (5 << 20) + 7];
    pattern(1, 0, &mut value);
    value
}

#[test]
fn files_and_pipes_come_back_whole() {
    let (store, value) = (Store::start(), long_value());
    store.write("in", &value);
    assert_eq!(
        store.report("put a=b in --protocol tcp", 0),
        json!({"key": "a=b", "bytes": value.len(), "stored": true, "replicas": 1, "transport": "tcp"})
    );
    assert_eq!(store.report("get a=b out", 0)["bytes"], value.len());
    assert!(store.read("out") == value);

    let mut put = store.command("put -- master=1 -");
    put.stdin(Stdio::piped()).stdout(Stdio::null());
    let mut put = put.spawn().unwrap();
    put.stdin.take().unwrap().write_all(&value).unwrap();
    assert!(put.wait().unwrap().success());
    let get = store.run("get -- master=1 -", 0);
    assert!(get.stdout == value && get.stderr.is_empty());
}

#[test]
fn a_put_keeps_the_old_value_unless_it_is_to_replace_it() {
    let store = Store::start();
    store.write("old", b"old");
    store.write("new", b"newer");
    store.run("put key old", 0);
    assert!(store.error("put key new", 4).contains("--replace"));
    assert_eq!(store.report("put key new", 4)["stored"], false);
    assert_eq!(store.run("get key -", 0).stdout, b"old");
    let put = store.error("put key new --replace --replicas 2", 0);
    assert!(put.contains("made 1 of 2 copies"), "{put}");
    assert_eq!(store.run("get key -", 0).stdout, b"newer");
}

#[test]
fn bad_input_is_refused_with_its_cause_and_stores_nothing() {
    let store = Store::start();
    store.write("empty", b"");
    store.write("two", b"22");
    for (line, code, cause) in [
        ("put key empty", 1, "it is empty"),
        ("put key absent", 1, "No such file"),
        ("put key .", 1, "Is a directory"),
        ("put key two --max-size 1", 1, "raise --max-size"),
        ("put key /dev/zero --max-size 1MiB", 1, "raise --max-size"),
        ("put key two --replicas 0", 2, "1 to 16 copies"),
        (r"put a\b two", 2, "write a backslash as"),
        ("get key .", 1, "Is a directory"),
        ("get key - --json", 2, "name a file"),
        ("ls (", 2, "cannot use the pattern"),
        ("rm", 2, "KEY"),
        ("rm --matching=", 2, "a value is required"),
    ] {
        let error = store.error(line, code);
        assert!(error.contains(cause), "{line}: {error}");
    }
    assert!(store.lines("ls").is_empty());
}

#[test]
fn a_command_runs_beside_a_node_with_its_variables() {
    let (_master, master) = serve("master -port=0 --metrics_port=0");
    let (peer_port, metrics_port) = (Port::reserve(), Port::reserve());
    let variables = format!(
        "KVFERRY_MASTER={master} KVFERRY_LOCAL_SERVER_NAME={} KVFERRY_METRICS_PORT={}",
        peer_port.address(),
        metrics_port.number()
    );
    let _node = serve(&format!("{variables} node --capacity 1MiB"));
    failure(&format!("{variables} get key -"), 3);
}

#[test]
fn a_missing_master_is_not_a_missing_key() {
    let port = Port::reserve();
    let line = format!("get key - --master {} --timeout 100ms", port.address());
    assert!(failure(&line, 1).contains("cannot reach the master"));
}

#[test]
fn a_get_that_fails_or_is_stopped_leaves_the_file_as_it_was() {
    let store = Store::start();
    store.write("file", b"precious");
    store.fill(&["key".into()]);
    store.run("get absent file", 3);
    store.run("get absent new", 3);

    store.node.freeze();
    let mut get = Process::spawn(store.command("get key file"));
    eventually(TIMEOUT, || store.file_count() == 2);
    assert_eq!(get.terminate().code(), Some(1));
    assert_eq!(
        (store.read("file"), store.file_count()),
        ("precious".into(), 1)
    );
}

#[test]
fn a_get_follows_a_link_and_keeps_the_files_mode() {
    let store = Store::start();
    let path = |name| store.folder.path().join(name);
    store.write("value", b"value");
    store.write("private", b"a longer old text");
    fs::set_permissions(path("private"), Permissions::from_mode(0o620)).unwrap();
    symlink("private", path("link")).unwrap();
    store.run("put key value", 0);
    store.run("get key link", 0);
    assert_eq!(store.read("private"), b"value");
    let mode = fs::metadata(path("private")).unwrap().permissions().mode();
    assert!(mode & 0o777 == 0o620 && path("link").is_symlink());
}

#[test]
fn a_value_that_is_replaced_during_a_get_is_not_mixed_with_the_next() {
    let (store, value) = (Store::start(), long_value());
    store.write("old", &value);
    store.write("new", &vec![0; value.len()]);
    store.run("put key old", 0);
    let mut get = store.command("get key -");
    get.stdout(Stdio::piped()).stderr(Stdio::null());
    let mut get = get.spawn().unwrap();
    let mut came = vec![0];
    let mut pipe = get.stdout.take().unwrap();
    pipe.read_exact(&mut came).unwrap();
    store.run("put key new --replace", 0);
    pipe.read_to_end(&mut came).unwrap();
    assert_eq!(get.wait().unwrap().code(), Some(1));
    assert!(came.len() < value.len() && value.starts_with(&came));
}

#[test]
fn a_long_listing_is_whole_and_ends_quietly_when_nobody_reads() {
    let store = Store::start();
    let keys: BTreeSet<_> = (0..2500).map(|index| format!("key-{index}")).collect();
    store.fill(&Vec::from_iter(keys.iter().cloned().map(Vec::from)));
    assert_eq!(store.lines("ls"), keys);
    assert_eq!(store.lines("ls 7$").len(), 250);
    assert_eq!(store.report("ls y-2499", 0), json!({"key": "key-2499"}));

    for line in ["ls", "get key-1 -"] {
        let (_, unread) = io::pipe().unwrap();
        let output = store.command(line).stdout(unread).output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{output:?}"
        );
    }
    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = store.command("ls").stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn any_key_is_listed_as_text_that_names_it() {
    let store = Store::start();
    let keys: [&[u8]; 4] = [b"\x1b[2J\r\n", b"\0\xff", br"a\x41", "é\u{202e}".as_bytes()];
    store.fill(&keys.map(Vec::from));
    let shown = [r"\x1b[2J\x0d\x0a", r"\x00\xff", r"a\\x41", r"é\xe2\x80\xae"];
    assert_eq!(store.lines("ls"), shown.map(String::from).into());
    assert_eq!(
        store.report(&format!("rm {}", shown.join(" ")), 0)["removed"],
        4
    );
}

#[test]
fn rm_tells_missing_keys_from_leased_ones() {
    let store = Store::start();
    store.fill(&["a", "b", "c1", "c2", "c3", "d"].map(Vec::from));
    let counts = |line, code| {
        let report = store.report(line, code);
        json!([report["removed"], report["kept"], report["missing"]])
    };
    assert_eq!(counts("rm a a z", 3), json!([1, 0, ["z"]]));
    store.run("get b -", 0);
    store.run("get c2 -", 0);
    assert_eq!(counts("rm b", 4), json!([0, 1, []]));
    assert_eq!(counts("rm --force b", 0), json!([1, 0, []]));
    assert_eq!(counts("rm --matching ^c", 4), json!([2, 1, []]));
    assert_eq!(counts("rm --matching ^c --force", 0), json!([1, 0, []]));
    assert_eq!(counts("rm --matching ^c", 3), json!([0, 0, []]));
    assert_eq!(store.lines("ls"), ["d".to_owned()].into());
}
