//! Telling Mooncake's master from one of ours that hangs up.

use store_client::{Client, Error};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::cluster::*;

/// Hangs up on every caller, after an answer to those whose first byte is `magic`.
async fn port_that_answers(magic: Option<u8>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = [0; 64];
            if stream.read(&mut request).await.is_ok() && Some(request[0]) == magic {
                stream.write_all(&request[..16]).await.unwrap();
            }
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_and_a_donor_give_up_on_a_mooncake_master_at_once() {
    let address = port_that_answers(Some(0x15)).await;
    let (mut client, mut donor) = (client_config(), store_donor::Config::new(PAGE));
    (client.timeout, donor.join_timeout) = (client.timeout * 9, client.timeout * 9);
    let attempts = async {
        let client = Client::connect(engine().await, &address, client).await;
        let donor = store_donor::Donor::start(engine().await, &address, donor).await;
        [
            client.unwrap_err().to_string(),
            donor.unwrap_err().to_string(),
        ]
    };
    for error in tokio::time::timeout(te_testkit::TIMEOUT, attempts)
        .await
        .unwrap()
    {
        assert!(error.contains("the two stores do not mix"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_that_only_hangs_up_is_not_taken_for_mooncake() {
    let mut config = client_config();
    config.timeout = SHORT;
    let address = port_that_answers(None).await;
    let error = Client::connect(engine().await, &address, config)
        .await
        .unwrap_err();
    assert!(
        matches!(error, Error::MasterUnreachable { reason, .. } if !reason.contains("Mooncake"))
    );
}
