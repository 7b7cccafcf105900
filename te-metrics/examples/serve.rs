//! Serves metrics, and records a memory copy as if it were a transfer.
//!
//! `cargo run -p te-metrics --example serve` prints the page. Given an address such as
//! `127.0.0.1:9100`, it goes on serving it until Ctrl-C.

use std::net::SocketAddr;
use std::time::Instant;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let chosen = std::env::args().nth(1);
    let address: SocketAddr = chosen.as_deref().unwrap_or("127.0.0.1:0").parse()?;
    let exporter = te_metrics::serve(address)?;

    let block = vec![1u8; 1 << 20];
    let start = Instant::now();
    let copy = block.clone();
    te_metrics::record_batch("memcpy", "read", copy.len() as u64, 1, 0, start.elapsed());

    print!("{}", te_metrics::render()?);
    eprintln!("Serving http://{}/metrics", exporter.local_addr());
    while chosen.is_some() {
        std::thread::park();
    }
    Ok(())
}
