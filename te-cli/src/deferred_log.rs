use tracing::{info, warn};

/// What there is to say about a command line, once the log has started.
#[derive(Debug, Default)]
pub(crate) struct DeferredLog {
    pub(crate) warnings: Vec<String>,
    pub(crate) notes: Vec<String>,
}

impl DeferredLog {
    pub(crate) fn flush(&self) {
        self.warnings.iter().for_each(|it| warn!("{it}"));
        self.notes.iter().for_each(|it| info!("{it}"));
    }
}
