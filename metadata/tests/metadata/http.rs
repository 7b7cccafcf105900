//! The HTTP client and server.

use std::{net::SocketAddr, time::Duration};

use metadata::{Directory, Error, HttpServer, HttpServerLimits};
use te_testkit::{Port, TIMEOUT};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::support::*;

suite!(start);

async fn start() -> (HttpServer, Cluster) {
    start_with(|_| ()).await
}

async fn start_with(adjust: impl FnOnce(&mut HttpServerLimits)) -> (HttpServer, Cluster) {
    let mut limits = HttpServerLimits::default();
    adjust(&mut limits);
    let server = HttpServer::bind("127.0.0.1:0", limits).await.unwrap();
    let cluster = Cluster::at(&format!("http://{}/metadata", server.local_addr()));
    (server, cluster)
}

/// Sends `text` and returns all that comes back before the server hangs up.
async fn exchange(server: SocketAddr, text: &str) -> String {
    let mut stream = TcpStream::connect(server).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    let mut reply = String::new();
    let read = timeout(TIMEOUT, stream.read_to_string(&mut reply));
    read.await.unwrap().unwrap();
    reply
}

async fn status(server: &HttpServer, request: &str, body: &str) -> u16 {
    let length = body.len();
    let text = format!("{request} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}");
    let reply = exchange(server.local_addr(), &text).await;
    reply.split(' ').nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn the_server_answers_as_mooncakes_does() {
    let (server, cluster) = start().await;
    for (request, body, expected) in [
        ("GET /metadata?key=a%2Fb", "", 404),
        ("DELETE /metadata?key=a%2Fb", "", 404),
        ("PUT /metadata?key=a%2Fb", "1", 200),
        ("PUT /metadata?key=a/b", "2", 200),
        ("GET /metadata?key=a%2Fb", "", 200),
        ("PUT /metadata?key=rpc_meta", "1", 200),
        ("PUT /metadata?key=rpc_meta", "1", 400),
        ("DELETE /metadata?key=rpc_meta", "", 200),
        ("PUT /metadata?key=rpc_meta", "2", 200),
        ("GET /metadata", "", 400),
        ("GET /metadata?key=", "", 400),
        ("POST /metadata?key=a", "", 405),
        ("GET /other?key=a%2Fb", "", 404),
    ] {
        assert_eq!(status(&server, request, body).await, expected, "{request}");
    }
    assert_eq!(cluster.read("a/b").await.unwrap(), "2");
}

#[tokio::test]
async fn a_web_page_may_not_write() {
    let (server, _) = start().await;
    let request = "PUT /metadata?key=a HTTP/1.0\r\nOrigin: http://other.test\r\n\r\n";
    let reply = exchange(server.local_addr(), request).await;
    assert!(reply.contains(" 403 "), "{reply}");
    assert_eq!(status(&server, "GET /metadata?key=a", "").await, 404);
}

#[tokio::test]
async fn the_server_refuses_what_is_over_its_limits_and_loses_nothing() {
    let (server, cluster) = start_with(|limits| {
        limits.value_bytes = 1000;
        limits.total_bytes = 2000;
    })
    .await;
    let put = async |key: &str, bytes| {
        let request = format!("PUT /metadata?key={key}");
        status(&server, &request, &"x".repeat(bytes)).await
    };
    for _ in 0..3 {
        assert_eq!(put("a", 1000).await, 200);
    }
    assert_eq!(put("a", 1001).await, 413);
    assert_eq!(put("b", 1000).await, 507);
    assert_eq!(cluster.read("a").await.unwrap().len(), 1000);
    cluster.erase("a").await;
    assert_eq!(put("b", 1000).await, 200);

    let head = "PUT /metadata?key=c HTTP/1.1\r\nConnection: close";
    for rest in [
        "Content-Length: 999999999999\r\n\r\n".to_owned(),
        format!(
            "Transfer-Encoding: chunked\r\n\r\n3e9\r\n{}",
            "x".repeat(1001)
        ),
    ] {
        let reply = exchange(server.local_addr(), &format!("{head}\r\n{rest}")).await;
        assert!(reply.starts_with("HTTP/1.1 413"), "{reply}");
    }
}

#[tokio::test]
async fn the_server_hangs_up_on_silent_slow_and_garbled_clients() {
    let (server, _) = start_with(|limits| limits.timeout = Duration::from_secs(1)).await;
    let exchange = |text| exchange(server.local_addr(), text);
    assert_eq!(exchange("").await, "");
    let unfinished = "PUT /metadata?key=a HTTP/1.1\r\nContent-Length: 2\r\n\r\n1";
    assert!(exchange(unfinished).await.starts_with("HTTP/1.1 408"));
    assert!(exchange("\0\r\n\r\n").await.starts_with("HTTP/1.1 400"));
    assert_eq!(status(&server, "GET /metadata?key=a", "").await, 404);
}

#[tokio::test]
async fn the_server_closes_connections_past_its_limit() {
    let (server, _) = start_with(|limits| {
        limits.connections = 1;
        limits.timeout = HOUR;
    })
    .await;
    let _admitted = TcpStream::connect(server.local_addr()).await.unwrap();
    assert_eq!(exchange(server.local_addr(), "").await, "");
}

#[tokio::test]
async fn records_return_after_a_restart() {
    let port = Port::reserve();
    let bind = || HttpServer::bind(port.address(), HttpServerLimits::default());
    let server = bind().await.unwrap();
    let cluster = Cluster::at(&format!("http://{}", port.address()));
    let claim = cluster.node(1, config()).await;

    server.shutdown().await;
    let error = claim.publish(&descriptor(2)).await.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    let _server = bind().await.unwrap();
    cluster.comes_to_show(1, 2).await;
}

#[tokio::test]
async fn a_wrong_path_is_explained() {
    let (server, _) = start().await;
    let location = format!("http://{}/meta", server.local_addr()).parse();
    let directory = Directory::connect(&location.unwrap(), config()).await;
    let refused = directory.unwrap().claim(NAME, address(1), alive).await;
    let error = refused.unwrap_err();
    assert!(error.to_string().contains("check the path"), "{error}");
}
