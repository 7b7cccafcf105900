//! Values as people type and read them.

use std::{collections::BTreeSet, time::Duration};

use bytesize::ByteSize;
use transfer_engine::Protocol;

/// A positive size: `4096`, `4KiB` or `2GB`.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let bytes = text
        .parse::<ByteSize>()
        .ok()
        .and_then(|size| size.as_u64().try_into().ok());
    bytes
        .filter(|&bytes| bytes > 0)
        .ok_or_else(|| "give a size above zero, such as 4096, 64KiB or 2GiB".to_owned())
}

/// A time such as `10s`. A bare number counts milliseconds.
pub(crate) fn milliseconds(text: &str) -> Result<Duration, String> {
    duration(text, Duration::from_millis)
}

/// A time such as `500ms`. A bare number counts seconds.
pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    duration(text, Duration::from_secs)
}

fn duration(text: &str, of_bare: fn(u64) -> Duration) -> Result<Duration, String> {
    let bare = text.parse().map(of_bare);
    bare.or_else(|_| humantime::parse_duration(text).map_err(|error| error.to_string()))
}

/// The transports that a run used: `tcp`, or `rdma,tcp` if it fell back.
pub(crate) fn transports(protocols: &BTreeSet<Protocol>) -> String {
    let names: Vec<_> = protocols.iter().map(|protocol| protocol.as_str()).collect();
    names.join(",")
}
