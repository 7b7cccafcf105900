//! The socket calls of a connection, for memory that may be on a device.
//!
//! Host memory goes straight to the kernel. Device memory passes through [`Parcel`]s, so that the
//! device copies one while the socket moves the next. A parcel keeps a [`Claim`] on each range that
//! it copies, and waits for its copies when it is dropped. So whatever waits for a frame to let go
//! of its memory waits for the copies too.

mod inbound;
mod outbound;
#[allow(unsafe_code)]
mod parcel;

use std::fmt;

use transport_core::{DeviceMemory, Error, Region};

use self::parcel::{Direction, Parcel};
pub(crate) use self::{
    inbound::{Inbound, Mark},
    outbound::{Outbound, SendError},
};

/// Part of a region on a device. Unlike a [`Lent`](crate::vectored::Lent), it yields no pointer.
#[derive(Debug)]
pub(crate) struct DeviceRange {
    region: Region,
    addr: u64,
    len: usize,
    claim: Box<dyn Claim>,
}

/// The right to touch some memory, for as long as this lives.
pub(crate) trait Claim: fmt::Debug + Send + 'static {
    /// Hears that bytes which were received did not reach the device.
    fn copy_in_failed(&self, error: &Error);
}

impl DeviceRange {
    pub(crate) fn new(region: &Region, addr: u64, len: usize, claim: impl Claim) -> Self {
        assert!(region.device().is_some() && region.contains(addr, len as u64));
        Self {
            region: region.clone(),
            addr,
            len,
            claim: Box::new(claim),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Leaves out the first `len` bytes.
    pub(crate) fn advance(&mut self, len: usize) {
        assert!(len <= self.len);
        self.addr += len as u64;
        self.len -= len;
    }

    /// Blocks for the copy.
    pub(crate) fn to_vec(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; self.len];
        self.device().copy_out(self.addr, &mut bytes)?;
        Ok(bytes)
    }

    fn device(&self) -> &dyn DeviceMemory {
        self.region.device().expect("`new` has checked")
    }
}
