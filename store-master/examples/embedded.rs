//! Runs a master inside a program of your own, until standard input ends.
//!
//! `cargo run -p store-master --example embedded -- 127.0.0.1:50051`

use std::time::Duration;
use std::{env, io};

use store_master::{Config, Master};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = env::args().nth(1).unwrap_or("127.0.0.1:0".into());
    let mut config = Config::default();
    config.lease = Duration::from_secs(5);

    let master = Master::start(&address, config).await?;
    println!("listening on {}; press Ctrl-D to stop", master.address());
    tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink())).await??;
    master.shutdown().await;
    Ok(())
}
