use std::sync::Arc;

/// Counts things by the tickets that they hold.
#[derive(Debug, Default)]
pub(crate) struct Tally(Arc<()>);

#[derive(Debug)]
pub(crate) struct Ticket {
    _tally: Arc<()>,
}

impl Tally {
    pub(crate) fn ticket(&self) -> Ticket {
        Ticket {
            _tally: self.0.clone(),
        }
    }

    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
