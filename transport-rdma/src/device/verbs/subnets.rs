//! The addresses of this network namespace.
//!
//! A port's GID table has the addresses of every namespace. Interfaces are told apart by address,
//! since each namespace names and numbers its own.

use std::{
    fs,
    net::{IpAddr, Ipv6Addr},
};

use if_addrs::IfAddr;

use crate::gid::Gid;

/// Each address as a GID, with how many of its 128 bits name its subnet.
pub(super) fn local() -> Vec<(Gid, u8)> {
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let routable = interfaces.map(|interface| match interface.addr {
        IfAddr::V4(it) => (IpAddr::V4(it.ip).into(), 96 + it.prefixlen),
        IfAddr::V6(it) => (IpAddr::V6(it.ip).into(), it.prefixlen),
    });
    // `if_addrs` leaves out the link-local ones.
    let ipv6 = fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    routable.chain(ipv6.lines().filter_map(parse)).collect()
}

/// A line starts with an address, an interface's index and a prefix length, in hexadecimal.
fn parse(line: &str) -> Option<(Gid, u8)> {
    let mut fields = line.split_whitespace();
    let ip = Ipv6Addr::from_bits(u128::from_str_radix(fields.next()?, 16).ok()?);
    let bits = u8::from_str_radix(fields.nth(1)?, 16).ok()?;
    Some((IpAddr::V6(ip).into(), bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_families_come_with_their_subnets() {
        let gid = |ip: &str| Gid::from(ip.parse::<IpAddr>().unwrap());
        assert!(local().contains(&(gid("127.0.0.1"), 104)));
        let line = "fe800000000000000000000000000001 0c 40 20 80     net1";
        assert_eq!(parse(line), Some((gid("fe80::1"), 64)));
    }
}
