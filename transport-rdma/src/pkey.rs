//! The choice among the partitions that a port belongs to.

use std::{fmt, io};

use crate::{RdmaConfig, device::Device};

/// One entry of a port's P_Key table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pkey {
    /// Its place in the table.
    pub index: u16,
    /// The partition's number in the lower 15 bits, and the membership in the highest.
    pub value: u16,
}

impl Pkey {
    /// All that RoCE has.
    pub(crate) const DEFAULT: Self = Self {
        index: 0,
        value: 0xffff,
    };
    const FULL_MEMBER: u16 = 0x8000;

    /// Whether the port may talk to every member. Two limited members cannot talk to each other.
    pub fn is_full_member(self) -> bool {
        self.value & Self::FULL_MEMBER != 0
    }

    /// An unused entry has partition 0.
    pub(crate) fn partition(self) -> u16 {
        self.value & !Self::FULL_MEMBER
    }

    /// The entry that `config` names, or else the first with full membership, or else the first.
    pub(crate) fn choose(device: &dyn Device, config: &RdmaConfig) -> io::Result<Self> {
        let entry = |index| device.pkey(index).map(|value| Self { index, value });
        let in_use = |pkey: &Self| pkey.partition() != 0;
        let table = || (0..=u16::MAX).map_while(entry).filter(in_use);
        let chosen = match config.pkey_index {
            Some(index) => entry(index).filter(in_use),
            None => (table().find(|pkey| pkey.is_full_member())).or_else(|| table().next()),
        };
        // libibverbs reads the table from sysfs, which a container may hide.
        let is_hidden = || config.pkey_index.unwrap_or(0) == 0 && entry(0).is_none();
        let chosen = chosen.or_else(|| is_hidden().then_some(Self::DEFAULT));
        chosen.ok_or_else(|| {
            let at = config.pkey_index.map(|index| format!(" at index {index}"));
            let entries: Vec<_> = table().map(|pkey| pkey.to_string()).collect();
            io::Error::other(format!(
                "no P_Key{}; the port has [{}]",
                at.unwrap_or_default(),
                entries.join(", ")
            ))
        })
    }
}

impl fmt::Display for Pkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {:#06x}", self.index, self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::sim::Fabric;

    fn chosen(table: &[u16], pkey_index: Option<u16>) -> Result<u16, String> {
        let fabric = Fabric::default();
        let device = fabric.add_device("nic", 4096);
        fabric.set_pkeys("nic", table);
        let config = RdmaConfig {
            pkey_index,
            ..RdmaConfig::default()
        };
        let chosen = Pkey::choose(&*device, &config);
        chosen.map(|it| it.index).map_err(|error| error.to_string())
    }

    #[test]
    fn full_membership_comes_first_and_unused_entries_never() {
        assert_eq!(chosen(&[0xffff, 0x8001], None), Ok(0));
        assert_eq!(chosen(&[0x7fff, 0x8000, 0x800b, 0x800c], None), Ok(2));
        assert_eq!(chosen(&[0, 0x7fff, 0], None), Ok(1));
        assert_eq!(chosen(&[], None), Ok(0));
        assert!(chosen(&[0, 0], None).is_err());
    }

    #[test]
    fn a_named_index_is_used_or_refused() {
        assert_eq!(chosen(&[0x7fff, 0x800b], Some(0)), Ok(0));
        for index in [1, 9] {
            assert_eq!(
                chosen(&[0xffff, 0], Some(index)).unwrap_err(),
                format!("no P_Key at index {index}; the port has [0 = 0xffff]")
            );
        }
        assert!(chosen(&[], Some(1)).is_err());
    }
}
