//! Putting pages on NUMA nodes, and finding where they are.
//!
//! Containers often forbid these calls. Memory then has no node, and is as good as any other.

use std::{io, ops::Range, ptr};

use libc::{c_int, c_ulong};

use crate::pages::HUGE_PAGE_LEN;

/// A bit for as many nodes as Linux can be built for.
type NodeMask = [c_ulong; 16];
/// The kernel reads one bit less than it is told.
const MASK_BITS: usize = 8 * size_of::<NodeMask>() + 1;

const MPOL_F_NODE: usize = 1;
const MPOL_F_ADDR: usize = 2;
const MPOL_F_MEMS_ALLOWED: usize = 4;

/// How many pages stand for a range.
const SAMPLES: u64 = 8;

/// The NUMA nodes among which this process may choose for its memory. There are none if its
/// operator has chosen already, as `numactl --membind` does.
pub fn eligible_numa_nodes() -> Vec<u32> {
    let (Some((libc::MPOL_DEFAULT, _)), Some((_, allowed))) =
        (policy(0, 0), policy(0, MPOL_F_MEMS_ALLOWED))
    else {
        return Vec::new();
    };
    let is_allowed = |node: &u32| {
        let word = allowed[(node / c_ulong::BITS) as usize];
        word >> (node % c_ulong::BITS) & 1 == 1
    };
    (0..MASK_BITS as u32 - 1).filter(is_allowed).collect()
}

/// The node of the host memory at `range`, unless its samples lie on several.
pub(crate) fn node_of(range: Range<u64>) -> Option<u32> {
    let step = ((range.end - range.start).div_ceil(SAMPLES) as usize).max(HUGE_PAGE_LEN);
    let node_at = |addr| Some(policy(addr as usize, MPOL_F_NODE | MPOL_F_ADDR)?.0 as u32);
    let mut nodes = range.step_by(step).map(node_at);
    let first = nodes.next()??;
    nodes.all(|node| node == Some(first)).then_some(first)
}

/// Has new pages of the `len` bytes at `addr` come from `node`, for as long as that has room.
pub(crate) fn prefer(addr: usize, len: usize, node: u32) -> io::Result<()> {
    let mut mask = NodeMask::default();
    let word = mask.get_mut((node / c_ulong::BITS) as usize);
    *word.ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % c_ulong::BITS);
    let (mode, mask, flags) = (libc::MPOL_PREFERRED as usize, mask.as_ptr(), 0_usize);
    // SAFETY: the kernel only reads the mask, and a policy changes no byte of the mapping.
    let status = unsafe { libc::syscall(libc::SYS_mbind, addr, len, mode, mask, MASK_BITS, flags) };
    match (status, io::Error::last_os_error()) {
        (0, _) => Ok(()),
        (_, cause) if matches!(cause.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => Ok(()),
        (_, cause) => Err(cause),
    }
}

fn policy(addr: usize, flags: usize) -> Option<(c_int, NodeMask)> {
    let (mut mode, mut nodes): (c_int, NodeMask) = Default::default();
    let (to_mode, to_nodes) = (ptr::from_mut(&mut mode), nodes.as_mut_ptr());
    let call = libc::SYS_get_mempolicy;
    // SAFETY: the kernel writes only the mode and the mask, and refuses an address that is not mapped.
    let status = unsafe { libc::syscall(call, to_mode, to_nodes, MASK_BITS, addr, flags) };
    (status == 0).then_some((mode, nodes))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn no_node_is_eligible_once_the_operator_has_chosen() {
        let mut mask = NodeMask::default();
        mask[0] = 1 << eligible_numa_nodes()[0];
        let bound = thread::spawn(move || {
            let (call, mode) = (libc::SYS_set_mempolicy, libc::MPOL_BIND as usize);
            // SAFETY: the kernel only reads the mask, and the policy ends with this thread.
            let status = unsafe { libc::syscall(call, mode, mask.as_ptr(), MASK_BITS) };
            (status, eligible_numa_nodes())
        });
        assert_eq!(bound.join().unwrap(), (0, Vec::new()));
    }
}
