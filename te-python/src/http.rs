//! An HTTP port for routes that are written in Python, with the limits and the secret of the others.

use pyo3::{
    exceptions::{PyRuntimeError, PyValueError},
    prelude::*,
    types::PyBytes,
};
use te_net::{Admission, Listener, TrustedNetworks, auth::Secret, http};
use tokio::sync::{Mutex, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::{process_bound::ProcessBound, runtime};

/// Listens until it is dropped.
#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct HttpPort {
    #[pyo3(get)]
    address: String,
    listening: ProcessBound<Listening>,
}

struct Listening {
    exchanges: Mutex<mpsc::UnboundedReceiver<http::Exchange>>,
    _task: AbortOnDropHandle<std::convert::Infallible>,
}

#[pymethods]
impl HttpPort {
    #[new]
    fn new(py: Python<'_>, host: &str, port: u16) -> PyResult<Self> {
        let secret = Secret::from_env().map_err(|it| PyValueError::new_err(it.to_string()))?;
        let networks =
            TrustedNetworks::from_env().map_err(|it| PyValueError::new_err(it.to_string()))?;
        let admission = Admission::new(&secret, &networks);
        let spec = http::port("the store service");
        let listener = runtime::block_on(py, Listener::bind(spec, (host, port), admission))??;
        let address = listener.local_addr()?.to_string();
        let (sender, exchanges) = mpsc::unbounded_channel();
        let task = runtime::handle()?.spawn(http::forward(listener, sender));
        let listening = ProcessBound::new(Listening {
            exchanges: Mutex::new(exchanges),
            _task: AbortOnDropHandle::new(task),
        });
        Ok(Self { address, listening })
    }

    /// Waits for the next request.
    fn accept(&self, py: Python<'_>) -> PyResult<Exchange> {
        let listening = self.listening.get();
        let listening = listening.map_err(|it| PyRuntimeError::new_err(it.to_string()))?;
        let next = runtime::block_on(py, async { listening.exchanges.lock().await.recv().await })?;
        let exchange = next.ok_or_else(|| PyRuntimeError::new_err("the port has closed"))?;
        Ok(Exchange {
            method: exchange.method.clone(),
            path: exchange.path.clone(),
            body: PyBytes::new(py, &exchange.body).unbind(),
            unanswered: Some(exchange),
        })
    }
}

#[pyclass(module = "kvferry._native")]
pub(crate) struct Exchange {
    #[pyo3(get)]
    method: String,
    #[pyo3(get)]
    path: String,
    #[pyo3(get)]
    body: Py<PyBytes>,
    unanswered: Option<http::Exchange>,
}

#[pymethods]
impl Exchange {
    fn respond(&mut self, status: u16, content_type: &str, body: &[u8]) {
        if let Some(exchange) = self.unanswered.take() {
            exchange.respond(status, content_type, body.to_vec());
        }
    }
}
