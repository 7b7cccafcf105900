//! The `kvferry node` that `setup_dummy` attaches to.

use std::time::{Duration, Instant};

use store_client::AttachInfo;
use transfer_engine::{Error, PeerAddress, TransferError};

use super::{
    codes::{self, invalid},
    connection::Refusal,
};
use crate::node::Node;

/// That of `mooncake_client`.
const DEFAULT_PORT: u16 = 50052;
/// A node answers before it has joined its store, which it tries for this long.
const JOIN_PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn ask(own: &Node, address: &str) -> Result<AttachInfo, Refusal> {
    let address = PeerAddress::with_default_port(address, DEFAULT_PORT)
        .map_err(|error| bad_setting(format!("server_address: {error}")))?;
    let unanswered = |error: Error| (codes::RPC_FAIL, error.to_string());
    let peer = te_net::wait_for(
        format!("the node at {address}"),
        own.start_timeout,
        || own.engine().open_at(&address),
        |error| match error {
            Error::Transfer(TransferError::Unreachable { reason, .. }) => Some(reason.clone()),
            _ => None,
        },
    );
    let peer = peer.await.map_err(unanswered)?;
    let started = Instant::now();
    let info = loop {
        match AttachInfo::fetch(&peer).await.map_err(unanswered)? {
            Some(info) => break info,
            None if started.elapsed() < JOIN_PATIENCE => tokio::time::sleep(RETRY_PAUSE).await,
            None => {
                let reason =
                    format!("{address} is no `kvferry node`, or has yet to join its master");
                return Err((codes::RPC_FAIL, reason));
            }
        }
    };
    if info.master.is_empty() {
        return Err(bad_setting(format!(
            "the node at {address} does not name its master, since that address holds a \
                 password; give the cluster a secret, with KVFERRY_SECRET_FILE"
        )));
    }
    Ok(info)
}

fn bad_setting(reason: String) -> Refusal {
    (codes::code(&invalid(&reason)), reason)
}
