//! The calls on an object's copies.

use std::time::{SystemTime, UNIX_EPOCH};

use pyo3::prelude::*;
use store_client::{Result, Stat, TaskId, TaskStatus};

use super::{
    arguments::Keys,
    cell::Store,
    codes::{self, Numbers},
};

/// A copy's segment, the name of its engine, its length, and its address unless it is on disk.
type Described = (String, String, usize, Option<u64>);

/// Whether it is a move, Mooncake's number for its status, why it failed, and its two times in ms.
type Progress = (bool, u8, String, [u128; 2]);

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(describe_replicas, module)?)?;
    module.add_function(wrap_pyfunction!(clear_replicas, module)?)?;
    module.add_function(wrap_pyfunction!(start_task, module)?)?;
    module.add_function(wrap_pyfunction!(query_task, module)?)
}

/// None for a key that fails.
#[pyfunction]
fn describe_replicas(py: Python<'_>, store: &Store, keys: Keys) -> PyResult<Vec<Vec<Described>>> {
    let asked = keys.clone();
    let described = store.0.run(py, |call| async move {
        let engine = call.client().engine();
        let are_names_addresses = engine.name() == engine.address().to_string();
        let describe = |stat: Stat| {
            let copies = stat.segments.into_iter().zip(stat.replicas);
            Vec::from_iter(copies.map(|(segment, copy)| {
                let shown = call.store.name.shown(&segment, &copy.engine_address);
                match are_names_addresses {
                    true => (shown, copy.engine_address, stat.len, copy.addr),
                    false => (shown, segment, stat.len, copy.addr),
                }
            }))
        };
        codes::each(call.client().batch_stat(&asked.to_vec()).await, describe)
    })?;
    codes::convert(py, "a lookup", &keys, described, Result::unwrap_or_default)
}

#[pyfunction]
fn clear_replicas(py: Python<'_>, store: &Store, keys: Keys, segment: String) -> Numbers {
    (store.0).batch(py, "batch_replica_clear", keys, |call, keys| async move {
        let (keys, segment) = (keys.to_vec(), call.store.name.listed(&segment));
        let cleared = call.client().batch_clear_replicas(&keys, &segment).await;
        codes::each(cleared, |()| 0)
    })
}

/// Copies the one key to `targets`, or moves it from the one `source` to the one target.
#[pyfunction]
fn start_task(
    py: Python<'_>,
    store: &Store,
    key: Keys,
    targets: Vec<String>,
    source: Vec<String>,
) -> PyResult<((u64, u64), i64)> {
    let started = store.0.run(py, |call| async move {
        let (client, key, name) = (call.client(), key.get(0), &call.store.name);
        let targets = Vec::from_iter(targets.iter().map(|it| name.listed(it)));
        match source.first().map(|it| name.listed(it)) {
            Some(source) => client.start_move(key, &source, &targets[0]).await,
            None => client.start_copy(key, targets).await,
        }
    })?;
    with_code(py, "creating a task", started.map(|id| (id.0, id.1)))
}

#[pyfunction]
fn query_task(py: Python<'_>, store: &Store, id: [u64; 2]) -> PyResult<(Progress, i64)> {
    let millis =
        |time: SystemTime| (time.duration_since(UNIX_EPOCH)).map_or(0, |it| it.as_millis());
    let progress = store.0.run(py, |call| async move {
        let task = call.client().task(TaskId(id[0], id[1])).await?;
        let (status, failure) = match task.status {
            TaskStatus::Pending => (0, String::new()),
            TaskStatus::Processing => (1, String::new()),
            TaskStatus::Failed(failure) => (2, failure),
            TaskStatus::Succeeded => (3, String::new()),
        };
        let times = [task.created_at, task.updated_at].map(millis);
        Ok((task.is_move, status, failure, times))
    })?;
    with_code(py, "query_task", progress)
}

fn with_code<T: Default>(py: Python<'_>, call: &str, result: Result<T>) -> PyResult<(T, i64)> {
    match result {
        Ok(value) => Ok((value, 0)),
        Err(error) => Ok((T::default(), codes::number(py, call, Err(error))?)),
    }
}
