//! The master's count of queue pairs. TCP has none, so a bare connection reports some.

use std::time::Duration;

use store_master::Master;
use store_protocol::{Call, Heartbeat, ToMaster};
use te_testkit::{Port, Process, Prometheus, TIMEOUT, eventually};

use crate::cluster::*;

te_testkit::role!(master);
fn master(args: &[String]) {
    let mut config = master_config();
    config.donor_timeout = Duration::from_secs(args[2].parse().unwrap());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _master = runtime.block_on(Master::start(&args[0], config)).unwrap();
    let _exporter = te_metrics::serve(([127, 0, 0, 1], args[1].parse().unwrap())).unwrap();
    println!("serving");
    for question in std::io::stdin().lines() {
        let page = te_metrics::render().unwrap().replace('\n', "|");
        println!("{}: {page}", question.unwrap());
    }
}

/// A master with a metrics page of its own.
struct Watched {
    process: Process,
    address: String,
    ports: [Port; 2],
}

impl Watched {
    fn start(ports: [Port; 2], silence: Duration) -> Self {
        let address = ports[0].address().to_string();
        let (metrics, silence) = (ports[1].number(), silence.as_secs());
        let args = [address.clone(), metrics.to_string(), silence.to_string()];
        let mut process = Process::role(master, args);
        process.wait_for_line("serving");
        Self {
            process,
            address,
            ports,
        }
    }

    fn wait_for(&mut self, total: u64, clients: &[(&str, u64)]) {
        let series = |(name, count): &(&str, u64)| format!("{{client=\"{name}\"}} {count}|");
        eventually(TIMEOUT, || {
            self.process.send_line("page");
            let page = self.process.wait_for_line("page: ");
            page.contains(&format!("|master_cluster_queue_pairs {total}|"))
                && page.matches("|master_client_queue_pairs{").count() == clients.len()
                && clients.iter().all(|client| page.contains(&series(client)))
        });
    }

    /// Reports for as long as the task lives, or once.
    async fn report(&self, heartbeat: Heartbeat, beats: usize) -> tokio::task::JoinHandle<()> {
        let (sender, receiver, welcome) =
            store_protocol::dial(&self.address, None, Default::default())
                .await
                .unwrap();
        let message = ToMaster::one_way(Call::Heartbeat(heartbeat));
        tokio::spawn(async move {
            let _open = receiver;
            for _ in 0..beats {
                sender.send(&message).unwrap();
                tokio::time::sleep(welcome.heartbeat_interval()).await;
            }
            std::future::pending().await
        })
    }
}

fn ports() -> [Port; 2] {
    [Port::reserve(), Port::reserve()]
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_clients_and_donors_are_listed_by_each_master_until_they_leave() {
    let mut watched = Watched::start(ports(), TIMEOUT);
    let client = connect(&watched.address, client_config()).await;
    let (shared, lone) = (client.engine().clone(), engine().await);
    let on_shared = lend(shared.clone(), &watched.address, PAGE).await;
    let on_lone = lend(lone.clone(), &watched.address, PAGE).await;
    assert_eq!(client.queue_pairs(), 0);
    watched.wait_for(0, &[(shared.name(), 0), (lone.name(), 0)]);

    on_shared.shutdown().await;
    on_lone.shutdown().await;
    watched.wait_for(0, &[(shared.name(), 0)]);
    watched.process.kill();
    let mut watched = Watched::start(watched.ports, TIMEOUT);
    watched.wait_for(0, &[(shared.name(), 0)]);
    drop(client);
    watched.wait_for(0, &[]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_client_leaves_the_count() {
    let mut watched = Watched::start(ports(), Duration::from_secs(3));
    let _talks = watched.report(Heartbeat::new(1, "a", 2), usize::MAX).await;
    let _stops = watched.report(Heartbeat::new(2, "b", 5), 3).await;
    watched.wait_for(7, &[("a", 2), ("b", 5)]);
    watched.wait_for(2, &[("a", 2)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn prometheus_reads_any_name_as_text() {
    let watched = Watched::start(ports(), TIMEOUT);
    let name = "a\\\"} 9\nmaster_key_count 7 \\\\é\\";
    let _client = watched.report(Heartbeat::new(1, name, 3), usize::MAX).await;
    let prometheus = Prometheus::scraping(&[watched.ports[1].address()]);
    let query = format!("master_client_queue_pairs{{client={name:?}}}");
    eventually(TIMEOUT, || prometheus.query(&query) == Some(3.0));
    assert_eq!(prometheus.query("master_key_count"), Some(0.0));
}
