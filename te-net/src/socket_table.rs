//! The kernel's table of the TCP sockets in this network namespace.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const TCP_LISTEN: u8 = 10;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    /// Its own first.
    ends: [SocketAddr; 2],
    state: u8,
    pub(crate) user: u32,
    pub(crate) inode: u64,
}

/// The addresses on which something listens on `port`.
pub fn listeners(port: u16) -> impl Iterator<Item = IpAddr> {
    // Listeners come first, and a busy host has a great many other sockets.
    let listening = tables().flat_map(|table| table.take_while(|it| it.state == TCP_LISTEN));
    (listening
        .map(|it| it.ends[0])
        .filter(move |it| it.port() == port))
    .map(|it| it.ip())
}

/// The connected socket that has these ends, its own first.
pub(crate) fn find(ends: [SocketAddr; 2]) -> Option<Entry> {
    let ends = ends.map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
    // Reading the whole table takes milliseconds, but sandboxes have no sock_diag.
    let entry = look_up(ends).ok();
    let entry = entry.or_else(|| tables().flatten().find(|it| it.ends == ends));
    // A lookup that finds no connection gives the listener on that port, who may be anyone.
    entry.filter(|it| it.state != TCP_LISTEN)
}

/// Sends an `inet_diag_req_v2` and reads an `inet_diag_msg`; see sock_diag(7).
fn look_up(ends: [SocketAddr; 2]) -> io::Result<Entry> {
    let mut request = [0; 72];
    let mut put = |at: usize, bytes: &[u8]| request[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, &72_u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &NLM_F_REQUEST.to_ne_bytes());
    put(16, &[family(ends[0]).as_raw() as u8, IPPROTO_TCP]);
    for (nth, end) in ends.into_iter().enumerate() {
        put(24 + 2 * nth, &end.port().to_be_bytes());
        match end.ip() {
            IpAddr::V4(ip) => put(28 + 16 * nth, &ip.octets()),
            IpAddr::V6(ip) => put(28 + 16 * nth, &ip.octets()),
        }
    }
    // Any cookie.
    put(64, &[0xFF; 8]);

    let (flags, protocol) = (SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG));
    let kernel = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol)?;
    net::send(&kernel, &request, SendFlags::empty())?;
    // The kernel has answered by the time that the request is sent.
    let mut reply = [0; 88];
    let (len, _) = net::recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;
    if len < reply.len() || reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|nth| reply[at + nth]));
    Ok(Entry {
        ends,
        state: reply[17],
        user: word(80),
        inode: word(84).into(),
    })
}

pub(crate) fn family(address: SocketAddr) -> AddressFamily {
    match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    }
}

fn tables() -> impl Iterator<Item = impl Iterator<Item = Entry>> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter();
    tables.flat_map(File::open).map(|table| {
        let lines = BufReader::new(table).lines().skip(1);
        lines.map_while(|line| read_entry(&line.ok()?))
    })
}

pub(crate) fn read_entry(line: &str) -> Option<Entry> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, own, other, state, _, _, _, user, _, inode, ..] = fields[..] else {
        return None;
    };
    Some(Entry {
        ends: [read_address(own)?, read_address(other)?],
        state: u8::from_str_radix(state, 16).ok()?,
        user: user.parse().ok()?,
        inode: inode.parse().ok()?,
    })
}

/// An address is written as 32-bit words in the host's byte order.
pub(crate) fn read_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(bytes) {
        Ok(v4) => IpAddr::from(v4),
        Err(bytes) => <[u8; 16]>::try_from(bytes).ok()?.into(),
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), port))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn sockets_of_either_family_are_found_both_ways() {
        for address in ["127.0.0.7:0", "[::1]:0"] {
            let listener = TcpListener::bind(address).unwrap();
            let bound = listener.local_addr().unwrap();
            assert!(listeners(bound.port()).any(|ip| ip == bound.ip()));

            let caller = TcpStream::connect(bound).unwrap();
            let ends = [caller.local_addr().unwrap(), bound];
            let listed = tables().flatten().find(|it| it.ends == ends);
            assert_eq!(listed, Some(look_up(ends).unwrap()));
            assert_eq!(find([bound, SocketAddr::new(bound.ip(), 1)]), None);
        }
    }
}
