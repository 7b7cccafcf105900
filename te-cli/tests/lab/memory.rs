//! The pages of a node's lent memory. Only in the guest may a test reserve some.

use std::fs;

use store_client::{Client, PutOptions, Source};
use te_testkit::{TIMEOUT, assert_pattern, lab, pattern};
use transfer_engine::{Access, Engine, EngineConfig, Protocol};

use crate::kvferry::{command, serve};

/// Four huge pages, the last of them not whole.
const CAPACITY: usize = 7_000_000;
const LEN: usize = 100_000;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RDMA devices; `cargo xtask test` runs it in the lab"]
async fn lent_memory_is_spread_in_huge_pages_and_can_be_mapped_and_taken_over() {
    let state = tempfile::tempdir().unwrap();
    let (_master, master) = serve(&format!(
        "XDG_STATE_HOME={} master --port=0 --metrics_port=0",
        state.path().display()
    ));
    let device = &lab::side_b()[0];
    let node = format!("node --master={master} --capacity={CAPACITY} --device_name={device}");
    let transparent = memory_info("ShmemHugePages:");
    lend_and_take_over(&master, &node, || {
        assert_eq!(memory_info("ShmemHugePages:") - transparent, 4 * 2048);
    })
    .await;

    if lab::is_guest() {
        let node = format!("MC_STORE_USE_HUGEPAGE=1 {node}");
        assert_refused(&node, "cannot take 4 reserved pages of 2 MiB");
        fs::write("/proc/sys/vm/nr_hugepages", "6").unwrap();
        lend_and_take_over(&master, &node, || {
            assert_eq!(memory_info("HugePages_Free:"), 2);
        })
        .await;
        fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
    }
}

/// Checks the guest's pages with `check_pages` before the takeover and after it.
async fn lend_and_take_over(master: &str, node: &str, check_pages: impl Fn()) {
    let (mut first, address) = serve(node);
    let (beside, afar) = (connect(master, "auto").await, connect(master, "rdma").await);
    let mut value = afar.engine().allocate(LEN, Access::Local).await.unwrap();
    pattern(1, 0, value.bytes_mut().unwrap());
    let (options, keys) = (PutOptions::default(), [node]);
    let put = afar.batch_put(&keys, vec![value], &options).await;
    put[0].result.as_ref().unwrap();

    let check = async || {
        for (client, protocol) in [(&beside, Protocol::Local), (&afar, Protocol::Rdma)] {
            let room = client.engine().allocate(LEN, Access::Local).await.unwrap();
            let get = client.get(node, vec![room]).await;
            assert_eq!(get.result.unwrap().source, Source::Transport(protocol));
            assert_pattern(1, 0, get.buffers[0].bytes().unwrap());
        }
        if lab::is_guest() {
            let descriptor = afar.engine().open(&address).await.unwrap().descriptor();
            let (_seals, lent) = descriptor.buffers.split_last().unwrap();
            let names: Vec<_> = lent.iter().map(|it| &it.name).collect();
            assert_eq!(names, ["cpu:0", "cpu:1", "cpu:0", "cpu:1"]);
            check_pages();
        }
    };
    check().await;
    let other_pages = format!("MC_STORE_USE_HUGEPAGE=1 MC_STORE_HUGEPAGE_SIZE=1GB {node}");
    assert_refused(
        &format!("{other_pages} --take-over"),
        "no reserved pages of 1 GiB",
    );
    let (mut second, _) = serve(&format!("{node} --take-over --hand-over-timeout=0"));
    assert!(first.wait().success());
    check().await;
    assert!(second.terminate().success());
}

async fn connect(master: &str, protocols: &str) -> Client {
    let mut config = EngineConfig::default();
    (config.protocols, config.timeout) = (protocols.parse().unwrap(), TIMEOUT);
    config.rdma.devices = lab::side_a()[..1].to_vec();
    let engine = Engine::start(config).await.unwrap();
    (Client::connect(engine, master, Default::default()).await).unwrap()
}

fn assert_refused(line: &str, reason: &str) {
    let output = command(line).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains(reason),
        "{stderr}"
    );
}

fn memory_info(field: &str) -> i64 {
    let all = fs::read_to_string("/proc/meminfo").unwrap();
    let mut words = all.split_whitespace().skip_while(|&word| word != field);
    words.nth(1).unwrap().parse().unwrap()
}
