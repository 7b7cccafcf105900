//! What the exporter answers. The routes are those of a client of Mooncake's store.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};

use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response, StatusCode, http};
use metrics_exporter_prometheus::PrometheusHandle;

use crate::recorder;

const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";
const HEALTHY: &str = r#"{"status":"healthy","code":0}"#;
const CUT_OFF: &str = r#"{"status":"master_unreachable","code":2}"#;
const NO_ROUTE: &str = "Metrics are at /metrics.\n";

type Check = Box<dyn Fn() -> Pin<Box<dyn Future<Output = bool> + Send>> + Send + Sync>;

pub(crate) struct Routes {
    pub(crate) metrics: PrometheusHandle,
    pub(crate) has_master: OnceLock<Check>,
}

impl Routes {
    pub(crate) async fn answer<B>(
        self: Arc<Self>,
        request: Request<B>,
    ) -> http::Result<Response<String>> {
        let (head, _) = request.into_parts();
        let (status, content_type, body) = match (head.uri.path(), self.has_master.get()) {
            ("/metrics", _) => (StatusCode::OK, TEXT, recorder::page(&self.metrics)),
            ("/metrics/summary", _) => (StatusCode::OK, TEXT, self.summary()),
            ("/health", Some(has_master)) => match has_master().await {
                true => (StatusCode::OK, JSON, HEALTHY.into()),
                false => (StatusCode::SERVICE_UNAVAILABLE, JSON, CUT_OFF.into()),
            },
            _ => (StatusCode::NOT_FOUND, TEXT, NO_ROUTE.into()),
        };
        let response = Response::builder().status(status);
        response.header(CONTENT_TYPE, content_type).body(body)
    }

    /// The series that are not zero, without the histograms' buckets.
    fn summary(&self) -> String {
        let page = recorder::page(&self.metrics);
        let tells = |line: &&str| {
            line.starts_with(char::is_alphabetic)
                && !line.ends_with(" 0")
                && !line.contains("_bucket{")
        };
        let mut lines: Vec<_> = page.lines().filter(tells).collect();
        lines.sort_unstable();
        format!("Client Metrics Summary\n{}\n", lines.join("\n"))
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routes").finish_non_exhaustive()
    }
}
