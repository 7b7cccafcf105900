//! A node in a process of its own, which gets killed.

use std::time::Duration;

use te_testkit::{Process, TIMEOUT, eventually_async};

use crate::support::*;

pub(crate) async fn records_expire(url: &str) {
    let cluster = Cluster::at(url);
    let mut process = Process::role(node, [url]);
    process.wait_for_line("published");
    cluster.comes_to_show(1, 1).await;
    process.kill();
    eventually_async(TIMEOUT, async || cluster.is_empty().await).await;
}

te_testkit::role!(node);
fn node(args: &[String]) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut config = config();
    config.lease_ttl = Duration::from_secs(2);
    let _claim = runtime.block_on(async { Cluster::at(&args[0]).node(1, config).await });
    println!("published");
    std::io::stdin().lines().count();
}
