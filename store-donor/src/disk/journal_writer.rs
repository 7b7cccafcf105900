//! The thread that keeps the journal. It is not the writer, so that a sync waits for no object's bytes.

use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{io, iter, mem, thread};

use store_protocol::Id;
use tokio::sync::oneshot;

use super::folder::Folder;
use super::journal::Journal;
use super::record::Record;
use super::shared::SYNC_INTERVAL;

/// The jobs that one sync covers at most, so that a steady stream of them cannot put it off.
const MAX_GROUP: usize = 4096;

pub(super) enum JournalJob {
    Written(Vec<Record>),
    Forgotten(Vec<Id>),
    Joined,
    /// Answered once the forgets before it are durable.
    Sync(oneshot::Sender<io::Result<()>>),
}

pub(super) struct JournalWriter {
    folder: Arc<Folder>,
    journal: Journal,
    is_migrated: bool,
    has_unsynced_forgets: bool,
    /// When what has been written is to be synced, unasked.
    sync_at: Option<Instant>,
    /// It is final: after a failed sync Linux drops the pages, and the next one succeeds without them.
    failure: Option<io::Error>,
}

impl JournalWriter {
    /// The thread syncs and ends once the last sender is dropped.
    pub(super) fn start(
        folder: Arc<Folder>,
        journal: Journal,
    ) -> io::Result<(mpsc::Sender<JournalJob>, thread::JoinHandle<io::Result<()>>)> {
        let (journal_jobs, queue) = mpsc::channel();
        let journal_writer = Self {
            is_migrated: folder.state().is_migrated,
            folder,
            journal,
            has_unsynced_forgets: false,
            sync_at: None,
            failure: None,
        };
        let thread = thread::Builder::new().name("kvferry-journal".into());
        Ok((
            journal_jobs,
            thread.spawn(move || journal_writer.run(&queue))?,
        ))
    }

    fn run(mut self, queue: &mpsc::Receiver<JournalJob>) -> io::Result<()> {
        loop {
            let first = match self.sync_at {
                Some(at) => queue.recv_timeout(at.saturating_duration_since(Instant::now())),
                None => queue.recv().map_err(Into::into),
            };
            match first {
                Ok(first) => self.record(iter::once(first).chain(queue.try_iter().take(MAX_GROUP))),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
            if self.sync_at.is_some_and(|at| at <= Instant::now()) {
                self.sync();
            }
        }
        self.sync();
        self.outcome()
    }

    fn record(&mut self, group: impl Iterator<Item = JournalJob>) {
        let mut waiting = Vec::new();
        for job in group {
            match job {
                JournalJob::Written(records) => self.list(&records),
                JournalJob::Forgotten(placements) => match self.journal.erase(&placements) {
                    Ok(false) => {}
                    Ok(true) => {
                        self.has_unsynced_forgets = true;
                        self.sync_soon();
                    }
                    Err(error) => self.fail(error),
                },
                JournalJob::Joined => {
                    if mem::take(&mut self.is_migrated) {
                        // The forgets that came with the master's acceptance go first.
                        self.sync();
                        let marked = self.outcome().and_then(|()| self.folder.mark_joined());
                        marked.unwrap_or_else(|error| self.fail(error));
                    }
                }
                JournalJob::Sync(done) => waiting.push(done),
            }
        }
        if self.has_unsynced_forgets && !waiting.is_empty() {
            self.sync();
        }
        for done in waiting {
            let _ = done.send(self.outcome());
        }
    }

    fn list(&mut self, records: &[Record]) {
        if let Err(error) = records.iter().try_for_each(|it| self.journal.list(it)) {
            tracing::warn!(folder = ?self.folder.path(), %error, "cannot write the journal, so some objects will not outlive a restart");
        }
        self.sync_soon();
    }

    fn sync_soon(&mut self) {
        self.sync_at.get_or_insert(Instant::now() + SYNC_INTERVAL);
    }

    fn sync(&mut self) {
        (self.has_unsynced_forgets, self.sync_at) = (false, None);
        self.journal.sync().unwrap_or_else(|error| self.fail(error));
    }

    fn fail(&mut self, error: io::Error) {
        if self.failure.is_none() {
            tracing::error!(folder = ?self.folder.path(), %error, "the disk cannot record what is removed");
            self.failure = Some(error);
        }
    }

    fn outcome(&self) -> io::Result<()> {
        match &self.failure {
            Some(error) => Err(io::Error::new(error.kind(), error.to_string())),
            None => Ok(()),
        }
    }
}
