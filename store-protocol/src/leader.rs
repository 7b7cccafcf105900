//! The way to whichever master leads.

use std::pin::Pin;

use metadata::MasterAddress;
use te_net::auth::Secret;

use crate::{ClientInfo, ConnectionError, FromMaster, Receiver, Sender, ToMaster, Welcome, dial};

/// Resolves once another master leads than the one that was dialled.
pub type Superseded = Pin<Box<dyn Future<Output = ()> + Send>>;

/// [Dials](dial) the master that leads. Fails as soon as another does, so that a frozen one does
/// not use up the handshake's time.
pub async fn dial_leader(
    master: &MasterAddress,
    secret: Option<&Secret>,
    caller: ClientInfo,
) -> Result<(Sender<ToMaster>, Receiver<FromMaster>, Welcome, Superseded), ConnectionError> {
    let leader = master.resolve().await?;
    let mut superseded: Superseded = Box::pin({
        let (master, leader) = (master.clone(), leader.clone());
        async move { master.superseded(&leader).await }
    });
    let (sender, receiver, welcome) = tokio::select! {
        connection = dial(&leader, secret, caller) => connection?,
        () = &mut superseded => return Err(ConnectionError::Superseded),
    };
    Ok((sender, receiver, welcome, superseded))
}
