//! The calls on an object's copies.

use std::time::SystemTime;

use pyo3::prelude::*;
use store_client::{Result, Stat, TaskId, TaskStatus};

use super::{Store, arguments::Keys, codes, each};

/// A copy's segment, the name of its engine, its length, and its address unless it is on disk.
type Described = (String, String, usize, Option<u64>);

/// Whether it is a move, Mooncake's number for its status, why it failed, and its two times in ms.
type Progress = (bool, u8, String, u128, u128);

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(describe_replicas, module)?)?;
    module.add_function(wrap_pyfunction!(clear_replicas, module)?)?;
    module.add_function(wrap_pyfunction!(start_copy, module)?)?;
    module.add_function(wrap_pyfunction!(start_move, module)?)?;
    module.add_function(wrap_pyfunction!(query_task, module)?)
}

/// None for a key that fails.
#[pyfunction]
fn describe_replicas(py: Python<'_>, store: &Store, keys: Keys) -> PyResult<Vec<Vec<Described>>> {
    let asked = keys.clone();
    let described = store.run(py, |call| async move {
        let engine = call.client().engine();
        let are_names_addresses = engine.name() == engine.address().to_string();
        let describe = |stat: Stat| {
            let copies = stat.segments.into_iter().zip(stat.replicas);
            Vec::from_iter(copies.map(|(segment, copy)| {
                let shown = (call.connection.segment).shown(&segment, &copy.engine_address);
                match are_names_addresses {
                    true => (shown, copy.engine_address, stat.len, copy.addr),
                    false => (shown, segment, stat.len, copy.addr),
                }
            }))
        };
        let stats = call.client().batch_stat(&asked.to_vec()).await;
        Ok(stats.into_iter().map(|it| it.map(describe)).collect())
    })?;
    codes::convert(py, "a lookup", &keys, described, Result::unwrap_or_default)
}

#[pyfunction]
fn clear_replicas(
    py: Python<'_>,
    store: &Store,
    keys: Keys,
    segment: String,
) -> PyResult<Vec<i64>> {
    store.batch(py, "batch_replica_clear", keys, |call, keys| async move {
        let (keys, segment) = (keys.to_vec(), call.connection.segment.listed(&segment));
        each(
            call.client().batch_clear_replicas(&keys, &segment).await,
            |()| 0,
        )
    })
}

/// `key` is a batch of one, here and for a move.
#[pyfunction]
fn start_copy(
    py: Python<'_>,
    store: &Store,
    key: Keys,
    targets: Vec<String>,
) -> PyResult<((u64, u64), i64)> {
    let started = store.run(py, |call| async move {
        let targets = Vec::from_iter(targets.iter().map(|it| call.connection.segment.listed(it)));
        call.client().start_copy(key.get(0), targets).await
    })?;
    with_code(py, "create_copy_task", started.map(|id| (id.0, id.1)))
}

#[pyfunction]
fn start_move(
    py: Python<'_>,
    store: &Store,
    key: Keys,
    source: String,
    target: String,
) -> PyResult<((u64, u64), i64)> {
    let started = store.run(py, |call| async move {
        let [source, target] = [source, target].map(|it| call.connection.segment.listed(&it));
        call.client().start_move(key.get(0), &source, &target).await
    })?;
    with_code(py, "create_move_task", started.map(|id| (id.0, id.1)))
}

#[pyfunction]
fn query_task(py: Python<'_>, store: &Store, id: [u64; 2]) -> PyResult<(Progress, i64)> {
    let task = store.run(py, |call| async move {
        call.client().task(TaskId(id[0], id[1])).await
    })?;
    let millis = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_millis()
    };
    let progress = task.map(|task| {
        let (status, failure) = match task.status {
            TaskStatus::Pending => (0, String::new()),
            TaskStatus::Processing => (1, String::new()),
            TaskStatus::Failed(failure) => (2, failure),
            TaskStatus::Succeeded => (3, String::new()),
        };
        (
            task.is_move,
            status,
            failure,
            millis(task.created_at),
            millis(task.updated_at),
        )
    });
    with_code(py, "query_task", progress)
}

fn with_code<T: Default>(py: Python<'_>, call: &str, result: Result<T>) -> PyResult<(T, i64)> {
    match result {
        Ok(value) => Ok((value, 0)),
        Err(error) => Ok((T::default(), codes::number(py, call, Err(error))?)),
    }
}
