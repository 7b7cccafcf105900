//! The log of every engine in this process.

use std::io;

use parking_lot::Mutex;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub(crate) fn capture_logs() {
    let logger = tracing_subscriber::fmt().with_ansi(false);
    // Another test may have been first.
    let _ = logger.with_writer(|| Capture).try_init();
}

/// The engine's lines about `node`, or about a device of that name.
pub(crate) fn logged(node: &str) -> String {
    let (log, quoted) = (LOG.lock(), format!("{node:?}"));
    let log = String::from_utf8_lossy(&log);
    let is_ours = |line: &str| line.contains("transfer_engine") || line.contains("transport_rdma");
    let is_wanted = |line: &&str| is_ours(line) && line.contains(&quoted);
    log.lines().filter(is_wanted).collect::<Vec<_>>().join("\n")
}

struct Capture;

impl io::Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
