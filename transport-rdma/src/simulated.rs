//! Transports on devices that move nothing, for this project's benchmarks. Not a stable API.

use std::{sync::Arc, thread, time::Duration};

use transport_core::{Identity, Result};

use crate::{
    RdmaConfig, RdmaTransport,
    device::{Device, null::NullDevice},
};

/// As the only one of [`RdmaConfig::devices`], it names a device that moves nothing.
pub const NULL_DEVICE: &str = "null0";

/// A transport on `devices` devices, on each of which registering or deregistering a chunk takes
/// `delay`. Its requests succeed at once, and move no byte.
pub fn transport(
    identity: Identity,
    config: RdmaConfig,
    devices: usize,
    delay: Duration,
) -> Result<RdmaTransport> {
    let devices = (0..devices).map(|index| {
        let device = NullDevice::new(index, move |_| {
            thread::sleep(delay);
            Ok(())
        });
        (device.name().to_owned(), Ok(Arc::new(device) as _))
    });
    RdmaTransport::on_devices(identity, config, devices)
}
