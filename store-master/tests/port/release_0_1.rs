//! Release 0.1 and this one refuse each other by name. The frames are that release's: never edit them.

use store_protocol::{ClientInfo, Reason, VERSION};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::{MAGIC, exchange, refusal, start};

/// What its clients and its donors open with.
const HELLO: &[u8] = b"\x12\x04\x08\x01\x10\x01";

#[tokio::test]
async fn its_client_or_donor_is_told_both_versions_and_to_upgrade() {
    let master = start().await;
    let mut stream = TcpStream::connect(master.address()).await.unwrap();
    stream.write_all(MAGIC).await.unwrap();
    stream.read_exact(&mut [0; MAGIC.len()]).await.unwrap();

    // It shows the detail of any refusal, and gives up on all but `NotLeader`.
    let refusal = refusal(exchange(&mut stream, HELLO).await);
    assert_eq!(refusal.reason(), Reason::Incompatible);
    assert_eq!(
        refusal.detail,
        format!(
            "the master speaks store protocol {VERSION} and the client or donor speaks 1; \
             upgrade kvferry on the client or donor"
        )
    );
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn its_master_finds_no_version_in_common_and_its_refusal_is_shown() {
    // It takes a hello whose fields 1 and 2 span its own version.
    let version = u8::try_from(VERSION).unwrap();
    let hello = [0, 0, 0, 8, 0x12, 6, 0x08, version, 0x10, version, 0x1a, 0];
    const DETAIL: &str =
        "the master speaks store protocol 1 and the caller 4 to 4; upgrade the older one";
    let refusal = [b"\0\0\0\x55\x1a\x53\x08\x01\x12\x4f", DETAIL.as_bytes()].concat();

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let master = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        for (expected, answer) in [(MAGIC, MAGIC), (&hello, &refusal)] {
            let mut received = vec![0; expected.len()];
            stream.read_exact(&mut received).await.unwrap();
            assert_eq!(received, expected);
            stream.write_all(answer).await.unwrap();
        }
    };
    let dialled = store_protocol::dial(&address, None, ClientInfo::default());
    let error = tokio::join!(dialled, master).0.unwrap_err();
    assert!(error.is_permanent());
    assert!(error.to_string().contains(DETAIL), "{error}");
}
