use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use te_metrics::{Error, QueuePairGuard, Registration, record_batch, record_registration, serve};
use te_testkit::{Port, Process, Prometheus, TIMEOUT, eventually, role};

const ANY_PORT: ([u8; 4], u16) = ([127, 0, 0, 1], 0);

fn ask(server: SocketAddr, request: &str) -> String {
    let mut stream = TcpStream::connect(server).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn scrape(server: SocketAddr) -> String {
    ask(server, "GET /metrics HTTP/1.1\r\n\r\n")
}

// Works for a while before it starts the exporter, then drops a queue pair for each line of input.
role!(late_node);
fn late_node(_: &[String]) {
    let mut queue_pairs: Vec<_> = (0..3).map(|_| QueuePairGuard::new()).collect();
    record_registration(Registration::Register, Duration::from_secs(2));
    record_registration(Registration::Register, Duration::from_millis(250));
    record_batch("tcp", "read", 1000, 10, 0, Duration::from_secs(7));

    let exporter = serve(ANY_PORT).unwrap();
    record_registration(Registration::Unregister, Duration::from_millis(125));
    record_batch("tcp", "read", 24, 5, 2, Duration::from_millis(3));
    println!("{}", exporter.local_addr());
    for _ in std::io::stdin().lines() {
        queue_pairs.pop();
    }
}

#[test]
fn prometheus_reads_a_node_whose_exporter_started_late() {
    let mut node = Process::role(late_node, [""]);
    let prometheus = Prometheus::scraping(&[node.wait_for_line("127.0.0.1").parse().unwrap()]);
    eventually(TIMEOUT, || prometheus.query("up") == Some(1.0));

    for (expression, expected) in [
        ("te_total_queue_pairs", 3.0),
        (
            "te_registration_latency_seconds{operation='register'}",
            0.25,
        ),
        (
            "te_registration_latency_seconds{operation='unregister'}",
            0.125,
        ),
        (
            "te_registration_duration_seconds_sum{operation='unregister'}",
            0.125,
        ),
        (
            "te_transfer_bytes_total{transport='tcp',operation='read'}",
            1024.0,
        ),
        ("te_transfer_requests_total", 15.0),
        ("te_transfer_errors_total", 2.0),
        (
            "histogram_quantile(1, te_transfer_batch_duration_seconds_bucket)",
            0.005,
        ),
    ] {
        assert_eq!(prometheus.query(expression), Some(expected), "{expression}");
    }
    node.send_line("");
    eventually(TIMEOUT, || {
        prometheus.query("te_total_queue_pairs") == Some(2.0)
    });
}

#[test]
fn a_taken_port_is_an_error_that_names_it() {
    let holder = TcpListener::bind(SocketAddr::from(ANY_PORT)).unwrap();
    let address = holder.local_addr().unwrap();
    let error = serve(address).unwrap_err();
    assert!(error.to_string().contains(&address.to_string()));
    assert!(
        matches!(error, Error::Listen { source, .. } if source.kind() == std::io::ErrorKind::AddrInUse)
    );
}

#[tokio::test]
async fn exporters_come_and_go_inside_a_runtime() {
    let port = Port::reserve();
    let (first, second) = (serve(port.address()).unwrap(), serve(ANY_PORT).unwrap());
    assert!(scrape(first.local_addr()).contains("te_total_queue_pairs 0"));
    drop(first);
    assert!(scrape(second.local_addr()).contains("te_total_queue_pairs 0"));
    // A child that another test is starting holds the old listener for a moment.
    eventually(TIMEOUT, || serve(port.address()).is_ok());
}

#[test]
fn silent_and_garbled_clients_do_not_block_a_scrape() {
    let exporter = serve(ANY_PORT).unwrap();
    let address = exporter.local_addr();
    let _silent: Vec<_> = (0..100)
        .map(|_| TcpStream::connect(address).unwrap())
        .collect();
    assert!(ask(address, "\u{1}\u{2}\r\n\r\n").starts_with("HTTP/1.1 400"));
    assert!(ask(address, "GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(scrape(address).starts_with("HTTP/1.1 200"));
}
