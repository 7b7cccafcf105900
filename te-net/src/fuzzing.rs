//! The private parsers, for the targets in `testing/fuzz`.

use std::net::IpAddr;

use crate::socket_table::{read_address, read_entry};

/// Reads a line of the kernel's table of sockets, whose padding must not matter, and checks that an
/// address reads the same once it is written as the kernel writes it.
pub fn read_socket_table(text: &str) {
    assert_eq!(read_entry(text), read_entry(&text.replace(' ', "  ")));
    let Some(address) = read_address(text) else {
        return;
    };
    let bytes = match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let hex = |word: &[u8; 4]| format!("{:08X}", u32::from_ne_bytes(*word));
    let words: String = bytes.as_chunks().0.iter().map(hex).collect();
    assert_eq!(
        read_address(&format!("{words}:{:04X}", address.port())),
        Some(address)
    );
}
