//! Puts and gets.

use store_client::{Client, Source};
use store_donor::Donor;
use store_master::Master;
use te_testkit::Port;

use crate::{Place::*, *};

const LEN: usize = 600_001;

#[tokio::test(flavor = "multi_thread")]
async fn values_pass_between_host_and_device_buffers_through_donors_and_the_hot_cache() {
    let port = Port::reserve();
    let address = port.address().to_string();
    let mut config = store_master::Config::default();
    (config.donor_timeout, config.guard) = (TIMEOUT, TIMEOUT);
    let _master = Master::start(&address, config).await.unwrap();
    let mut config = store_donor::Config::new(32 * LEN);
    config.join_timeout = TIMEOUT;
    let donor = Donor::start(start_engine().await, &address, config);
    let _donor = donor.await.unwrap();
    let mut config = store_client::Config::default();
    config.timeout = TIMEOUT;
    (config.hot_cache_bytes, config.hot_cache_admit_after) = (32 * LEN, 1);
    let client = Client::connect(start_engine().await, &address, config);
    let client = client.await.unwrap();

    let places = [Host, Gpu(0), Gpu(1)];
    let pairs = places
        .into_iter()
        .flat_map(|from| places.map(|to| (from, to)));
    for (seed, (from, to)) in (0..).zip(pairs) {
        let (key, engine) = (format!("key-{seed}"), client.engine());
        let value = from.filled(engine, seed, LEN, Access::Local).await;
        client.put(&key, value).await.result.unwrap();
        for (place, is_hot) in [(to, false), (to, true), (from, true)] {
            let target = place.blank(engine, LEN, Access::Local).await;
            let got = client.get(&key, target).await;
            assert_eq!(got.result.unwrap().source == Source::HotCache, is_hot);
            assert_filled(&got.buffers.into_single().unwrap(), seed);
        }
    }
}

#[test]
fn stand_in_a_failure_of_the_callers_gpu_is_not_held_against_the_donor() {
    assert_succeeds(Process::role(broken_client, [""; 0]));
}

te_testkit::role!(broken_client);
#[tokio::main]
async fn broken_client(_: &[String]) {
    let store = paged::Store::start(8 * LEN, false).await;
    let value = Gpu(0)
        .filled(store.client.engine(), 1, LEN, Access::Local)
        .await;
    gpu::set_copies(0, gpu::Copies::Fail);
    let before = gpu::counts().single_copies;
    let error = store.client.put("key", value).await.result.unwrap_err();
    assert!(error.to_string().contains("GPU 0"), "{error}");
    assert_eq!(
        gpu::counts().single_copies - before,
        1,
        "it was tried again"
    );
}
