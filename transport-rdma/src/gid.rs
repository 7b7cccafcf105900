//! Port addresses, and the choice among the many that a port has.

use std::{
    cmp::Reverse,
    fmt, io,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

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
        }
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

/// Picks the entry at index `forced`, or else the one most likely to reach `peer`.
pub(crate) fn choose(
    table: &[GidEntry],
    forced: Option<u8>,
    peer: Option<Gid>,
) -> io::Result<&GidEntry> {
    let chosen = table
        .iter()
        .filter(|entry| !entry.gid.ip().is_unspecified())
        .filter(|entry| forced.is_none_or(|index| entry.index == index))
        .filter(|entry| peer.is_none_or(|peer| peer.ip().is_ipv4() == entry.gid.ip().is_ipv4()))
        .min_by_key(|entry| {
            let closeness = peer.map(|peer| peer.shared_prefix_bits(entry.gid));
            (entry.scope(), Reverse(closeness), entry.index)
        });
    chosen.ok_or_else(|| {
        let at = forced.map(|index| format!(" at index {index}"));
        let towards = peer.map(|peer| format!(" that can reach {}", peer.ip()));
        let candidates: Vec<_> = table.iter().map(GidEntry::to_string).collect();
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
    use super::*;

    fn gid(ip: &str) -> Gid {
        Gid(match ip.parse().unwrap() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }

    fn table(entries: &[(&str, GidKind, &str)]) -> Vec<GidEntry> {
        let entry = |(&(ip, kind, netdev), index): (&(&str, GidKind, &str), u8)| GidEntry {
            index,
            gid: gid(ip),
            kind,
            netdev: Some(netdev.to_owned()),
        };
        entries.iter().zip(0..).map(entry).collect()
    }

    fn crowded() -> Vec<GidEntry> {
        table(&[
            ("fe80::1", GidKind::RoceV1, "eth0"),
            ("fe80::1", GidKind::RoceV2, "eth0"),
            ("192.168.5.1", GidKind::RoceV2, "flannel.1"),
            ("10.1.0.1", GidKind::RoceV1, "eth0"),
            ("10.1.0.1", GidKind::RoceV2, "eth0"),
            ("10.2.0.1", GidKind::RoceV2, "eth0.2"),
            ("2001:db8::1", GidKind::RoceV2, "eth0"),
        ])
    }

    #[test]
    fn link_local_overlay_and_roce_v1_entries_come_last() {
        assert_eq!(choose(&crowded(), None, None).unwrap().index, 6);
        assert_eq!(choose(&crowded()[..6], None, None).unwrap().index, 4);
        assert_eq!(choose(&crowded()[..4], None, None).unwrap().index, 1);
    }

    #[test]
    fn the_peers_family_and_subnet_are_matched() {
        let towards = |ip| choose(&crowded(), None, Some(gid(ip))).unwrap().index;
        assert_eq!(towards("10.1.0.9"), 4);
        assert_eq!(towards("10.2.0.9"), 5);
        assert_eq!(towards("2001:db8::9"), 6);
    }

    #[test]
    fn a_forced_index_wins() {
        assert_eq!(choose(&crowded(), Some(2), None).unwrap().index, 2);
    }

    #[test]
    fn the_error_lists_the_candidates() {
        let error = choose(&crowded()[6..], None, Some(gid("10.1.0.9"))).unwrap_err();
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
