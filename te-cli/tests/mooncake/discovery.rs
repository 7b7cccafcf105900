//! The HTTP metadata servers of both projects, and the records in them.

use std::net::TcpStream;

use metadata::{Condition, HttpServer, HttpServerLimits, Lease, Location};
use serde_json::Value;
use te_testkit::{Port, Process, TIMEOUT, eventually};

use crate::wheel;

pub(crate) const PEER_TO_PEER: &str = "P2PHANDSHAKE";

/// kvferry's server, and its connection string.
pub(crate) async fn our_http_server() -> (HttpServer, String) {
    let server = HttpServer::bind("127.0.0.1:0", HttpServerLimits::default());
    let server = server.await.unwrap();
    let url = format!("http://{}/metadata", server.local_addr());
    (server, url)
}

/// Mooncake's server, and its connection string.
pub(crate) fn their_http_server() -> (Process, String) {
    let port = Port::reserve();
    let mut python = wheel::python();
    python.args(["-m", "mooncake.http_metadata_server", "--host=127.0.0.1"]);
    python.arg(format!("--port={}", port.number()));
    let server = Process::spawn(python);
    eventually(TIMEOUT, || TcpStream::connect(port.address()).is_ok());
    (server, format!("http://{}/metadata", port.address()))
}

/// Changes the descriptor that the node `name` has published at `url`.
pub(crate) async fn edit_descriptor(url: &str, name: &str, edit: impl FnOnce(&mut Value)) {
    let store = url.parse::<Location>().unwrap().open(TIMEOUT).unwrap();
    let key = format!("mooncake/ram/{name}");
    let published = store.get(&key).await.unwrap().unwrap();
    let mut descriptor = serde_json::from_slice(&published).unwrap();
    edit(&mut descriptor);

    let (edited, lease) = (descriptor.to_string(), Lease::new(TIMEOUT));
    let unchanged = Condition::equals(&key, &published);
    let put = store.put(&key, edited.as_bytes(), lease, unchanged);
    assert!(put.await.unwrap().is_some());
}
