//! Finding a free port within a range.

use std::{io, ops::RangeInclusive};

use transport_core::Result;

use crate::TransferError;

/// Calls `bind` with `port`; or, if that is 0 and there is a range, with each port of the range
/// until one is free.
pub(crate) async fn bind<T, F: Future<Output = Result<T>>>(
    port: u16,
    free_ports: Option<&RangeInclusive<u16>>,
    bind: impl Fn(u16) -> F,
) -> Result<T> {
    let Some(range) = free_ports.filter(|_| port == 0) else {
        return bind(port).await;
    };
    // At random, so that a Mooncake peer can tell a restart by the new port.
    let mut ports: Vec<_> = range.clone().collect();
    fastrand::shuffle(&mut ports);
    for port in ports {
        match bind(port).await {
            Err(TransferError::Io { cause, .. }) if cause.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound,
        }
    }
    let (least, most) = (range.start(), range.end());
    Err(TransferError::Invalid(format!(
        "no port from {least} to {most} is free; widen the range"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn taken_ports_are_passed_over_until_the_range_is_spent() {
        let only_7 = async |port| match port {
            7 => Ok(port),
            _ => Err(TransferError::io("listen", io::ErrorKind::AddrInUse.into())),
        };
        assert_eq!(bind(0, Some(&(1..=50)), only_7).await.unwrap(), 7);
        assert!(bind(8, Some(&(1..=50)), only_7).await.is_err());
        let error = bind(0, Some(&(8..=50)), only_7).await.unwrap_err();
        assert!(error.to_string().contains("from 8 to 50"), "{error}");
    }
}
