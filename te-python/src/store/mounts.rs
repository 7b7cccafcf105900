//! Mounting and unmounting memory. Each failure is -1, as in Mooncake.

use std::{fmt::Display, path::PathBuf, time::Duration};

use pyo3::prelude::*;
use store_donor::{Backing, MountId};
use transfer_engine::MemoryLocation;

use super::{Store, codes::invalid, connection::Call};
use crate::logging;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(mount_file, module)?)?;
    module.add_function(wrap_pyfunction!(mount_memory, module)?)?;
    module.add_function(wrap_pyfunction!(unmount, module)?)?;
    module.add_function(wrap_pyfunction!(withdraw_disk, module)?)
}

#[pyfunction]
fn mount_file(
    py: Python<'_>,
    store: &Store,
    path: PathBuf,
    offset: u64,
    len: usize,
) -> PyResult<Option<String>> {
    mount(
        py,
        store,
        "mount_segment",
        Backing::File { path, offset },
        len,
    )
}

#[pyfunction]
fn mount_memory(
    py: Python<'_>,
    store: &Store,
    len: usize,
    location: &str,
) -> PyResult<Option<String>> {
    let backing = match location.parse() {
        Ok(MemoryLocation::Cpu(node)) => Backing::NumaNode(node),
        _ => Backing::Anonymous,
    };
    mount(py, store, "allocate_and_mount_segment", backing, len)
}

/// Unmounts those of `ids` that are files, or those that are not, and fails if there are others.
#[pyfunction]
fn unmount(
    py: Python<'_>,
    store: &Store,
    ids: Vec<String>,
    are_files: bool,
    grace: u64,
) -> PyResult<i64> {
    let unmounted = attempt(py, store, "unmounting", |call| async move {
        let mounts = &call.connection.mounts;
        let find = |id: &String| parse(id).filter(|&it| mounts.is_file(it) == Some(are_files));
        let stranger = ids.iter().find(|it| find(it).is_none());
        let known = Vec::from_iter(ids.iter().filter_map(find));
        mounts.unmount(&known, Duration::from_secs(grace)).await;
        stranger.map_or(Ok(()), |id| {
            Err(format!("this store has no mount {id:?} of that kind"))
        })
    })?;
    Ok(unmounted.map_or(-1, |()| 0))
}

#[pyfunction]
fn withdraw_disk(py: Python<'_>, store: &Store, grace: u32) -> PyResult<i64> {
    let withdrawn = attempt(py, store, "unmount_local_disk_segment", |call| async move {
        if let Some(donor) = call.connection.donor_with_disk() {
            if !donor.withdraw_disk().await {
                return Err("the master does not answer");
            }
            tokio::time::sleep(Duration::from_secs(grace.into())).await;
        }
        Ok(())
    })?;
    Ok(withdrawn.map_or(-1, |()| 0))
}

fn mount(
    py: Python<'_>,
    store: &Store,
    name: &str,
    backing: Backing,
    len: usize,
) -> PyResult<Option<String>> {
    attempt(py, store, name, |call| async move {
        let mounted = call.connection.mounts.mount(backing, len).await;
        mounted.map(|MountId(high, low)| format!("{high}-{low}"))
    })
}

fn parse(id: &str) -> Option<MountId> {
    let (high, low) = id.split_once('-')?;
    Some(MountId(high.parse().ok()?, low.parse().ok()?))
}

/// Logs a failure. It runs off the lead, since a donor stays on the runtime that started it.
fn attempt<T, E, F>(
    py: Python<'_>,
    store: &Store,
    name: &str,
    work: impl FnOnce(Call) -> F,
) -> PyResult<Option<T>>
where
    T: Send + 'static,
    E: Display,
    F: Future<Output = Result<T, E>> + Send + 'static,
{
    let outcome = store.run_staged(py, |call| {
        let work = work(call);
        async { work.await.map_err(|error| invalid(error.to_string())) }
    })?;
    (outcome.map(Some)).or_else(|error| logging::failed(py, name, -1, error).map(|_| None))
}
