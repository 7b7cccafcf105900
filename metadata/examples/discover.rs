//! One node publishes a segment, and another finds it by name.
//!
//! ```sh
//! cargo run -p metadata --example discover                            # in memory
//! cargo run -p metadata --example discover -- redis://127.0.0.1:6379
//! ```

use std::{env, error::Error, process::ExitCode};

use metadata::{Config, Directory, Location};
use tokio::net::{TcpListener, TcpStream};
use transport_core::{Identity, PeerAddress, Protocol, SegmentDescriptor};

const NAME: &str = "example-prefill";

#[tokio::main]
async fn main() -> ExitCode {
    let location = env::args().nth(1);
    match run(location.as_deref().unwrap_or("memory://example")).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(location: &str) -> Result<(), Box<dyn Error>> {
    let location: Location = location.parse()?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = PeerAddress::from(listener.local_addr()?);
    let prefill = Directory::connect(&location, Config::default()).await?;
    let claim = prefill.claim(NAME, address.clone(), answers).await?;

    let mut descriptor = SegmentDescriptor::new(&Identity::new(NAME));
    descriptor.announce(Protocol::Tcp);
    descriptor.tcp_data_port = address.port();
    claim.publish(&descriptor).await?;
    println!("published {NAME} in {location}");

    let decode = Directory::connect(&location, Config::default()).await?;
    println!("{NAME} listens at {}", decode.locate(NAME).await?);
    let found = decode.descriptor(NAME).await?;
    println!("{NAME} offers TCP: {}", found.offers(Protocol::Tcp));

    let rival = PeerAddress::new("127.0.0.1", 1);
    if let Err(refusal) = decode.claim(NAME, rival, answers).await {
        println!("a second claim is refused: {refusal}");
    }

    Ok(claim.withdraw().await?)
}

async fn answers(holder: PeerAddress) -> bool {
    let connect = TcpStream::connect((holder.host(), holder.port()));
    let reply = tokio::time::timeout(Config::default().timeout, connect).await;
    matches!(reply, Ok(Ok(_)))
}
