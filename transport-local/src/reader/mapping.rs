use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    ptr,
};

use tokio::runtime::Handle;
use transport_core::{
    Error, Operation,
    provider::{InFlight, SharedView, Slice},
};

use crate::lease::{Lapse, Lease};

/// One region of a peer, mapped for reading.
#[derive(Debug)]
pub(super) struct Mapping {
    peer: String,
    region: Range<u64>,
    /// `None` only while the mapping is being dropped.
    view: Option<SharedView>,
    lease: Lease,
    runtime: Handle,
}

impl Mapping {
    /// Keeps no descriptor of the memory, which a forked child would hold on to.
    pub(super) fn new(
        peer: &str,
        region: Range<u64>,
        [memory, socket, process]: [OwnedFd; 3],
    ) -> io::Result<Self> {
        let len = usize::try_from(region.end - region.start).map_err(io::Error::other)?;
        Ok(Self {
            peer: peer.to_owned(),
            region,
            view: Some(SharedView::map(memory.as_fd(), len)?),
            lease: Lease::new(socket, process)?,
            runtime: Handle::current(),
        })
    }

    /// The addresses that it has in the peer.
    pub(super) fn region(&self) -> &Range<u64> {
        &self.region
    }

    pub(super) fn lease(&self) -> &Lease {
        &self.lease
    }

    /// The bytes count only if the lease is found to hold afterwards.
    pub(super) fn copy(&self, batch: &InFlight, slice: &Slice) {
        let request = batch.request(slice.request);
        let (buffer, len) = (request.buffer(), slice.len as u64);
        assert!(request.operation() == Operation::Read && buffer.region().device().is_none());
        assert!(buffer.addr() <= slice.local);
        assert!(slice.local + len <= buffer.addr() + buffer.len() as u64);
        assert!(self.region.start <= slice.remote && slice.remote + len <= self.region.end);

        buffer.region().prepare(slice.local, slice.len);
        let view = self.view.as_ref().expect("only `drop` takes it");
        let source = (view.as_ptr()).wrapping_add((slice.remote - self.region.start) as usize);
        let target = ptr::with_exposed_provenance_mut(slice.local as usize);
        // SAFETY: the source is inside the view, which cannot fault. The target is host memory
        // inside a buffer that its owner has given up while `batch` is held, and so no part of the
        // view. No reference to either exists. Whoever writes to one of them meanwhile races as
        // with a NIC, and leaves a mix of bytes, all of them valid.
        unsafe { ptr::copy_nonoverlapping(source, target, slice.len) };
    }

    pub(super) fn explain(&self, lapse: Lapse, slice: &Slice) -> Error {
        match lapse {
            Lapse::Unregistered => slice.out_of_range(),
            Lapse::TargetGone => Error::Unreachable {
                peer: self.peer.clone(),
                reason: "it has stopped".to_owned(),
            },
        }
    }
}

impl Drop for Mapping {
    /// The last to let go of a dead peer's memory frees every page of it, which can take seconds.
    fn drop(&mut self) {
        let view = self.view.take();
        self.runtime.spawn_blocking(move || drop(view));
    }
}
