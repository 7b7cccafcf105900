//! The pages that host memory gets.

use std::{fs, ops::Range};

use transport_core::{
    Access, Buffer, HugePageSize, Memory, MemoryLocation, PageForecast, Region,
    eligible_numa_nodes, provider::map_shared,
};

const MIB: usize = 1 << 20;
/// No whole number of pages, like most capacities.
const LEN: usize = 5 * MIB + 77;

fn addresses(region: &Region) -> Range<u64> {
    region.addr()..region.addr() + region.len() as u64
}

/// How many bytes of the mappings that hold `region` are mapped in transparent huge pages.
fn bytes_in_huge_pages(region: &Region) -> usize {
    let (wanted, mut is_wanted, mut bytes) = (addresses(region), false, 0);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        if let Some((start, end)) = words[0].split_once('-') {
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
            is_wanted = start < wanted.end && wanted.start < end;
        } else if is_wanted && words[0] == "ShmemPmdMapped:" {
            bytes += words[1].parse::<usize>().unwrap() << 10;
        }
    }
    bytes
}

#[test]
fn lent_memory_gets_the_pages_of_the_forecast_up_to_its_last_byte() {
    let mut sealed = Memory::allocate(LEN).unwrap();
    sealed.share().unwrap();
    let forecast = PageForecast::for_lent_memory(None);
    let expected = 6 * MIB * usize::from(forecast.page_bytes == 2 * MIB);
    for memory in [sealed, Memory::allocate_heritable(LEN).unwrap()] {
        let memory = memory.spread(&eligible_numa_nodes()).unwrap();
        let region = Buffer::new(memory, Access::ReadWrite).region().clone();
        region.prepare(region.addr(), LEN);
        assert_eq!(bytes_in_huge_pages(&region), expected, "{forecast:?}");
        assert_eq!(region.len(), LEN);
        map_shared(region.shared_file().unwrap(), LEN).unwrap();
    }
}

#[test]
fn memory_that_is_shared_already_keeps_its_file() {
    let mut memory = Memory::allocate_heritable(LEN).unwrap();
    memory.share().unwrap();
    let buffer = Buffer::new(memory, Access::Local);
    assert!(buffer.region().heritable_file().is_some());
}

#[test]
fn private_memory_starts_on_a_huge_page_whatever_its_length() {
    for len in [2 * MIB, 2 * MIB + 1, LEN] {
        let mut buffer = Buffer::allocate(len, Access::Local).unwrap();
        assert_eq!(buffer.addr() % (2 * MIB as u64), 0);
        buffer.bytes_mut().unwrap().fill(1);
    }
}

#[test]
fn each_stripe_is_found_on_its_node() {
    let nodes = eligible_numa_nodes();
    let memory = Memory::allocate(LEN).unwrap().spread(&nodes).unwrap();
    let mut buffer = Buffer::new(memory, Access::Local);
    buffer.bytes_mut().unwrap().fill(1);
    let region = buffer.region();
    assert_eq!(region.stripe_len(), 2 * MIB);
    for (start, node) in addresses(region).step_by(2 * MIB).zip(nodes.iter().cycle()) {
        assert_eq!(region.locate(start..start + 1), MemoryLocation::Cpu(*node));
    }
    assert!(Memory::allocate(LEN).unwrap().spread(&[5000]).is_err());
}

#[test]
fn more_reserved_pages_than_there_are_is_refused_with_the_remedy() {
    let error = Memory::allocate_reserved(1 << 44, HugePageSize::Gib1, &[], false).unwrap_err();
    let error = error.to_string();
    assert!(
        error.contains("16384 reserved pages of 1 GiB") && error.contains("1048576kB/nr_hugepages"),
        "{error}"
    );
}
