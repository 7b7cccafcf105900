//! The master under the flags and routes of `mooncake_master`.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::{Value, json};
use te_testkit::Port;

use crate::{
    failure,
    kvferry::{report, serve},
};

/// The status and the body of the answer to `request`, such as `GET /health`.
pub(crate) fn ask(port: &Port, request: &str) -> (u16, String) {
    send(port, request, "")
}

/// As [`ask`], with a body.
pub(crate) fn send(port: &Port, request: &str, body: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(port.address()).unwrap();
    let (host, len) = (port.address(), body.len());
    let request =
        format!("{request} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {len}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (
        head.split(' ').nth(1).unwrap().parse().unwrap(),
        body.to_owned(),
    )
}

pub(crate) fn ask_json(port: &Port, request: &str) -> Value {
    serde_json::from_str(&ask(port, request).1).unwrap()
}

#[test]
fn a_launch_script_starts_a_store_whose_routes_describe_it() {
    let (admin, metadata) = (Port::reserve(), Port::reserve());
    let (master, address) = serve(&format!(
        "master -rpc_interface lo -port 0 -metrics_port={} --enable_http_metadata_server \
         --http_metadata_server_port {} --default_kv_lease_ttl=60000 --eviction_ratio=0.1 \
         --eviction_ratio=0.2 -cxl_size 1 --noenable_ha --etcd_endpoints=127.0.0.1:1",
        admin.number(),
        metadata.number()
    ));
    for flag in ["--eviction_ratio", "--cxl_size", "--etcd_endpoints"] {
        assert_eq!(
            master
                .output()
                .matches(&format!("{flag} has no effect"))
                .count(),
            1
        );
    }
    assert_eq!(ask(&admin, "GET /get_all_segments"), (200, String::new()));
    assert_eq!(ask_json(&admin, "GET /health")["service_ready"], true);

    let _node = serve(&format!(
        "node --master {address} --capacity 1MiB --local_server_name 127.0.0.2:7 \
         --metadata_server http://{}/metadata",
        metadata.address()
    ));
    let trace = tempfile::NamedTempFile::new().unwrap();
    fs::write(&trace, "{\"hash_ids\": [1, 2]}\n{\"hash_ids\": [1]}").unwrap();
    report(&format!(
        "replay {} --master {address}",
        trace.path().display()
    ));

    assert_eq!(ask(&admin, "GET /get_all_segments").1, "127.0.0.2:7\n");
    let usage = ask(&admin, "GET /query_segment?segment=127.0.0.2%3A7").1;
    assert_eq!(
        usage,
        "127.0.0.2:7\nUsed(bytes): 8192\nCapacity(bytes) : 1048576\n"
    );
    assert_eq!(
        ask_json(&admin, "GET /get_segments_detail")["segments"][0]["allocator_used_bytes"],
        8192
    );
    assert!(
        ask(&admin, "GET /metrics/summary")
            .1
            .starts_with("8.0 KiB of 1.0 MiB")
    );

    let keys = ask(&admin, "GET /get_all_keys").1;
    let key = keys.lines().next().unwrap();
    let copies = json!([{"size_": 4096, "transport_endpoint_": "127.0.0.2:7"}]);
    assert_eq!(
        ask_json(&admin, &format!("GET /query_key?key={key}"))["data"],
        copies
    );
    let both = ask_json(&admin, &format!("GET /batch_query_keys?keys={key},absent"));
    assert_eq!(
        (&both["data"][key]["values"], &both["data"]["absent"]["ok"]),
        (&copies, &json!(false))
    );
    let (status, absent) = ask(&admin, "GET /query_key?key=absent");
    assert!(status == 404 && absent.contains("-704"), "{absent}");

    // The block that was read is leased.
    assert_eq!(
        ask_json(&admin, "POST /api/v1/remove_all")["removed_count"],
        1
    );
    assert_eq!(
        ask_json(&admin, "POST /api/v1/remove_all?force=true")["removed_count"],
        1
    );
}

#[test]
fn flags_win_over_the_file_and_a_wrong_setting_is_named() {
    let (in_file, in_flag, admin) = (Port::reserve(), Port::reserve(), Port::reserve());
    let file = tempfile::NamedTempFile::new().unwrap();
    let with_file = format!("master --config_path={}", file.path().display());
    let settings = format!(
        "rpc_port: {}\r\nmetrics_port: {}\r\n",
        in_file.number(),
        admin.number()
    );
    fs::write(&file, settings).unwrap();
    let (_master, address) = serve(&format!("{with_file} --rpc_port={}", in_flag.number()));
    assert_eq!(address, in_flag.address().to_string());
    assert_eq!(ask(&admin, "GET /role").1, "leader");
    assert!(failure(&with_file, 1).contains(&format!("metrics on port {}", admin.number())));

    fs::write(&file, "rpc_port: high").unwrap();
    assert!(failure(&with_file, 2).contains("--rpc_port"));
    assert!(failure("master --eviction_ratio=some", 2).contains("--eviction_ratio"));
    assert!(failure("master --enable_ha=perhaps", 2).contains("--enable_ha"));
}

#[test]
fn variables_are_honoured_warned_of_or_refused_by_name() {
    let port = Port::reserve();
    let (_server, address) = serve(&format!(
        "metadata-server --port {} --log-level WARNING",
        port.number()
    ));
    let (target, listening) = serve(&format!(
        "MC_METADATA_CLUSTER_ID=blue MC_TCP_BIND_ADDRESS=127.0.0.5 MC_TE_METRIC=1 \
         MC_MIN_RPC_PORT=15100 MC_MAX_RPC_PORT=15199 bench --mode=target --threads=1 \
         --buffer_size=1 --local_server_name=decode --metadata_server=http://{address}/metadata"
    ));
    assert!(listening.starts_with("127.0.0.5:151"), "{listening}");
    assert_eq!(
        target
            .output()
            .matches("MC_TE_METRIC has no effect")
            .count(),
        1
    );
    let record = ask_json(&port, "GET /metadata?key=mooncake%2Fblue%2Fram%2Fdecode");
    assert!((15100..=15199).contains(&record["tcp_data_port"].as_u64().unwrap()));

    assert!(failure("MC_TCP_LANES_PER_PEER=many bench", 1).contains("MC_TCP_LANES_PER_PEER"));
    assert!(failure("MC_LOG_LEVEL=loud master", 1).contains("MC_LOG_LEVEL"));
}

#[test]
fn a_remove_all_that_cannot_be_confirmed_is_no_success() {
    let master = crate::pool::Master::start("--client_ttl=1");
    let (status, body) = ask(&master.admin, "POST /api/v1/remove_all");
    assert!(
        status == 503 && body.contains("try again"),
        "{status}: {body}"
    );
}
