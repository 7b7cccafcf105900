//! Port addresses, and the choice among the many that a port has.

use std::{
    cmp::Reverse,
    fmt, io,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use crate::config::RdmaConfig;

/// A port's global address. On RoCE v2 it is an IP address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Gid(pub [u8; 16]);

impl Gid {
    fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    fn shared_prefix_bits(self, other: Self) -> u32 {
        (u128::from_be_bytes(self.0) ^ u128::from_be_bytes(other.0)).leading_zeros()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

/// Mooncake's spelling: sixteen hex bytes joined by colons.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl FromStr for Gid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text.split(':').map(|byte| u8::from_str_radix(byte, 16));
        let bytes = bytes.take(17).collect::<Result<Vec<_>, _>>().ok();
        bytes
            .and_then(|bytes| bytes.try_into().ok())
            .map(Self)
            .ok_or_else(|| format!("{text:.64?} is not a GID"))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct GidEntry {
    pub index: u8,
    pub gid: Gid,
    pub kind: GidKind,
    pub netdev: Option<String>,
    /// How many of the GID's bits name its subnet, if it is an address of this network namespace.
    pub subnet_bits: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// One address of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidStatus {
    /// Its place in the port's table.
    pub index: u8,
    /// The GID, written as an IP address.
    pub address: String,
    /// `InfiniBand`, `RoCE v1` or `RoCE v2`.
    pub kind: &'static str,
    /// The network interface that it belongs to, on RoCE.
    pub interface: Option<String>,
    /// Whether a node would publish this one.
    pub is_chosen: bool,
    /// Whether it is of a kind that can reach other subnets.
    pub is_routable: bool,
    /// Whether it is a RoCE address that no interface of this network namespace has.
    pub is_foreign: bool,
}

/// Best first. The order is Mooncake's, so that both kinds of node settle on the same network.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Routable,
    Private,
    LinkLocal,
    Overlay,
    RoceV1,
}

const OVERLAY_PREFIXES: [&str; 6] = ["calico", "cni", "docker", "flannel", "tunl0", "vxlan"];

impl GidEntry {
    pub(crate) fn status(&self, is_chosen: bool) -> GidStatus {
        GidStatus {
            index: self.index,
            address: self.gid.ip().to_string(),
            kind: match self.kind {
                GidKind::InfiniBand => "InfiniBand",
                GidKind::RoceV1 => "RoCE v1",
                GidKind::RoceV2 => "RoCE v2",
            },
            interface: self.netdev.clone(),
            is_chosen,
            is_routable: self.scope() <= Scope::Private,
            is_foreign: self.is_foreign(),
        }
    }

    /// The kernel lists InfiniBand's unused entries too, as the subnet's prefix with a zero GUID.
    pub(crate) fn is_in_use(&self) -> bool {
        let has_guid = self.gid.0[8..] != [0; 8];
        match self.kind {
            GidKind::InfiniBand => has_guid,
            _ => has_guid || !matches!(self.gid.0, [0, 0, ..] | [0xfe, 0x80, ..]),
        }
    }

    /// NVIDIA's drivers refuse such an entry, and the kernel's own send as the other namespace.
    fn is_foreign(&self) -> bool {
        self.kind != GidKind::InfiniBand && self.subnet_bits.is_none()
    }

    /// The lowest is the most likely to reach `peer`.
    fn rank(&self, peer: Option<Gid>) -> impl Ord {
        // A GUID says who made a NIC, and nothing of where it is.
        let peer = peer.filter(|_| self.kind != GidKind::InfiniBand);
        let closeness = peer.map_or(0, |peer| peer.shared_prefix_bits(self.gid));
        let shares_subnet = (self.subnet_bits).is_some_and(|bits| closeness >= bits.into());
        (
            self.is_foreign(),
            !shares_subnet,
            self.scope(),
            Reverse(closeness),
            self.index,
        )
    }

    fn scope(&self) -> Scope {
        let netdev = self.netdev.as_deref().unwrap_or_default();
        match (self.kind, self.gid.ip()) {
            (GidKind::InfiniBand, _) => Scope::Routable,
            (GidKind::RoceV1, _) => Scope::RoceV1,
            _ if OVERLAY_PREFIXES.iter().any(|p| netdev.starts_with(p)) => Scope::Overlay,
            (_, IpAddr::V6(ip)) if ip.is_unicast_link_local() => Scope::LinkLocal,
            (_, IpAddr::V6(_)) => Scope::Routable,
            (_, IpAddr::V4(ip)) => match ip.octets() {
                [169, 254, ..] => Scope::LinkLocal,
                [10, ..] | [172, 16..32, ..] | [100, 64..128, ..] => Scope::Private,
                _ => Scope::Routable,
            },
        }
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {} ({:?}", self.index, self.gid.ip(), self.kind)?;
        match &self.netdev {
            Some(netdev) => write!(f, " on {netdev})"),
            None => write!(f, ")"),
        }
    }
}

/// Picks the entry that `config` names, or else the one most likely to reach `peer`.
pub(crate) fn choose<'a>(
    table: &'a [GidEntry],
    config: &RdmaConfig,
    peer: Option<Gid>,
) -> io::Result<&'a GidEntry> {
    let table = table.iter().filter(|entry| entry.is_in_use());
    let is_roce = table.clone().any(|it| it.kind != GidKind::InfiniBand);
    let forced = (config.gid_index).or(config.roce_gid_index.filter(|_| is_roce));
    let chosen = table
        .clone()
        .filter(|entry| forced.is_none_or(|index| entry.index == index))
        .filter(|entry| peer.is_none_or(|peer| peer.ip().is_ipv4() == entry.gid.ip().is_ipv4()))
        .min_by_key(|entry| entry.rank(peer));
    chosen.ok_or_else(|| {
        let at = forced.map(|index| format!(" at index {index}"));
        let towards = peer.map(|peer| format!(" that can reach {}", peer.ip()));
        let candidates: Vec<_> = table.map(GidEntry::to_string).collect();
        io::Error::other(format!(
            "no GID{}{}; the port has [{}]",
            at.unwrap_or_default(),
            towards.unwrap_or_default(),
            candidates.join(", ")
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::{
        GidKind::{InfiniBand, RoceV1, RoceV2},
        *,
    };

    fn gid(ip: &str) -> Gid {
        ip.parse::<IpAddr>().unwrap().into()
    }

    /// An address with a prefix length is one of this network namespace.
    fn table(entries: &[(&str, GidKind, &str)]) -> Vec<GidEntry> {
        let entry = |(&(address, kind, netdev), index): (&(&str, GidKind, &str), u8)| {
            let (ip, bits) = address.split_once('/').unwrap_or((address, ""));
            let mapped_bits = if ip.contains('.') { 96 } else { 0 };
            GidEntry {
                index,
                gid: gid(ip),
                kind,
                netdev: Some(netdev.to_owned()),
                subnet_bits: bits.parse().ok().map(|bits: u8| mapped_bits + bits),
            }
        };
        entries.iter().zip(0..).map(entry).collect()
    }

    fn crowded() -> Vec<GidEntry> {
        table(&[
            ("fe80::1/64", RoceV1, "eth0"),
            ("fe80::1/64", RoceV2, "eth0"),
            ("192.168.5.1/24", RoceV2, "flannel.1"),
            ("10.1.0.1/24", RoceV1, "eth0"),
            ("10.1.0.1/24", RoceV2, "eth0"),
            ("10.2.0.1/24", RoceV2, "eth0.2"),
            ("2001:db8::1/64", RoceV2, "eth0"),
        ])
    }

    fn infiniband() -> Vec<GidEntry> {
        table(&[
            ("fe80::b83f:d203:a6:1", InfiniBand, ""),
            ("fe80::", InfiniBand, ""),
            ("fe80::c42:a103:0:2", InfiniBand, ""),
            ("fec0:0:0:1::", InfiniBand, ""),
        ])
    }

    fn chosen(table: &[GidEntry], peer: Option<&str>) -> u8 {
        let entry = choose(table, &RdmaConfig::default(), peer.map(gid));
        entry.unwrap().index
    }

    fn forced(table: &[GidEntry], gid_index: Option<u8>, roce: Option<u8>) -> Option<u8> {
        let config = RdmaConfig {
            gid_index,
            roce_gid_index: roce,
            ..RdmaConfig::default()
        };
        choose(table, &config, None).ok().map(|entry| entry.index)
    }

    #[test]
    fn link_local_overlay_and_roce_v1_entries_come_last() {
        assert_eq!(chosen(&crowded(), None), 6);
        assert_eq!(chosen(&crowded()[..6], None), 4);
        assert_eq!(chosen(&crowded()[..4], None), 1);
    }

    #[test]
    fn the_peers_family_and_subnet_are_matched() {
        for (peer, index) in [
            ("10.1.0.9", 4),
            ("10.2.0.9", 5),
            ("10.2.7.9", 5),
            ("192.168.5.9", 2),
            ("2001:db8::9", 6),
            ("fe80::9", 1),
        ] {
            assert_eq!(chosen(&crowded(), Some(peer)), index, "{peer}");
        }
    }

    #[test]
    fn on_infiniband_neither_an_unused_entry_nor_a_like_guid_wins() {
        for peer in [
            "fe80::15:5dff:fd33:1",
            "fe80::c42:a103:0:3",
            "fec0:0:0:1::9",
        ] {
            assert_eq!(chosen(&infiniband(), Some(peer)), 0, "{peer}");
        }
        assert_eq!(chosen(&infiniband()[1..], None), 2);
        assert_eq!(forced(&infiniband(), Some(3), None), None);
    }

    #[test]
    fn a_pod_takes_its_own_address_however_close_the_hosts_is() {
        let shared = table(&[
            ("fe80::1", RoceV2, "eth0"),
            ("192.168.0.1", RoceV2, "eth0"),
            ("10.9.0.6", RoceV2, "net1"),
            ("fe80::2/64", RoceV2, "net1"),
            ("10.9.200.1/16", RoceV2, "net1"),
        ]);
        for peer in [None, Some("10.9.0.7"), Some("192.168.0.2")] {
            assert_eq!(chosen(&shared, peer), 4, "{peer:?}");
        }
        assert_eq!(chosen(&shared, Some("fe80::1:1")), 3);
        // With no interface of its own on the port, the host's is all there is.
        assert_eq!(chosen(&shared[..2], None), 1);
    }

    #[test]
    fn a_forced_index_wins_and_the_one_for_roce_leaves_infiniband_alone() {
        assert_eq!(forced(&crowded(), Some(2), Some(3)), Some(2));
        assert_eq!(forced(&crowded(), None, Some(3)), Some(3));
        assert_eq!(forced(&infiniband(), Some(2), Some(3)), Some(2));
        assert_eq!(forced(&infiniband(), None, Some(3)), Some(0));
    }

    #[test]
    fn the_error_lists_the_candidates() {
        let (table, peer) = (crowded(), Some(gid("10.1.0.9")));
        let error = choose(&table[6..], &RdmaConfig::default(), peer).unwrap_err();
        assert_eq!(
            error.to_string(),
            "no GID that can reach 10.1.0.9; the port has [6 = 2001:db8::1 (RoceV2 on eth0)]"
        );
    }

    #[test]
    fn gids_are_spelled_as_mooncake_spells_them() {
        let text = "00:00:00:00:00:00:00:00:00:00:ff:ff:0a:07:00:02";
        assert_eq!(gid("10.7.0.2").to_string(), text);
        assert_eq!(text.parse(), Ok(gid("10.7.0.2")));
        for bad in ["", "00:01", &format!("{text}:00"), &text.replace('f', "g")] {
            assert!(bad.parse::<Gid>().is_err(), "{bad}");
        }
    }
}
