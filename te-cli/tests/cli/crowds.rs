//! Hundreds of clients at once.

use std::{
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use store_client::Client;
use te_testkit::Port;
use transfer_engine::{Access, Engine, EngineConfig};

use crate::{
    descriptor,
    kvferry::{serve, serve_under},
};

const MASTER: &str = "master --rpc_port=0 --metrics_port=0";

#[test]
fn no_listen_queue_overflows_while_four_hundred_wait_in_it() {
    let ports = [(); 4].map(|()| Port::reserve());
    let [admin, metadata, events, metrics] = ports.each_ref().map(Port::number);
    let (master, rpc) = serve(&format!(
        "master --rpc_port=0 --metrics_port={admin} --enable_http_metadata_server \
         --http_metadata_server_port={metadata} --enable_kv_events --kv_events_backend_id=a \
         --kv_events_bind_endpoint=tcp://127.0.0.1:{events}"
    ));
    let (node, peer_port) = serve(&format!(
        "node --master={rpc} --capacity=1MiB --metrics_port={metrics}"
    ));
    let data_port = format!("127.0.0.1:{}", descriptor(&peer_port)["tcp_data_port"]);

    master.freeze();
    node.freeze();
    let named = [rpc, peer_port, data_port].map(|it| it.parse::<SocketAddr>().unwrap());
    for address in named.into_iter().chain(ports.iter().map(Port::address)) {
        // A queue that is full drops the attempt, and a frozen process never makes room.
        let connect = |_| TcpStream::connect_timeout(&address, te_testkit::TIMEOUT);
        let connections: Result<Vec<_>, _> = (0..400).map(connect).collect();
        assert!(connections.is_ok(), "{address}: {connections:?}");
    }
}

/// A new client, which has put and got a value over connections that it keeps.
async fn served_client(master: &str, key: &str) -> Result<Client, String> {
    let mut config = EngineConfig::default();
    config.protocols = "tcp".parse().unwrap();
    let engine = Engine::start(config).await.unwrap();
    let buffer = engine.allocate(8, Access::Local).await.unwrap();
    let client = Client::connect(engine, master, Default::default())
        .await
        .unwrap();
    let put = client.put(key, buffer).await;
    put.result.map_err(|error| error.to_string())?;
    let got = client.get(key, put.buffers).await.result;
    got.map(|_| client).map_err(|error| error.to_string())
}

#[tokio::test]
async fn a_donor_serves_more_clients_than_its_soft_limit_of_files_allows() {
    crate::allow_many_files();
    let (_master, master) = serve(MASTER);
    let node = format!("node --master={master} --capacity=16MiB");
    let (node, _) = serve_under("prlimit --nofile=1024:4096", &node);
    let mut clients = Vec::new();
    for nth in 0..600 {
        clients.push(served_client(&master, &nth.to_string()).await.unwrap());
    }
    let files = std::fs::read_dir(format!("/proc/{}/fd", node.id())).unwrap();
    assert!(files.count() > 1024);
}

#[tokio::test]
async fn a_donor_at_its_hard_limit_names_it_at_once_and_recovers() {
    let (_master, master) = serve(MASTER);
    let node = format!("node --master={master} --capacity=16MiB");
    let (mut node, _) = serve_under("prlimit --nofile=128", &node);
    let mut clients = Vec::new();
    let (error, waited) = loop {
        let started = Instant::now();
        match served_client(&master, &clients.len().to_string()).await {
            Ok(client) => clients.push(client),
            Err(error) => break (error, started.elapsed()),
        }
    };
    assert!(error.contains("limit of 128 open files"), "{error}");
    assert!(waited < Duration::from_secs(3), "{waited:?}");
    node.wait_for_line("limit of 128 open files");

    drop(clients);
    let is_served = async || served_client(&master, "again").await.is_ok();
    te_testkit::eventually_async(te_testkit::TIMEOUT, is_served).await;
}
