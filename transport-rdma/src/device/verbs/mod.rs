//! A safe wrapper over libibverbs.
//!
//! Each object holds its parent, so teardown follows ownership: queue pair, completion queue,
//! protection domain, context. libibverbs lets any thread use any object, which is what the
//! `Send` and `Sync` implementations here rest on.

mod completion_queue;
mod context;
mod ffi;
mod memory_region;
mod queue_pair;
mod subnets;

use std::{
    collections::HashMap,
    ffi::{CStr, c_int},
    fs, io,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Once},
};

use transport_core::Region;

pub(crate) use self::ffi::load;
use self::{
    completion_queue::VerbsCompletionQueue,
    context::{Context, Domain},
    ffi::{check, created},
    memory_region::VerbsRegion,
};
use super::{CompletionQueue, Device, DmaBufAt, Limits, Loss, MemoryRegion, Port};
use crate::{
    RdmaConfig,
    gid::{Gid, GidEntry, GidKind},
};

/// The names of this host's devices, sorted.
pub(crate) fn device_names() -> io::Result<Vec<String>> {
    let devices = match DeviceList::new() {
        // A kernel without RDMA support.
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(Vec::new()),
        devices => devices?,
    };
    let mut names: Vec<_> = devices.iter().map(|(name, _)| name).collect();
    names.sort();
    Ok(names)
}

#[derive(Debug)]
pub(crate) struct VerbsDevice {
    name: String,
    domain: Arc<Domain>,
}

impl VerbsDevice {
    pub(crate) fn open(name: &str, config: &RdmaConfig) -> io::Result<Self> {
        let devices = DeviceList::new()?;
        guard_against_fork();
        let context = devices.open(name)?;
        context.unblock_events()?;
        let mut attributes = ffi::ibv_device_attr::default();
        // SAFETY: the context is open, and `attributes` is the type that the call fills.
        check("ibv_query_device", unsafe {
            ffi::ibv_query_device(context.raw.as_ptr(), &raw mut attributes)
        })?;
        // SAFETY: the context is open.
        let raw = created("ibv_alloc_pd", unsafe {
            ffi::ibv_alloc_pd(context.raw.as_ptr())
        })?;
        let config = config.clone();
        Ok(Self {
            name: name.to_owned(),
            domain: Arc::new(Domain {
                raw,
                context,
                attributes,
                config,
            }),
        })
    }

    pub(crate) fn port_count(&self) -> u8 {
        self.domain.attributes.phys_port_cnt
    }

    fn gid_table(&self, entries_per_port: usize) -> io::Result<Vec<GidEntry>> {
        let ports = usize::from(self.port_count());
        let mut table = vec![ffi::ibv_gid_entry::default(); entries_per_port * ports];
        // SAFETY: the context is open, and the call is told the table's length and entry size.
        let filled = unsafe {
            ffi::_ibv_query_gid_table(
                self.domain.context.raw.as_ptr(),
                table.as_mut_ptr(),
                table.len(),
                0,
                size_of::<ffi::ibv_gid_entry>(),
            )
        };
        check("ibv_query_gid_table", filled.min(0) as c_int)?;
        table.truncate(filled.unsigned_abs());
        let mut table: Vec<_> = table.iter().filter_map(|it| self.gid_entry(it)).collect();
        if table.iter().any(|entry| entry.kind != GidKind::InfiniBand) {
            let local: HashMap<_, _> = subnets::local().into_iter().collect();
            for entry in &mut table {
                entry.subnet_bits = local.get(&entry.gid).copied();
            }
        }
        Ok(table)
    }

    fn gid_entry(&self, entry: &ffi::ibv_gid_entry) -> Option<GidEntry> {
        let (name, port) = (&self.name, self.domain.config.port);
        if entry.port_num != u32::from(port) {
            return None;
        }
        let index = u8::try_from(entry.gid_index).ok()?;
        let netdev = format!("/sys/class/infiniband/{name}/ports/{port}/gid_attrs/ndevs/{index}");
        Some(GidEntry {
            index,
            // SAFETY: each variant of the union is 16 plain bytes.
            gid: Gid(unsafe { entry.gid.raw }),
            kind: match entry.gid_type {
                ffi::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                ffi::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            },
            netdev: fs::read_to_string(netdev).ok().map(|n| n.trim().to_owned()),
            subnet_bits: None,
        })
    }
}

impl Device for VerbsDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        Limits {
            max_region_bytes: self.domain.attributes.max_mr_size,
            max_completions: self.domain.attributes.max_cqe.unsigned_abs() as usize,
            max_queue_pairs: self.domain.attributes.max_qp.unsigned_abs() as usize,
        }
    }

    fn has_port_changed(&self) -> bool {
        self.domain.context.take_events(&self.name)
    }

    fn loss(&self) -> Option<Loss> {
        let reason = self.domain.context.loss()?;
        let (name, config) = (self.name.clone(), self.domain.config.clone());
        let reopen = Arc::new(move || Ok(Arc::new(Self::open(&name, &config)?) as _));
        Some(Loss { reason, reopen })
    }

    fn pkey(&self, index: u16) -> Option<u16> {
        let (context, mut pkey) = (self.domain.context.raw.as_ptr(), 0);
        // SAFETY: the context is open, and `pkey` is the type that the call fills.
        let status = unsafe {
            ffi::ibv_query_pkey(
                context,
                self.domain.config.port,
                index.into(),
                &raw mut pkey,
            )
        };
        (status == 0).then_some(u16::from_be(pkey))
    }

    fn port(&self) -> io::Result<Port> {
        let number = self.domain.config.port;
        let mut port = ffi::ibv_port_attr::default();
        // SAFETY: the context is open. The exported function fills an older layout, which is a
        // prefix of `ibv_port_attr`.
        check("ibv_query_port", unsafe {
            ffi::ibv_query_port(
                self.domain.context.raw.as_ptr(),
                number,
                (&raw mut port).cast(),
            )
        })?;
        if port.state != ffi::ibv_port_state::IBV_PORT_ACTIVE {
            return Err(io::Error::other(format!("port {number} is not active")));
        }
        Ok(Port {
            lid: port.lid,
            mtu: 128 << port.active_mtu,
            gids: self.gid_table(port.gid_tbl_len.unsigned_abs() as usize)?,
        })
    }

    fn register(
        &self,
        region: &Region,
        chunk: Range<u64>,
        dma_buf: Option<DmaBufAt<'_>>,
    ) -> io::Result<Box<dyn MemoryRegion>> {
        let registered = VerbsRegion::new(&self.domain, region, chunk, dma_buf)?;
        Ok(Box::new(registered))
    }

    fn create_completion_queue(&self, depth: usize) -> io::Result<Arc<dyn CompletionQueue>> {
        let queue = VerbsCompletionQueue::new(self.domain.clone(), depth)?;
        Ok(Arc::new(queue))
    }
}

struct DeviceList {
    raw: NonNull<*mut ffi::ibv_device>,
    len: usize,
}

impl DeviceList {
    /// Every other object comes from a list, so this is where the library is loaded.
    fn new() -> io::Result<Self> {
        load()?;
        let mut count = 0;
        // SAFETY: `count` is a valid place for the list's length.
        let raw = created("ibv_get_device_list", unsafe {
            ffi::ibv_get_device_list(&raw mut count)
        })?;
        let len = count as usize;
        Ok(Self { raw, len })
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ffi::ibv_device)> {
        // SAFETY: the list holds `len` devices, each with a terminated name, until it is freed.
        (0..self.len).map(|index| unsafe {
            let device = self.raw.add(index).read();
            let name = CStr::from_ptr(ffi::ibv_get_device_name(device));
            (name.to_string_lossy().into_owned(), device)
        })
    }

    fn open(&self, name: &str) -> io::Result<Context> {
        let Some((_, device)) = self.iter().find(|(found, _)| found == name) else {
            return Err(io::Error::new(io::ErrorKind::NotFound, "no such device"));
        };
        // SAFETY: the device is of this list. One that was opened outlives the list.
        let raw = created("ibv_open_device", unsafe { ffi::ibv_open_device(device) })?;
        // SAFETY: the context has just been opened.
        Ok(unsafe { Context::new(raw) })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: this is the list's only owner.
        unsafe { ffi::ibv_free_device_list(self.raw.as_ptr()) }
    }
}

/// A kernel that does not copy pinned pages at a fork leaves the NIC with the child's copy of any
/// that the parent then writes. There, libibverbs must keep registered memory out of children.
fn guard_against_fork() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the calls take nothing, and `ONCE` keeps our threads from racing in them.
        let status = unsafe {
            match ffi::ibv_is_fork_initialized() {
                ffi::IBV_FORK_DISABLED => ffi::ibv_fork_init(),
                _ => 0,
            }
        };
        if let Err(error) = check("ibv_fork_init", status) {
            tracing::warn!(%error, "a fork may corrupt RDMA transfers; set RDMAV_FORK_SAFE=1");
        }
    });
}
