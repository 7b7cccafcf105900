//! Asking whether a donor's process is still there.

use std::io::ErrorKind;
use std::time::Duration;

use store_protocol::DonorIdentity;

const TIMEOUT: Duration = Duration::from_secs(1);

/// Hands `donor` back if its host says that nothing listens on its port. Silence proves nothing.
pub(crate) async fn find_dead(donor: DonorIdentity) -> Option<DonorIdentity> {
    let connected = tokio::time::timeout(TIMEOUT, te_net::connect(&*donor.address)).await;
    let error = connected.ok()?.err()?;
    (error.kind() == ErrorKind::ConnectionRefused).then_some(donor)
}
