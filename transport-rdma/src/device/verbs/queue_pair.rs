//! A reliable connection for one-sided reads and writes.

use std::{
    ffi::c_int,
    fmt, io,
    ptr::{self, NonNull},
    sync::Arc,
};

use ibverbs::{ibv_access_flags as Flags, ibv_qp_type};
use transport_core::Operation;

use super::{
    completion_queue::VerbsCompletionQueue,
    ffi::{self, check, created, ibv_qp_attr_mask as Mask, ibv_qp_state as state},
};
use crate::{
    device::{MAX_GATHER, QueuePair, Route, WorkRequest},
    silence::Timeouts,
};

/// Reads outstanding in each direction. Mooncake assumes this many without asking.
const READS_IN_FLIGHT: c_int = 16;
/// Soft-RoCE answers all its reads before it looks at any answer. On a slow CPU, more than these
/// can outlast the wait for an acknowledgement, and are sent twice.
const SOFT_READS_IN_FLIGHT: c_int = 4;
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
const HOP_LIMIT: u8 = 16;

type PostSend = unsafe extern "C" fn(
    *mut ffi::ibv_qp,
    *mut ffi::ibv_send_wr,
    *mut *mut ffi::ibv_send_wr,
) -> c_int;

pub(super) struct VerbsQueuePair {
    raw: NonNull<ffi::ibv_qp>,
    post_send: PostSend,
    max_gather: usize,
    /// Both are reused by every `post`, so that posting does not allocate.
    requests: Vec<ffi::ibv_send_wr>,
    ranges: Vec<ffi::ibv_sge>,
    queue: Arc<VerbsCompletionQueue>,
}

// SAFETY: see the parent module's header. The pointers in `requests` are used only within `post`.
unsafe impl Send for VerbsQueuePair {}
// SAFETY: as above.
unsafe impl Sync for VerbsQueuePair {}

impl VerbsQueuePair {
    pub(super) fn new(queue: Arc<VerbsCompletionQueue>, depth: usize) -> io::Result<Self> {
        let post_send = queue.domain.context.ops().post_send;
        let post_send = post_send.expect("every provider can send");
        let device = &queue.domain.attributes;
        let max_gather = (device.max_sge.min(device.max_sge_rd)).clamp(1, MAX_GATHER as c_int);
        // The call takes a prefix of this type. Older releases read that prefix's padding as
        // `comp_mask`, so it must be zero.
        let mut attributes = ffi::ibv_qp_init_attr_ex {
            send_cq: queue.raw.as_ptr(),
            recv_cq: queue.raw.as_ptr(),
            cap: ffi::ibv_qp_cap {
                max_send_wr: u32::try_from(depth).map_err(io::Error::other)?,
                max_recv_wr: 1,
                max_send_sge: max_gather as u32,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue are live, and the result holds both.
        let raw = created("ibv_create_qp", unsafe {
            ffi::ibv_create_qp(queue.domain.raw.as_ptr(), (&raw mut attributes).cast())
        })?;
        Ok(Self {
            raw,
            post_send,
            max_gather: max_gather as usize,
            requests: Vec::new(),
            ranges: Vec::new(),
            queue,
        })
    }

    fn modify(&mut self, step: &str, mut to: ffi::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is live, and the attributes hold no pointers.
        check(step, unsafe {
            ffi::ibv_modify_qp(self.raw.as_ptr(), &raw mut to, mask)
        })
    }

    fn attributes(&self, route: &Route) -> ffi::ibv_qp_attr {
        let (device, config) = (&self.queue.domain.attributes, &self.queue.domain.config);
        let reads = match device.vendor_id {
            SOFT_ROCE_VENDOR => SOFT_READS_IN_FLIGHT,
            _ => READS_IN_FLIGHT,
        };
        ffi::ibv_qp_attr {
            port_num: config.port,
            pkey_index: route.pkey_index,
            // What a peer may really do is decided per region.
            qp_access_flags: (Flags::IBV_ACCESS_REMOTE_READ | Flags::IBV_ACCESS_REMOTE_WRITE).0,
            path_mtu: (route.mtu / 128).ilog2(),
            dest_qp_num: route.peer_queue_pair,
            rq_psn: route.peer_psn,
            sq_psn: route.psn,
            max_dest_rd_atomic: READS_IN_FLIGHT.min(device.max_qp_rd_atom) as u8,
            max_rd_atomic: reads.min(device.max_qp_init_rd_atom) as u8,
            min_rnr_timer: 12,
            timeout: Timeouts::new(config).ack_exponent,
            retry_cnt: config.retry_count,
            ah_attr: ffi::ibv_ah_attr {
                grh: ffi::ibv_global_route {
                    dgid: ffi::ibv_gid {
                        raw: route.peer_gid.0,
                    },
                    // The kernel then derives the UDP port from the two queue pair numbers, so
                    // each queue pair may take its own way through a bond or ECMP.
                    flow_label: 0,
                    sgid_index: route.gid_index,
                    hop_limit: HOP_LIMIT,
                    traffic_class: config.traffic_class,
                },
                dlid: route.peer_lid,
                sl: config.service_level,
                is_global: 1,
                port_num: config.port,
                ..Default::default()
            },
            ..Default::default()
        }
    }
}

impl QueuePair for VerbsQueuePair {
    fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    fn max_gather(&self) -> usize {
        self.max_gather
    }

    fn connect(&mut self, route: &Route) -> io::Result<()> {
        let attributes = self.attributes(route);
        let to = |qp_state| ffi::ibv_qp_attr {
            qp_state,
            ..attributes
        };
        self.modify(
            "ibv_modify_qp to INIT",
            to(state::IBV_QPS_INIT),
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
        )?;
        self.modify(
            "ibv_modify_qp to RTR",
            to(state::IBV_QPS_RTR),
            Mask::IBV_QP_AV
                | Mask::IBV_QP_PATH_MTU
                | Mask::IBV_QP_DEST_QPN
                | Mask::IBV_QP_RQ_PSN
                | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
                | Mask::IBV_QP_MIN_RNR_TIMER,
        )?;
        self.modify(
            "ibv_modify_qp to RTS",
            to(state::IBV_QPS_RTS),
            Mask::IBV_QP_TIMEOUT
                | Mask::IBV_QP_RETRY_CNT
                | Mask::IBV_QP_RNR_RETRY
                | Mask::IBV_QP_SQ_PSN
                | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    fn flush(&mut self) -> io::Result<()> {
        let to = ffi::ibv_qp_attr {
            qp_state: state::IBV_QPS_ERR,
            ..Default::default()
        };
        self.modify("ibv_modify_qp to ERR", to, Mask(0))
    }

    unsafe fn post(&mut self, first_id: u64, chain: &[WorkRequest]) -> io::Result<()> {
        self.requests.clear();
        self.ranges.clear();
        for (request, id) in chain.iter().zip(first_id..) {
            let (encoded, local) = encode(request, id);
            match self.requests.last_mut() {
                Some(last) if request.continues => {
                    (last.wr_id, last.num_sge) = (id, last.num_sge + encoded.num_sge);
                }
                _ => self.requests.push(encoded),
            }
            self.ranges.extend((encoded.num_sge > 0).then_some(local));
        }
        let Some(last) = self.requests.last_mut() else {
            return Ok(());
        };
        last.send_flags = ffi::ibv_send_flags::IBV_SEND_SIGNALED.0;

        let (requests, mut head) = (self.requests.as_mut_ptr(), ptr::null_mut());
        let (mut ranges, mut rejected) = (self.ranges.as_mut_ptr_range().end, ptr::null_mut());
        // SAFETY: the requests' counts add up to the length of `ranges`, so every link points into
        // one of the two lists. They stay put until the provider has copied the chain. The caller
        // answers for the memory that the requests name.
        check("ibv_post_send", unsafe {
            for index in (0..self.requests.len()).rev() {
                let request = requests.add(index);
                ranges = ranges.sub((*request).num_sge as usize);
                ((*request).sg_list, (*request).next) = (ranges, head);
                head = request;
            }
            (self.post_send)(self.raw.as_ptr(), head, &raw mut rejected)
        })
    }
}

impl Drop for VerbsQueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the queue pair's only owner.
        self.queue.domain.context.cut_off("ibv_destroy_qp", unsafe {
            ffi::ibv_destroy_qp(self.raw.as_ptr())
        });
    }
}

impl fmt::Debug for VerbsQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VerbsQueuePair({})", self.number())
    }
}

fn encode(request: &WorkRequest, wr_id: u64) -> (ffi::ibv_send_wr, ffi::ibv_sge) {
    let mut encoded = ffi::ibv_send_wr {
        wr_id,
        // Some NICs read an empty scatter entry as 2 GiB.
        num_sge: c_int::from(request.len > 0),
        opcode: match request.operation {
            Operation::Read => ffi::ibv_wr_opcode::IBV_WR_RDMA_READ,
            Operation::Write => ffi::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
        },
        ..Default::default()
    };
    encoded.wr.rdma.remote_addr = request.remote_addr;
    encoded.wr.rdma.rkey = request.remote_key;
    let local = ffi::ibv_sge {
        addr: request.local_addr,
        length: request.len,
        lkey: request.local_key,
    };
    (encoded, local)
}
