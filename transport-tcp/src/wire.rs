//! Mooncake's TCP frames.
//!
//! A request is a [`Header`], followed by the bytes if it is a write. In version 2 every reply
//! starts with a [`Status`]. In version 1 a read is answered by its bytes alone, and a write not at
//! all. Replies come in the order of requests, and a refusal ends the connection.

use transport_core::Operation;

pub(crate) const HEADER_LEN: usize = 24;

const WRITE_OPCODE: u8 = 1;
const V2_FLAG: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) len: u64,
    pub(crate) addr: u64,
    pub(crate) operation: Operation,
    pub(crate) version: Version,
}

impl Header {
    /// Announces a [greeting](crate::greeting). Mooncake refuses a length of zero, so one that
    /// reaches it by mistake does no harm.
    pub(crate) const GREETING: Self = Self {
        len: 0,
        addr: u64::from_le_bytes(*b"kvferry\0"),
        operation: Operation::Read,
        version: Version::V2,
    };

    pub(crate) fn encode(&self) -> [u8; HEADER_LEN] {
        let mut bytes = [0; HEADER_LEN];
        bytes[..8].copy_from_slice(&self.len.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.addr.to_le_bytes());
        if self.operation == Operation::Write {
            bytes[16] |= WRITE_OPCODE;
        }
        if self.version == Version::V2 {
            bytes[16] |= V2_FLAG;
        }
        bytes
    }

    /// As in Mooncake, every opcode but that of a write is a read, and the padding is ignored.
    pub(crate) fn decode(bytes: &[u8; HEADER_LEN]) -> Self {
        let (words, _) = bytes.as_chunks::<8>();
        let opcode = bytes[16];
        Self {
            len: u64::from_le_bytes(words[0]),
            addr: u64::from_le_bytes(words[1]),
            operation: match opcode & !V2_FLAG {
                WRITE_OPCODE => Operation::Write,
                _ => Operation::Read,
            },
            version: match opcode & V2_FLAG {
                0 => Version::V1,
                _ => Version::V2,
            },
        }
    }
}

/// A code in the low half and a magic number in the high half, little-endian.
pub(crate) type Status = [u8; 8];

pub(crate) const ACCEPTED: Status = *b"\0\0\0\0VTCM";
pub(crate) const REFUSED: Status = *b"\x01\0\0\0VTCM";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_have_the_bytes_that_mooncake_uses() {
        let header = Header {
            len: 1 << 20,
            addr: 0x10000,
            operation: Operation::Write,
            version: Version::V2,
        };
        let mut bytes = [0; HEADER_LEN];
        (bytes[2], bytes[10], bytes[16]) = (0x10, 0x01, 0x81);
        assert_eq!(header.encode(), bytes);
        bytes[17..].fill(0xFF);
        assert_eq!(Header::decode(&bytes), header);
        assert_eq!(u64::from_le_bytes(REFUSED), 0x4D43_5456_0000_0001);
    }
}
