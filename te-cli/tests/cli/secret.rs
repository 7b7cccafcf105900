//! A cluster with a secret, as its members and as strangers see it.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    thread,
};

use te_testkit::{Port, Process};
use tempfile::NamedTempFile;

use crate::{
    failure,
    kvferry::{report, serve},
};

const SECRET: &str = "the-secret-of-this-cluster";
const MEMBER: &str = "KVFERRY_SECRET=the-secret-of-this-cluster";
/// Each with the words that it must be turned away with.
const STRANGERS: [(&str, &str); 2] = [
    ("", "the caller has none"),
    (
        "KVFERRY_SECRET=that-of-another-cluster",
        "different cluster secrets",
    ),
];
const BENCH: &str = "bench --threads=1 --batch_size=1 --block_size=8 --duration=10ms";

struct Cluster {
    processes: [Process; 2],
    master: String,
    node: String,
    admin: Port,
    metadata: Port,
}

impl Cluster {
    fn start() -> Self {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, format!("\u{feff}{SECRET}\r\n")).unwrap();
        let (file, admin, metadata) = (file.path().display(), Port::reserve(), Port::reserve());
        let (first, master) = serve(&format!(
            "KVFERRY_LOG=debug master --rpc_port=0 --secret_file={file} --metrics_port={} \
             --enable_http_metadata_server --http_metadata_server_port={}",
            admin.number(),
            metadata.number()
        ));
        let (second, node) = serve(&format!(
            "KVFERRY_LOG=debug KVFERRY_SECRET_FILE=/gone node --secret_file={file} --master={master} --capacity=16MiB \
             --local_server_name=127.0.0.2 --metadata_server=http://{}",
            metadata.address()
        ));
        Self {
            processes: [first, second],
            master,
            node,
            admin,
            metadata,
        }
    }
}

/// The status and the body that curl gets for a method and a path.
fn curl(port: &Port, request: &str, password: Option<&str>) -> (u16, String) {
    let (method, path) = request.split_once(' ').unwrap();
    let mut curl = Command::new("curl");
    curl.args([
        "-q",
        "-s",
        "--noproxy",
        "*",
        "-w",
        "%{http_code}",
        "-X",
        method,
    ]);
    if let Some(password) = password {
        curl.args(["--digest", "--user", &format!("anyone:{password}")]);
    }
    let output = curl
        .arg(format!("http://{}{path}", port.address()))
        .output();
    let mut body = String::from_utf8(output.expect("curl is installed").stdout).unwrap();
    let status = body.split_off(body.len() - 3);
    (status.parse().unwrap(), body)
}

#[test]
fn members_are_served_and_strangers_are_told_why_not() {
    let cluster = Cluster::start();
    let lines = [
        format!("replay --requests=20 --master={}", cluster.master),
        format!("{BENCH} --segment_id={}", cluster.node),
        format!(
            "{BENCH} --segment_id=127.0.0.2 --metadata_server=http://{}",
            cluster.metadata.address()
        ),
    ];
    for line in &lines {
        report(&format!("{MEMBER} {line}"));
        for (stranger, words) in STRANGERS {
            let error = failure(&format!("{stranger} {line}"), 1);
            assert!(error.contains(words), "{line}: {error}");
        }
    }
    for (stranger, words) in STRANGERS {
        let line = format!(
            "{stranger} node --capacity=1MiB --master={}",
            cluster.master
        );
        assert!(failure(&line, 1).contains(words));
    }
    assert!(
        !cluster
            .processes
            .iter()
            .any(|it| it.output().contains(SECRET))
    );
}

#[test]
fn only_the_routes_for_monitoring_are_open() {
    let cluster = Cluster::start();
    report(&format!(
        "{MEMBER} replay --requests=5 --master={}",
        cluster.master
    ));
    for path in [
        "/metrics",
        "/health",
        "/get_all_segments",
        "/service_discovery",
    ] {
        assert_eq!(curl(&cluster.admin, &format!("GET {path}"), None).0, 200);
    }
    let record = "/metadata?key=mooncake/ram/127.0.0.2";
    for (port, request, status) in [
        (&cluster.admin, "GET /", 200),
        (&cluster.admin, "GET /get_all_keys", 200),
        (&cluster.admin, "GET /query_key?key=none", 404),
        (&cluster.admin, "GET /batch_query_keys?keys=a,b", 200),
        (&cluster.admin, "GET /get_segments_detail", 200),
        (&cluster.admin, "GET /query_segment?segment=127.0.0.2", 200),
        (&cluster.admin, "POST /api/v1/remove_all?force=true", 200),
        (&cluster.admin, "GET /api/v1/tenant_quotas", 409),
        (&cluster.admin, "PUT /api/v1/tenant_quotas?tenant_id=a", 409),
        (&cluster.metadata, &format!("GET {record}"), 200),
        (&cluster.metadata, "PUT /metadata?key=new", 200),
        (&cluster.metadata, "DELETE /metadata?key=new", 200),
    ] {
        for password in [None, Some("that-of-another-cluster")] {
            let refusal = (401, te_net::auth::digest::ADVICE.to_owned());
            assert_eq!(curl(port, request, password), refusal, "{request}");
        }
        let (answered, body) = curl(port, request, Some(SECRET));
        assert!(
            answered == status && !body.contains(SECRET),
            "{request}: {answered} {body}"
        );
    }
}

/// What a member that runs `line` sends first to `port`, and how many bytes it gets back.
fn record(line: &str, port: &str) -> (Vec<u8>, u64) {
    let tap = TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!("{MEMBER} {line}={}", tap.local_addr().unwrap());
    let _member = Process::spawn(crate::kvferry::command(&line));
    let (member, server) = (tap.accept().unwrap().0, TcpStream::connect(port).unwrap());
    thread::scope(|scope| {
        let answered = scope.spawn(|| io::copy(&mut &server, &mut &member));
        let (mut said, mut chunk) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = (&member).read(&mut chunk) {
            said.extend(&chunk[..len]);
            (&server).write_all(&chunk[..len]).unwrap();
        }
        let _ = server.shutdown(Shutdown::Write);
        (said, answered.join().unwrap().unwrap())
    })
}

#[test]
fn a_recorded_conversation_gets_no_further_than_the_handshake() {
    /// The listener's opening, its nonce, and two verdicts.
    const REFUSAL_LEN: usize = 8 + 32 + 2;
    let cluster = Cluster::start();
    for (line, port) in [
        ("replay --requests=1 --master".to_owned(), &cluster.master),
        (format!("{BENCH} --segment_id"), &cluster.node),
    ] {
        let (said, answered) = record(&line, port);
        assert!(answered > 2 * REFUSAL_LEN as u64);
        assert!(!String::from_utf8_lossy(&said).contains(SECRET));

        let (mut stream, mut answer) = (TcpStream::connect(port).unwrap(), Vec::new());
        stream.write_all(&said).unwrap();
        let _ = stream.read_to_end(&mut answer);
        assert!(answer.len() <= REFUSAL_LEN, "{answer:?}");
    }
}

#[test]
fn a_form_on_another_site_cannot_empty_the_store() {
    let admin = Port::reserve();
    let _master = serve(&format!(
        "master --rpc_port=0 --metrics_port={}",
        admin.number()
    ));
    let (mut stream, mut answer) = (TcpStream::connect(admin.address()).unwrap(), String::new());
    let form = b"POST /api/v1/remove_all HTTP/1.1\r\nHost: a\r\nOrigin: http://other.test\r\n\r\n";
    stream.write_all(form).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 403"), "{answer}");
}

#[test]
fn a_member_will_not_use_a_master_that_has_no_secret() {
    let (_master, master) = serve("master --rpc_port=0 --metrics_port=0");
    let error = failure(
        &format!("{MEMBER} replay --requests=1 --master={master}"),
        1,
    );
    assert!(error.contains("the listener has none"), "{error}");
    assert!(failure("KVFERRY_SECRET= master", 1).contains("one line of 16"));
}

#[test]
fn listening_beyond_loopback_without_a_secret_warns_once() {
    for (variable, host, warnings) in [
        ("", "0.0.0.0", 1),
        (MEMBER, "0.0.0.0", 0),
        ("", "127.0.0.1", 0),
    ] {
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--net", "env"])
            .args(variable.split_whitespace())
            .args([
                env!("CARGO_BIN_EXE_kvferry"),
                "master",
                "--enable_http_metadata_server",
                "--enable_kv_events",
                "--kv_events_public",
                "--kv_events_backend_id=a",
            ])
            .arg(format!("--kv_events_bind_endpoint=tcp://{host}:5557"))
            .args(["--rpc_address", host]);
        let mut master = Process::spawn(command);
        master.wait_for_line("listening on ");
        assert_eq!(
            master.output().matches("no cluster secret").count(),
            warnings
        );
    }
}
