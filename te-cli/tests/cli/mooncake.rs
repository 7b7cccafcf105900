//! `kvferry mooncake`: Mooncake's programs, with the flags that gflags and glog give them.

use std::{fs, time::Duration};

use store_client::{Pin, PutOptions};
use te_testkit::{Port, Process, TIMEOUT, eventually};
use tempfile::{NamedTempFile, TempDir};
use transfer_engine::Access;

use crate::{
    failure,
    kvferry::{command, serve},
    master::{ask, ask_json},
    pool::Master,
};

const MASTER: &str = "mooncake master --rpc_address=127.0.0.1 --rpc_port=0 --metrics_port=0";

fn client(master: &Master) -> String {
    format!(
        "mooncake client --host=127.0.0.1 --port=0 --master_server_address={}",
        master.address
    )
}

fn file_of(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

#[test]
fn each_program_gives_its_version_and_its_help() {
    for (line, words) in [
        ("master --version", "mooncake_master version 0."),
        ("client -version", "mooncake_client version 0."),
        ("master --helpshort", "--rpc_port"),
        ("client -helpmatch port", "--global_segment_size"),
        ("metadata-server -h", "Usage: mooncake_http_metadata_server"),
        ("bench --helpfull", "--block_size"),
    ] {
        let output = command(&format!("mooncake {line}")).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success() && text.contains(words),
            "{line}: {text}"
        );
    }
    assert!(failure("mooncake server", 2).contains("master, client"));
}

#[test]
fn flags_come_from_files_and_variables_and_unknown_ones_may_be_excused() {
    let (rpc, admin) = (Port::reserve(), Port::reserve());
    let inner = file_of("--tryfromenv=metrics_port,client_ttl\n");
    let outer = file_of(&format!(
        "\u{feff}# shared\r\n--rpc_port {}\r\n\r\n--http_port hidden\r\n--flagfile={}\r\n\
         mooncake_client\r\n--rpc_port=1\r\n",
        rpc.number(),
        inner.path().display()
    ));
    let (master, address) = serve(&format!(
        "FLAGS_metrics_port={} {MASTER} --novel=1 --noflashy --undefok=novel,flashy --flagfile {}",
        admin.number(),
        outer.path().display()
    ));
    assert_eq!(address, rpc.address().to_string());
    assert_eq!(ask(&admin, "GET /role").1, "leader");
    let log = master.output();
    assert!(log.contains("--http_port in") && !log.contains("hidden"));

    let path = inner.path().display();
    fs::write(&inner, format!("--flagfile={path}")).unwrap();
    for (flag, cause) in [
        (&*format!("--flagfile={path}"), "name itself"),
        ("--flagfile=/no/such/file", "/no/such/file"),
        ("--fromenv=port", "FLAGS_port is not set"),
        ("--novel=1", "--novel"),
    ] {
        assert!(failure(&format!("{MASTER} {flag}"), 2).contains(cause));
    }
}

#[test]
fn a_flag_that_is_not_acted_on_is_passed_explained_warned_of_or_refused() {
    let (master, _) = serve(&format!(
        "{MASTER} --enable_cxl --noenable_cxl --nof_eviction_ratio=0.050 --pod_name= \
         --cluster_id=mooncake_cluster --memory_allocator=cachelib --enable_snapshot true \
         --snapshot_retention_count=5"
    ));
    let log = master.output();
    assert_eq!(log.matches("WARN").count(), 1, "{log}");
    assert!(log.contains("--memory_allocator has no effect"), "{log}");
    assert!(
        log.contains("no need for --enable_snapshot, --snapshot_retention_count"),
        "{log}"
    );
    assert!(failure(&format!("{MASTER} --enable_cxl"), 2).contains("cannot honour --enable_cxl"));
    assert!(failure(&format!("{MASTER} --cxl_size=big"), 2).contains("--cxl_size"));
}

#[test]
fn a_masters_file_may_have_keys_of_its_own_and_of_other_releases() {
    let file = file_of("client_live_ttl_sec: 60\nrpc_prot: 1\nenable_cxl: false\n");
    let line = format!("{MASTER} --config_path={}", file.path().display());
    let log = serve(&line).0.output();
    assert_eq!(log.matches("WARN").count(), 1, "{log}");
    assert!(
        log.contains("`rpc_prot`") && log.contains("did you mean `rpc_port`"),
        "{log}"
    );

    fs::write(&file, "client_live_ttl_sec: 0").unwrap();
    assert!(failure(&line, 1).contains("donor_timeout"));
}

#[test]
fn glogs_flags_choose_the_level_and_the_place_of_the_log() {
    let folder = TempDir::new().unwrap();
    let told = "metrics and admin routes";
    for (nth, (variables, flags, is_in_file, is_on_stderr)) in [
        ("", "", true, false),
        ("", "--alsologtostderr", true, true),
        ("", "--logtostderr", false, true),
        ("GLOG_minloglevel=1", "--stderrthreshold=0", false, false),
    ]
    .into_iter()
    .enumerate()
    {
        let logs = folder.path().join(nth.to_string());
        let (master, _) = serve(&format!(
            "{variables} {MASTER} --log_dir={} {flags}",
            logs.display()
        ));
        let file = fs::read_to_string(logs.join("mooncake_master.INFO")).unwrap_or_default();
        let found = (file.contains(told), master.output().contains(told));
        assert_eq!(found, (is_in_file, is_on_stderr), "{variables} {flags}");
    }
    assert!(failure(&format!("{MASTER} --log_dir=/dev/null/logs"), 1).contains("cannot log to"));
}

#[test]
fn the_client_takes_glogs_flags_and_tells_of_its_health() {
    let (mut master, http, logs) = (Master::start(""), Port::reserve(), TempDir::new().unwrap());
    let (node, _) = serve(&format!(
        "{} --global_segment_size=1.5MB --logtostderr -v=1 --log_dir {} --noenable_offload \
         --device_names= --threads=1 --enable_http_server --http_port={}",
        client(&master),
        logs.path().display(),
        http.number()
    ));
    let log = node.output();
    assert!(
        log.contains("lending 1.5 MiB") && !log.contains("WARN"),
        "{log}"
    );
    assert_eq!(ask_json(&http, "GET /health")["status"], "healthy");
    let (status, summary) = ask(&http, "GET /metrics/summary");
    assert!(
        status == 200 && summary.starts_with("Client Metrics Summary"),
        "{summary}"
    );
    master.process.kill();
    eventually(TIMEOUT, || ask(&http, "GET /health").0 == 503);
}

#[test]
fn the_clients_flags_win_over_variables_and_the_nodes_own_over_those() {
    let master = Master::start("");
    for (flags, lent) in [
        ("", "1.0 MiB"),
        ("--global_segment_size=2MB", "2.0 MiB"),
        ("--capacity=3MiB --global_segment_size=2MB", "3.0 MiB"),
    ] {
        let (node, _) = serve(&format!(
            "KVFERRY_CAPACITY=1MiB {} {flags}",
            client(&master)
        ));
        assert!(node.output().contains(&format!("lending {lent}")));
    }
    for flag in [
        "--global_segment_size=lots",
        "--port=high",
        "--protocol=cxl",
    ] {
        let name = flag.split('=').next().unwrap();
        assert!(failure(&format!("{} {flag}", client(&master)), 2).contains(name));
    }
}

#[test]
fn the_client_takes_its_disk_from_mooncakes_variables() {
    let (master, folder) = (Master::start(""), TempDir::new().unwrap());
    let line = format!(
        "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH={} MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES=2mb \
         {} --global_segment_size=1MB --enable_offload",
        folder.path().display(),
        client(&master)
    );
    let (node, _) = serve(&line);
    assert!(!node.output().contains("no effect"));
    assert_eq!(
        folder
            .path()
            .join("kvferry-0/data")
            .metadata()
            .unwrap()
            .len(),
        2 << 20
    );
    let log = failure(
        &format!("MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY=none {line}"),
        2,
    );
    assert!(log.contains("--enable_disk_eviction=false"), "{log}");
}

#[test]
fn a_metadata_server_with_a_token_serves_only_those_who_show_it() {
    let port = Port::reserve();
    let (_server, address) = serve(&format!(
        "MC_METADATA_HTTP_TOKEN=sesame MC_METADATA_MAX_KEYS=2 \
         mooncake metadata-server --host 127.0.0.1 --port {}",
        port.number()
    ));
    for method in ["PUT", "GET", "DELETE"] {
        assert_eq!(ask(&port, &format!("{method} /metadata?key=k")).0, 401);
    }
    let target = |token: &str, name: &str| {
        format!(
            "MC_METADATA_HTTP_TOKEN={token} bench --mode=target --threads=1 --buffer_size=1 \
             --local_server_name={name} --metadata_server=http://{address}/metadata"
        )
    };
    for token in ["", "barley"] {
        assert!(failure(&target(token, "127.0.0.1:1"), 1).contains("set MC_METADATA_HTTP_TOKEN"));
    }
    let _first = serve(&target("sesame", "127.0.0.1:1"));
    // A node has two keys.
    assert!(failure(&target("sesame", "127.0.0.1:2"), 1).contains("507"));
}

#[test]
fn mooncakes_variable_names_the_cluster_at_both_ends() {
    let redis = te_testkit::Redis::start();
    let url = redis.url();
    let _blue = serve(&format!(
        "MC_STORE_CLUSTER_ID=blue {MASTER} --election={url}"
    ));
    let _others = serve(&format!("{MASTER} --election={url}"));
    let _node = serve(&format!(
        "MC_STORE_CLUSTER_ID=blue node --capacity=1MiB --master={url}"
    ));
    let status = |line: String| Process::spawn(command(&line)).wait().code();
    assert_eq!(
        status(format!("status --master={url}?cluster=blue")),
        Some(0)
    );
    assert_eq!(status(format!("status --master={url}")), Some(3));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_soft_pin_is_cut_to_the_masters_limit() {
    let master = Master::start(
        "--max_kv_soft_pin_ttl=1 --noallow_evict_soft_pinned_objects --max_threads=1",
    );
    let _node = master.node("--capacity=1MiB");
    let user = master.user("").await;
    let value = user
        .0
        .engine()
        .allocate(1 << 20, Access::Local)
        .await
        .unwrap();
    let options = PutOptions::default().pin(Pin::Soft(Some(Duration::from_secs(3600))));
    let mut puts = user.0.batch_put(&["pinned"], [value], &options).await;
    puts.remove(0).result.unwrap();
    te_testkit::eventually_async(TIMEOUT, async || user.put(0..1).await == [0]).await;
}
