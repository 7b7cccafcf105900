use std::collections::BTreeMap;

use crate::{Error, Region, Result};

/// Registered regions that do not overlap, each with a value, found by address.
#[derive(Debug)]
pub struct RegionTable<T>(BTreeMap<u64, (Region, T)>);

impl<T> RegionTable<T> {
    /// Adds all the entries, or none if any overlaps a region in the table or another entry.
    pub fn insert(&mut self, entries: impl IntoIterator<Item = (Region, T)>) -> Result<()> {
        let mut added = Vec::new();
        for (region, value) in entries {
            let (addr, len) = (region.addr(), region.len());
            let last = self.0.range(..addr.saturating_add(len as u64)).next_back();
            if last.is_some_and(|(&start, (other, _))| start >= addr || other.contains(addr, 1)) {
                added.iter().for_each(|addr| drop(self.0.remove(addr)));
                return Err(Error::Overlap { addr, len });
            }
            self.0.insert(addr, (region, value));
            added.push(addr);
        }
        Ok(())
    }

    /// Takes out all of `regions` and returns their values, or none if any is not in the table.
    pub fn remove(&mut self, regions: &[Region]) -> Result<Vec<T>> {
        if let Some(absent) = regions.iter().find(|region| self.get(region).is_none()) {
            return Err(Error::NotRegistered {
                addr: absent.addr(),
            });
        }
        let entries = regions
            .iter()
            .filter_map(|region| self.0.remove(&region.addr()));
        Ok(entries.map(|(_, value)| value).collect())
    }

    /// The value of `region`.
    pub fn get(&self, region: &Region) -> Option<&T> {
        let (held, value) = self.0.get(&region.addr())?;
        (held.id() == region.id()).then_some(value)
    }

    /// The one region that holds all `len` bytes at `addr`.
    pub fn containing(&self, addr: u64, len: u64) -> Option<(&Region, &T)> {
        let (_, (region, value)) = self.0.range(..=addr).next_back()?;
        region.contains(addr, len).then_some((region, value))
    }

    /// Every entry, oldest region first.
    pub fn by_age(&self) -> Vec<&(Region, T)> {
        let mut entries: Vec<_> = self.0.values().collect();
        entries.sort_unstable_by_key(|(region, _)| region.id());
        entries
    }
}

impl<T> Default for RegionTable<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}
