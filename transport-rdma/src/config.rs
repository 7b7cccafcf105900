use std::time::Duration;

use transport_core::{Error, Faults, PriorityMatrix, Result};

/// The path MTUs that verbs has.
pub(crate) const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];

/// The tenths of `timeout` for which a path may be silent. The rest is for trying the other paths.
const SILENT_TENTHS: u32 = 7;

/// The settings of an [`RdmaTransport`](crate::RdmaTransport).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaConfig {
    /// The devices to use, such as `mlx5_0`. Empty, the default, means all.
    pub devices: Vec<String>,
    /// Which devices suit which memory, in place of what sysfs says. If `devices` is empty, the
    /// ones named here are used. Default: none.
    pub priority_matrix: Option<PriorityMatrix>,
    /// The failures to inject from the start. Default: none.
    pub faults: Faults,
    /// How long a request may wait while its link makes no progress. Default: 10 s.
    pub timeout: Duration,
    /// How long a path may be silent while no other path to its peer answers, as when the fabric
    /// pauses. If another does answer, the work moves after about a quarter of this. At most seven
    /// tenths of `timeout` count. Default: 7 s.
    pub path_timeout: Duration,
    /// How long a link that is no longer busy keeps its extra connections. Default: 30 s.
    pub idle_timeout: Duration,
    /// How often this node checks that the peers connected to it are alive. Default: 5 s.
    pub keepalive_interval: Duration,
    /// The port of each device. Default: 1.
    pub port: u8,
    /// The GID table entry to use. By default the one most likely to reach the peer is chosen.
    pub gid_index: Option<u8>,
    /// Like `gid_index`, which wins, but for RoCE ports alone. Default: none.
    pub roce_gid_index: Option<u8>,
    /// The P_Key table entry to use. By default it is the first with full membership.
    pub pkey_index: Option<u16>,
    /// The largest path MTU to use: 256, 512, 1024, 2048 or 4096, the default.
    pub max_mtu: u32,
    /// The traffic class of packets, which on RoCE v2 holds the DSCP. Default: 0.
    pub traffic_class: u8,
    /// The InfiniBand service level, 0 to 15. Default: 0.
    pub service_level: u8,
    /// How often the NIC sends a packet again, 0 to 7. Some devices take 7 to mean for ever.
    /// Default: 6.
    pub retry_count: u8,
    /// The most bytes in one work request, up to 1 GiB. Default: 64 KiB.
    pub slice_bytes: usize,
    /// The most bytes that one NIC keeps in flight on one link. Default: 2 MiB.
    pub window_bytes: usize,
    /// The most bytes in one memory region, if the devices allow as many. Larger regions are
    /// registered in chunks. Default: 1 TiB.
    pub max_region_bytes: u64,
    /// How many threads register and unregister memory. Default: automatic.
    pub registration: RegistrationMode,
    /// How NICs get at GPU memory. Default: automatic.
    pub gpu_registration: GpuRegistration,
    /// Whether NICs that can do so may reorder their PCI writes. Default: true.
    pub relaxed_ordering: bool,
    /// The most connections that this node opens on one NIC. Past it, the least used are closed.
    /// Default: 4,096.
    pub max_endpoints: usize,
    /// The most queue pairs that peers may hold on this node, of which half may be extra ones.
    /// Default: 16,384.
    pub max_accepted_queue_pairs: usize,
    /// The queue pairs of a busy path to a kvferry peer, 1 to 16. Other paths have one. Default: 4.
    pub queue_pairs_per_path: usize,
    /// The queue pairs to offer a Mooncake peer on each path, 1 to 16. It refuses any number but
    /// its own `MC_NUM_QP_PER_EP`. Default: 2.
    pub mooncake_queue_pairs: usize,
}

impl Default for RdmaConfig {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            priority_matrix: None,
            faults: Faults::default(),
            timeout: Duration::from_secs(10),
            path_timeout: Duration::from_secs(7),
            idle_timeout: Duration::from_secs(30),
            keepalive_interval: Duration::from_secs(5),
            port: 1,
            gid_index: None,
            roce_gid_index: None,
            pkey_index: None,
            max_mtu: 4096,
            traffic_class: 0,
            service_level: 0,
            retry_count: 6,
            slice_bytes: 64 << 10,
            window_bytes: 2 << 20,
            max_region_bytes: 1 << 40,
            registration: RegistrationMode::default(),
            gpu_registration: GpuRegistration::default(),
            relaxed_ordering: true,
            max_endpoints: 1 << 12,
            max_accepted_queue_pairs: 1 << 14,
            queue_pairs_per_path: 4,
            mooncake_queue_pairs: 2,
        }
    }
}

impl RdmaConfig {
    /// The shortest `timeout` under which all of `path_timeout` counts.
    pub fn least_timeout(&self) -> Duration {
        (self.path_timeout / SILENT_TENTHS).saturating_mul(10)
    }

    /// As much of `path_timeout` as counts.
    pub(crate) fn longest_silence(&self) -> Duration {
        match self.timeout >= self.least_timeout() {
            true => self.path_timeout,
            false => self.timeout / 10 * SILENT_TENTHS,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let require = |holds: bool, rule: &str| match holds {
            true => Ok(()),
            false => Err(Error::Invalid(format!("the RDMA setting {rule}"))),
        };
        for (name, duration) in [
            ("timeout", self.timeout),
            ("path_timeout", self.path_timeout),
            ("idle_timeout", self.idle_timeout),
            ("keepalive_interval", self.keepalive_interval),
        ] {
            require(!duration.is_zero(), &format!("{name} must be above zero"))?;
        }
        for (name, value, least, most) in [
            ("port", self.port.into(), 1, 255),
            ("service_level", self.service_level.into(), 0, 15),
            ("retry_count", self.retry_count.into(), 0, 7),
            ("slice_bytes", self.slice_bytes as u64, 1, 1 << 30),
            ("window_bytes", self.window_bytes as u64, 1, 1 << 40),
            ("max_endpoints", self.max_endpoints as u64, 1, 1 << 20),
            ("max_region_bytes", self.max_region_bytes, 4096, u64::MAX),
            (
                "queue_pairs_per_path",
                self.queue_pairs_per_path as u64,
                1,
                crate::wire::MAX_QUEUE_PAIRS as u64,
            ),
            (
                "mooncake_queue_pairs",
                self.mooncake_queue_pairs as u64,
                1,
                crate::wire::MAX_QUEUE_PAIRS as u64,
            ),
        ] {
            let rule = format!("{name} must be from {least} to {most}, not {value}");
            require((least..=most).contains(&value), &rule)?;
        }
        let rule = format!("max_mtu must be one of {MTUS:?}, not {}", self.max_mtu);
        require(MTUS.contains(&self.max_mtu), &rule)
    }
}

/// How many threads register and unregister memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RegistrationMode {
    /// Several, when there is enough work to pay for starting them.
    #[default]
    Automatic,
    /// One for each call, for the page faults too.
    Sequential,
    /// Several, however little work there is.
    Parallel,
}

/// How NICs get at GPU memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuRegistration {
    /// As peer memory where that works, and else as a dma-buf, which mlx5 maps in pages of 4 KiB
    /// before Linux 6.17.
    #[default]
    Automatic,
    /// Only through the `nvidia-peermem` module.
    PeerMemory,
    /// Only as a dma-buf.
    DmaBuf,
}
