//! A real Prometheus server.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::{Port, Process, http};

/// A Prometheus on loopback with a data folder of its own.
#[derive(Debug)]
pub struct Prometheus {
    _process: Process,
    port: Port,
    _data: TempDir,
}

impl Prometheus {
    /// Starts a server that scrapes `targets` every second, from about five seconds on.
    pub fn scraping(targets: &[SocketAddr]) -> Self {
        // JSON is YAML too.
        let config = json!({
            "global": { "scrape_interval": "1s" },
            "scrape_configs": [{ "job_name": "kvferry", "static_configs": [{ "targets": targets }] }],
        });
        Self::configured(&config.to_string(), &[])
    }

    /// Starts a server with the text of a configuration, and copies of `files` beside it.
    pub fn configured(config: &str, files: &[&Path]) -> Self {
        let data = tempfile::tempdir().expect("a folder for Prometheus' data");
        fs::write(data.path().join("config.yml"), config).expect("the folder is writable");
        for file in files {
            let name = file.file_name().expect("a file has a name");
            fs::copy(file, data.path().join(name)).expect("the file is readable");
        }

        let port = Port::reserve();
        let mut command = Command::new("prometheus");
        command.current_dir(&data);
        command.args(["--config.file=config.yml", "--storage.tsdb.path=tsdb"]);
        command.arg(format!("--web.listen-address={}", port.address()));
        let mut process = Process::spawn_packaged(command, "prometheus");
        process.wait_for_line("Server is ready to receive web requests");
        Self {
            _process: process,
            port,
            _data: data,
        }
    }

    /// Runs `promtool` in `folder`, and panics unless it succeeds.
    pub fn tool(folder: &Path, args: &[&str]) -> String {
        let mut command = Command::new("promtool");
        command.current_dir(folder).args(args);
        Process::output_of(command, "prometheus")
    }

    /// The present value of a PromQL expression, or `None` while no series matches it.
    ///
    /// Panics if the expression is invalid or gives several series.
    #[track_caller]
    pub fn query(&self, expression: &str) -> Option<f64> {
        let query: String = form_urlencoded::byte_serialize(expression.as_bytes()).collect();
        let reply = http::json(
            self.port.address(),
            &format!("GET /api/v1/query?query={query}"),
            "",
        )
        .expect("Prometheus answers");
        assert_eq!(
            reply["data"]["resultType"], "vector",
            "{expression}: {reply}"
        );
        let series = &reply["data"]["result"];
        assert!(
            series[1].is_null(),
            "{expression} gives several series: {series}"
        );
        let value = series[0]["value"][1].as_str()?;
        Some(value.parse().expect("a sample is a number"))
    }
}
