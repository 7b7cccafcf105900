//! `kvferry._native`, the extension module behind the Python package. It only converts: between
//! addresses and buffers, blocking calls and futures, codes and errors.

mod engine;
mod http;
mod logging;
#[allow(unsafe_code)]
mod memory;
mod node;
#[allow(unsafe_code)]
mod process;
mod process_bound;
mod runtime;
mod store;

use std::ffi::OsString;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    process::count_forks()?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(shut_down, module)?)?;
    module.add_class::<http::HttpPort>()?;
    module.add_class::<http::Exchange>()?;
    engine::register(module)?;
    store::register(module)?;
    Ok(())
}

/// Runs the `kvferry` command line `args`. `launcher` is how to start the command again.
#[pyfunction]
fn run_command(py: Python<'_>, launcher: Vec<OsString>, args: Vec<OsString>) -> u8 {
    py.detach(|| te_cli::run_with_launcher(launcher, args))
}

/// Stops every store, every engine and the log, before the interpreter frees memory they can reach.
#[pyfunction]
fn shut_down(py: Python<'_>) -> PyResult<()> {
    store::close_all(py);
    node::shut_down_all(py);
    logging::close(py)
}
