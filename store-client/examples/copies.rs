//! Puts pages with one copy and with three, on donors that are some way off, and prints the median
//! microseconds of a put in each round as JSON.
//!
//! `cargo run --release -p store-client --example copies [PAGES PAGE_BYTES [DELAY_MICROS]]`
//!
//! The whole store runs in this process. Relays delay all that goes to a donor or comes from it, by
//! 1 ms each way unless told otherwise.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use store_client::{Client, PutOptions, Stored};
use store_donor::Donor;
use store_master::Master;
use transfer_engine::{Access, Buffer, Engine, EngineConfig, PeerAddress, Protocol};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const COPIES: [u32; 2] = [1, 3];
const ROUNDS: usize = 3;
const PUTS: usize = 25;

/// A donor's ports are on the first host, and their relays have the same numbers on the second.
const DONOR_HOST: &str = "127.0.0.1";
const RELAY_HOST: &str = "127.0.0.2";

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let pages: usize = args.next().map_or(Ok(4), |it| it.parse())?;
    let page_bytes: usize = args.next().map_or(Ok(20 << 10), |it| it.parse())?;
    let delay_micros: u64 = args.next().map_or(Ok(1000), |it| it.parse())?;
    let delay = Duration::from_micros(delay_micros);

    let master = Master::start("127.0.0.1:0", Default::default()).await?;
    let address = master.address().to_string();
    // Enough that no put has to evict.
    let room = 2 * COPIES.len() * (ROUNDS + 1) * PUTS * pages * page_bytes;
    let mut donors = Vec::new();
    for _ in 0..COPIES[1] {
        donors.push(distant_donor(address.parse()?, room, delay).await?);
    }
    let engine = Engine::start(over_tcp()).await?;
    let client = Client::connect(engine.clone(), &address, Default::default()).await?;
    let pool = engine.allocate(pages * page_bytes, Access::Local).await?;
    let mut values: Vec<_> = pool.into_chunks(page_bytes).collect();

    // In alternating rounds, so that a busy moment favours neither. The first opens connections.
    let mut medians = BTreeMap::<_, Vec<_>>::new();
    for round in 0..=ROUNDS {
        for copies in COPIES {
            let median = time_puts(&client, round, copies, &mut values).await?;
            if round > 0 {
                let rounds = medians.entry(copies.to_string()).or_default();
                rounds.push(median.as_micros());
            }
        }
    }
    println!(r#"{{"delay_micros": {delay_micros}, "put_micros": {medians:?}}}"#);

    futures::future::join_all(donors.into_iter().map(Donor::shutdown)).await;
    Ok(())
}

/// The median time of one round's puts.
async fn time_puts(
    client: &Client,
    round: usize,
    copies: u32,
    values: &mut Vec<Buffer>,
) -> Result<Duration> {
    let (options, mut times) = (PutOptions::default().replicas(copies), Vec::new());
    for put in 0..PUTS {
        let keys = (0..values.len()).map(|page| format!("{round}/{copies}/{put}/{page}"));
        let (keys, started) = (Vec::from_iter(keys), Instant::now());
        let outcomes = client.batch_put(&keys, values.drain(..), &options).await;
        times.push(started.elapsed());
        for outcome in outcomes {
            match outcome.result? {
                Stored::Written { replicas, .. } if replicas == copies => {}
                other => return Err(format!("a put of {copies} copies gave {other:?}").into()),
            }
            values.extend(outcome.buffers);
        }
    }
    times.sort_unstable();
    Ok(times[PUTS / 2])
}

fn over_tcp() -> EngineConfig {
    let mut config = EngineConfig::default();
    config.protocols = Protocol::Tcp.into();
    config
}

/// A donor whose peer port, data port and connection to the master all lie behind relays.
async fn distant_donor(master: SocketAddr, bytes: usize, delay: Duration) -> Result<Donor> {
    let relayed_port = || -> io::Result<u16> {
        let own = TcpListener::bind((DONOR_HOST, 0))?.local_addr()?;
        relay(TcpListener::bind((RELAY_HOST, own.port()))?, own, delay);
        Ok(own.port())
    };
    let to_master = TcpListener::bind((DONOR_HOST, 0))?;
    let address = to_master.local_addr()?.to_string();
    relay(to_master, master, delay);

    let mut config = over_tcp();
    config.listen = PeerAddress::new(DONOR_HOST, relayed_port()?);
    config.tcp_port = relayed_port()?;
    config.advertised_host = Some(RELAY_HOST.into());
    let engine = Engine::start(config).await?;
    Ok(Donor::start(engine, &address, store_donor::Config::new(bytes)).await?)
}

/// Passes each of the listener's connections on to `target`. It runs on threads, since tokio's
/// timers count whole milliseconds.
fn relay(listener: TcpListener, target: SocketAddr, delay: Duration) {
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (near, far) = (listener.accept()?.0, TcpStream::connect(target)?);
            carry(near.try_clone()?, far.try_clone()?, delay)?;
            carry(far, near, delay)?;
        }
    });
}

/// Writes each piece `delay` after it was read, and goes on reading meanwhile.
fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (pieces, delayed) = mpsc::sync_channel(256);
    thread::spawn(move || {
        let mut bytes = vec![0; 256 << 10];
        while let Ok(len @ 1..) = from.read(&mut bytes)
            && (pieces.send((Instant::now() + delay, bytes[..len].to_vec()))).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, piece) in delayed {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&piece)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
