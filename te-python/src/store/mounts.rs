//! Mounting and unmounting memory. Each failure is -1, as in Mooncake.

use std::{path::PathBuf, time::Duration};

use pyo3::prelude::*;
use store_donor::{Backing, MountId};
use transfer_engine::MemoryLocation;

use super::{
    arguments::invalid,
    cell::{Store, Work},
    connection::Call,
};
use crate::logging;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(mount, module)?)?;
    module.add_function(wrap_pyfunction!(unmount, module)?)?;
    module.add_function(wrap_pyfunction!(withdraw_disk, module)?)
}

/// Mounts `len` bytes from an offset in a `file`, or else new memory at `location`.
#[pyfunction]
fn mount(
    store: &Bound<'_, Store>,
    len: usize,
    file: Option<(PathBuf, u64)>,
    location: &str,
) -> PyResult<Option<String>> {
    let backing = match (file, location.parse()) {
        (Some((path, offset)), _) => Backing::File { path, offset },
        (None, Ok(MemoryLocation::Cpu(node))) => Backing::NumaNode(node),
        (None, _) => Backing::Anonymous,
    };
    attempt(store, "mounting", |call| async move {
        let mounted = call.store.mounts.mount(backing, len).await;
        let MountId(high, low) = mounted.map_err(|error| invalid(error.to_string()))?;
        Ok(format!("{high}-{low}"))
    })
}

/// Unmounts those of `ids` that are files, or those that are not, and fails if there are others.
#[pyfunction]
fn unmount(
    store: &Bound<'_, Store>,
    ids: Vec<String>,
    are_files: bool,
    grace: u64,
) -> PyResult<i64> {
    let unmounted = attempt(store, "unmounting", |call| async move {
        let mounts = &call.store.mounts;
        let find = |id: &String| parse(id).filter(|&it| mounts.is_file(it) == Some(are_files));
        let stranger = ids.iter().find(|it| find(it).is_none());
        let known = Vec::from_iter(ids.iter().filter_map(find));
        mounts.unmount(&known, Duration::from_secs(grace)).await;
        let unknown = |id| invalid(format!("this store has no mount {id:?} of that kind"));
        stranger.map(unknown).map_or(Ok(0), Err)
    })?;
    Ok(unmounted.unwrap_or(-1))
}

#[pyfunction]
fn withdraw_disk(store: &Bound<'_, Store>, grace: u32) -> PyResult<i64> {
    let withdrawn = attempt(store, "unmount_local_disk_segment", |call| async move {
        if let Some(donor) = call.store.donor().filter(|it| it.has_disk()) {
            if !donor.withdraw_disk().await {
                return Err(invalid("the master does not answer"));
            }
            tokio::time::sleep(Duration::from_secs(grace.into())).await;
        }
        Ok(0)
    })?;
    Ok(withdrawn.unwrap_or(-1))
}

fn parse(id: &str) -> Option<MountId> {
    let (high, low) = id.split_once('-')?;
    Some(MountId(high.parse().ok()?, low.parse().ok()?))
}

/// Logs a failure. It runs off the lead, since a donor stays on the runtime that started it.
fn attempt<T: Send + 'static, F: Work<T>>(
    store: &Bound<'_, Store>,
    name: &str,
    work: impl FnOnce(Call) -> F,
) -> PyResult<Option<T>> {
    let outcome = store.get().0.run_on_pool(store.py(), work)?.map(Some);
    outcome.or_else(|error| logging::failed(store.py(), name, -1, error).map(|_| None))
}
