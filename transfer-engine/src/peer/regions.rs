use std::{collections::HashMap, ops::Range, sync::Arc, time::Instant};

use transport_core::{BufferDescriptor, Result};

use crate::{Operation, Request, SegmentDescriptor};

/// A peer's descriptor, with its ranges sorted for checking requests.
#[derive(Debug)]
pub(super) struct RemoteRegions {
    pub(super) descriptor: Arc<SegmentDescriptor>,
    /// The descriptor is no older than this.
    pub(super) asked: Instant,
    offered: Vec<Offered>,
}

#[derive(Debug)]
struct Offered {
    range: Range<u64>,
    is_writable: bool,
}

impl RemoteRegions {
    pub(super) fn new(descriptor: SegmentDescriptor, asked: Instant) -> Self {
        // Mooncake does not mark the chunks of a region, so all its RDMA buffers that touch count.
        let is_chunk = |buffer: &BufferDescriptor| {
            buffer.continues || (descriptor.incarnation.is_none() && !buffer.rkey.is_empty())
        };
        let mut buffers: Vec<_> = descriptor.buffers.iter().collect();
        buffers.sort_unstable_by_key(|buffer| buffer.addr);

        let mut offered = Vec::<Offered>::with_capacity(buffers.len());
        for buffer in buffers {
            let range = buffer.addr..buffer.addr.saturating_add(buffer.length);
            match offered.last_mut() {
                Some(last) if range.end <= last.range.end => {}
                Some(last) if range.start <= last.range.end && is_chunk(buffer) => {
                    last.range.end = range.end;
                }
                _ => offered.push(Offered {
                    range,
                    is_writable: !buffer.read_only,
                }),
            }
        }
        Self {
            descriptor: Arc::new(descriptor),
            asked,
            offered,
        }
    }

    /// Checks that each span lies within one region that allows the operation, so that a bad
    /// request is refused whole, before any of it is sent.
    pub(super) fn check(&self, request: &Request) -> Result<()> {
        for span in request.spans().filter(|span| span.len > 0) {
            let index = self
                .offered
                .partition_point(|region| region.range.end <= span.remote);
            let is_offered = self.offered.get(index).is_some_and(|region| {
                region.range.start <= span.remote
                    && span.len as u64 <= region.range.end - span.remote
                    && (region.is_writable || request.operation() == Operation::Read)
            });
            if !is_offered {
                return Err(span.out_of_range());
            }
        }
        Ok(())
    }

    /// Whether a buffer that both have has other RDMA keys here.
    pub(super) fn has_other_keys(&self, earlier: &Self) -> bool {
        let buffers = earlier.descriptor.buffers.iter();
        let keys: HashMap<_, _> = buffers.map(|it| (it.addr, &it.rkey)).collect();
        let differs = |it: &BufferDescriptor| keys.get(&it.addr).is_some_and(|&k| *k != it.rkey);
        self.descriptor.buffers.iter().any(differs)
    }

    /// Mooncake has no incarnation, but takes a random data port each time it starts.
    pub(super) fn is_same_incarnation(&self, other: &Self) -> bool {
        let incarnation = |it: &Self| (it.descriptor.incarnation, it.descriptor.tcp_data_port);
        incarnation(self) == incarnation(other)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Access, Buffer};

    #[test]
    fn new_keys_are_told_from_new_buffers() {
        let regions = |buffers| {
            let descriptor = serde_json::from_value(json!({"buffers": buffers}));
            RemoteRegions::new(descriptor.unwrap(), Instant::now())
        };
        let earlier = regions(json!([{"addr": 100, "rkey": [1, 2]}]));
        let grown = regions(json!([{"addr": 100, "rkey": [1, 2]}, {"addr": 9, "rkey": [3, 4]}]));
        assert!(!grown.has_other_keys(&earlier));
        assert!(regions(json!([{"addr": 100, "rkey": [1, 7]}])).has_other_keys(&earlier));
    }

    #[test]
    fn a_request_may_cross_chunks_but_not_regions() {
        let descriptor = json!({"kvferry_incarnation": 1, "buffers": [
            {"addr": 300, "length": 100, "kvferry_read_only": true},
            {"addr": 100, "length": 100},
            {"addr": 200, "length": 100, "kvferry_continues": true},
        ]});
        let regions =
            RemoteRegions::new(serde_json::from_value(descriptor).unwrap(), Instant::now());
        let allows = |operation, addr, len| {
            let buffer = Buffer::allocate(len, Access::Local).unwrap();
            regions
                .check(&Request::new(operation, buffer, addr))
                .is_ok()
        };
        assert!(allows(Operation::Write, 100, 200) && allows(Operation::Read, 300, 100));
        assert!(!allows(Operation::Read, 99, 2) && !allows(Operation::Read, 299, 2));
        assert!(!allows(Operation::Read, 400, 1) && !allows(Operation::Write, 300, 1));
    }
}
