//! The variables that tune RDMA.

use std::fs;

use transport_rdma::{GpuRegistration, RegistrationMode};

use super::variables::{Variables, expected, within};
use crate::{RdmaConfig, Result, TransferError};

pub(super) fn read(rdma: &mut RdmaConfig, variables: &mut Variables) -> Result<()> {
    variables.read("KVFERRY_INJECT", &mut rdma.faults, str::parse)?;
    variables.read(
        "KVFERRY_RDMA_RETRY_COUNT",
        &mut rdma.retry_count,
        within(0..=7),
    )?;
    let modes = [
        ("-1", RegistrationMode::Automatic),
        ("0", RegistrationMode::Sequential),
        ("1", RegistrationMode::Parallel),
    ];
    variables.read(
        "MC_ENABLE_PARALLEL_REG_MR",
        &mut rdma.registration,
        one_of(&modes),
    )?;
    variables.read(
        "WITH_NVIDIA_PEERMEM",
        &mut rdma.gpu_registration,
        gpu_registration,
    )?;
    variables.read(
        "MC_MAX_MR_SIZE",
        &mut rdma.max_region_bytes,
        within(4096..=u64::MAX),
    )?;
    variables.read("MC_TE_FILTERS", &mut rdma.devices, names)?;
    variables.read("MC_CUSTOM_TOPO_JSON", &mut rdma.priority_matrix, |path| {
        let text = fs::read_to_string(path).map_err(|e| TransferError::io("read it", e))?;
        text.parse().map(Some)
    })?;
    // NCCL's -1, its default, asks for the automatic choice.
    let gid_index = |text: &str| within(-1..=255)(text).map(|i: i16| u8::try_from(i).ok());
    if !variables.read("MC_GID_INDEX", &mut rdma.gid_index, gid_index)? {
        variables.read("NCCL_IB_GID_INDEX", &mut rdma.roce_gid_index, gid_index)?;
    }
    variables.read("MC_PKEY_INDEX", &mut rdma.pkey_index, |text| {
        within(0..=u16::MAX)(text).map(Some)
    })?;
    let mtus = [("512", 512), ("1024", 1024), ("2048", 2048), ("4096", 4096)];
    variables.read("MC_MTU", &mut rdma.max_mtu, one_of(&mtus))?;
    variables.read("MC_IB_PORT", &mut rdma.port, within(1..=255))?;
    variables.read("MC_IB_TC", &mut rdma.traffic_class, within(0..=255))?;
    variables.read("MC_IB_SL", &mut rdma.service_level, within(0..=15))?;
    if let Some(count) = variables.get("MC_NUM_QP_PER_EP", within(1..=16))? {
        (rdma.mooncake_queue_pairs, rdma.queue_pairs_per_path) = (count, count);
    }
    variables.read(
        "MC_MAX_EP_PER_CTX",
        &mut rdma.max_endpoints,
        within(1..=1 << 20),
    )?;
    variables.read("MC_SLICE_SIZE", &mut rdma.slice_bytes, within(1..=1 << 30))?;
    let orderings = [("0", false), ("1", true), ("2", true)];
    variables.read(
        "MC_IB_PCI_RELAXED_ORDERING",
        &mut rdma.relaxed_ordering,
        one_of(&orderings),
    )?;
    Ok(())
}

fn gpu_registration(text: &str) -> Result<GpuRegistration, TransferError> {
    match &*text.to_ascii_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(GpuRegistration::PeerMemory),
        "0" | "false" | "no" | "off" => Ok(GpuRegistration::DmaBuf),
        _ => Err(expected(
            "1 for the nvidia-peermem module, or 0 for a dma-buf",
        )),
    }
}

fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Result<T, TransferError> {
    move |text| {
        let choice = choices.iter().find(|(word, _)| *word == text);
        choice.map(|&(_, value)| value).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|&(word, _)| word).collect();
            expected(format_args!("one of {}", words.join(", ")))
        })
    }
}

fn names(text: &str) -> Result<Vec<String>, TransferError> {
    let names = super::device_names(text);
    match names.is_empty() {
        true => Err(expected("a list of devices")),
        false => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(variables: &[(&str, &str)]) -> Result<RdmaConfig> {
        let mut rdma = RdmaConfig::default();
        read(&mut rdma, &mut Variables::new(variables.iter().copied()))?;
        Ok(rdma)
    }

    #[test]
    fn each_variable_reaches_its_setting() {
        let file = std::env::temp_dir().join(format!("kvferry-matrix-{}", std::process::id()));
        fs::write(&file, "\u{feff}{\"cpu:0\": [[\"a\"], [\"b\"]]}\r\n").unwrap();
        let read = config(&[
            ("KVFERRY_INJECT", "a=Lossy"),
            ("KVFERRY_RDMA_RETRY_COUNT", " 7\r"),
            ("MC_ENABLE_PARALLEL_REG_MR", "0"),
            ("MC_MAX_MR_SIZE", "8192"),
            ("WITH_NVIDIA_PEERMEM", " OFF"),
            ("MC_TE_FILTERS", "a, b,"),
            ("MC_CUSTOM_TOPO_JSON", file.to_str().unwrap()),
            ("MC_GID_INDEX", "3"),
            ("NCCL_IB_GID_INDEX", "not read"),
            ("MC_PKEY_INDEX", " 1"),
            ("MC_MTU", "1024"),
            ("MC_IB_PORT", "2"),
            ("MC_IB_TC", "106"),
            ("MC_IB_SL", "5"),
            ("MC_NUM_QP_PER_EP", "3"),
            ("MC_MAX_EP_PER_CTX", "9"),
            ("MC_SLICE_SIZE", "100"),
            ("MC_IB_PCI_RELAXED_ORDERING", "0"),
        ]);
        fs::remove_file(file).unwrap();
        let c = read.unwrap();
        assert_eq!(c.faults.to_string(), "a=lossy");
        assert_eq!(c.registration, RegistrationMode::Sequential);
        assert_eq!(c.gpu_registration, GpuRegistration::DmaBuf);
        assert_eq!(c.devices, ["a", "b"]);
        assert_eq!(c.priority_matrix.unwrap().nics(), ["a", "b"]);
        assert_eq!(
            [c.retry_count, c.port, c.traffic_class, c.service_level],
            [7, 2, 106, 5]
        );
        assert_eq!(
            [c.mooncake_queue_pairs, c.max_endpoints, c.slice_bytes],
            [3, 9, 100]
        );
        assert_eq!(c.queue_pairs_per_path, 3);
        assert_eq!((c.max_region_bytes, c.max_mtu), (8192, 1024));
        assert_eq!((c.gid_index, c.relaxed_ordering), (Some(3), false));
        assert_eq!((c.roce_gid_index, c.pkey_index), (None, Some(1)));
    }

    #[test]
    fn nccls_gid_index_counts_on_roce_when_there_is_no_other() {
        for (nccl, index) in [("5", Some(5)), ("-1", None)] {
            let read = config(&[("MC_GID_INDEX", ""), ("NCCL_IB_GID_INDEX", nccl)]);
            let read = read.unwrap();
            assert_eq!((read.gid_index, read.roce_gid_index), (None, index));
        }
    }

    #[test]
    fn a_bad_value_is_refused_by_name() {
        for (name, value, cause) in [
            ("KVFERRY_INJECT", "a=slow", "=failed"),
            ("MC_PKEY_INDEX", "0x8001", "from 0 to 65535"),
            ("MC_IB_SL", "16", "from 0 to 15"),
            ("WITH_NVIDIA_PEERMEM", "maybe", "0 for a dma-buf"),
            ("MC_MTU", "1500", "one of 512, 1024"),
            ("MC_TE_FILTERS", ",", "list of devices"),
            ("MC_CUSTOM_TOPO_JSON", "/no/such/file", "cannot read"),
        ] {
            let error = config(&[(name, value)]).unwrap_err().to_string();
            assert!(error.starts_with(name) && error.contains(cause), "{error}");
        }
    }
}
