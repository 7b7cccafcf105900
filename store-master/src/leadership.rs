//! A master leads for good, or stands for election and leads for a term at a time.

use std::convert::Infallible;
use std::fmt::Display;
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use metadata::{Election, Term};
use parking_lot::Mutex;
use store_protocol::{Amendment, Reason, Refusal};
use te_net::Listener;
use tokio::sync::watch;

use crate::core::{Core, Event, StoredRoster};
use crate::roster_file::RosterFile;
use crate::server::{Server, TermEnd};
use crate::{Config, Quotas, events, roster_format};

/// The pause before a roster that could not be saved is tried again.
const SAVE_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Leadership {
    pub(crate) config: Config,
    /// Those of the settings, or what has replaced them since.
    pub(crate) quotas: Arc<Mutex<Option<Quotas>>>,
    pub(crate) listener: Listener,
    pub(crate) events: Option<events::Port>,
    pub(crate) stop: watch::Receiver<()>,
    /// Shows the server of the present term. Dropped last, to say that the port is free.
    pub(crate) server: watch::Sender<Weak<Server>>,
}

impl Leadership {
    /// Leads from this call on, with no election.
    pub(crate) fn lead_alone(
        mut self,
        storage: Option<(RosterFile, StoredRoster)>,
    ) -> impl Future<Output = ()> {
        let (file, stored) = storage.unzip();
        let server = self.open(stored.unwrap_or(StoredRoster::None), None);
        async move {
            match file {
                Some(file) => {
                    let file_ref = &file;
                    let save = |bytes, replaces| async move {
                        file_ref.save(bytes, replaces).await.map(|()| true)
                    };
                    self.lead(&server, save_rosters(&server, save)).await;
                    file.close().await;
                }
                None => _ = self.lead(&server, pending()).await,
            }
            drop(self);
        }
    }

    /// Leads whenever it is elected.
    pub(crate) async fn run_for_election(mut self, election: Election) {
        te_metrics::store::record_leadership(false);
        loop {
            tracing::info!("standing by");
            let term = tokio::select! {
                _ = self.stop.changed() => return,
                term = election.campaign() => term,
                never = refuse_callers(&self.listener) => match never {},
                never = events::serve(self.events.as_ref(), None) => match never {},
            };
            tracing::info!("elected: this master leads");
            let server = self.open(stored_roster(&term), Some(term.until()));
            let ending = self.lead(&server, renew_and_save(&term, &server)).await;
            term.resign().await;
            // Freeing a large index takes seconds.
            tokio::task::spawn_blocking(|| drop(server));
            match ending {
                TermEnd::Stopped => return,
                TermEnd::Deposed => tracing::warn!("deposed: the leader lease has ended"),
            }
        }
    }

    fn open(&self, stored: StoredRoster, leads_until: Option<Instant>) -> Arc<Server> {
        // Held until the server shows, lest a change reach neither it nor its settings.
        let quotas = self.quotas.lock();
        let config = Config {
            quotas: quotas.clone(),
            ..self.config.clone()
        };
        let server = Arc::new(Server::new(config, stored, leads_until));
        self.server.send_replace(Arc::downgrade(&server));
        server
    }

    /// Serves until told to stop, or for as long as `duties` go on.
    async fn lead(&mut self, server: &Arc<Server>, duties: impl Future<Output = ()>) -> TermEnd {
        let end = async {
            tokio::select! {
                _ = self.stop.changed() => TermEnd::Stopped,
                () = duties => TermEnd::Deposed,
                never = events::serve(self.events.as_ref(), Some(server)) => match never {},
            }
        };
        server.run(&self.listener, end).await
    }
}

fn stored_roster(term: &Term) -> StoredRoster {
    let stored = roster_format::decode(term.inherited().unwrap_or_default());
    stored.unwrap_or_else(|error| {
        tracing::error!(%error, "cannot use the election's roster; asking the donors for theirs");
        StoredRoster::Blank
    })
}

/// Renews the lease and saves the rosters, until the term is over.
async fn renew_and_save(term: &Term, server: &Server) {
    let renewals = async {
        while let Some(until) = term.renewed().await {
            server.extend_lease(until);
        }
    };
    let save = |bytes: Vec<u8>, replaces| async move {
        match replaces {
            true => term.write(&bytes).await,
            false => term.append(&bytes).await,
        }
    };
    tokio::select! {
        () = renewals => {}
        () = save_rosters(server, save) => {}
    }
}

/// Saves each roster however long that takes, until `save` says that another master has taken over.
async fn save_rosters<Saving, Failure: Display>(
    server: &Server,
    save: impl Fn(Vec<u8>, bool) -> Saving,
) where
    Saving: Future<Output = Result<bool, Failure>>,
{
    loop {
        let mut amendment = server.roster_to_save().await;
        let mut has_warned = false;
        loop {
            let replaces = amendment.is_whole;
            match save(encode(amendment).await, replaces).await {
                Ok(true) => break,
                Ok(false) => return,
                Err(_) if has_warned => {}
                Err(error) => tracing::error!(%error, "cannot save the roster; still trying"),
            }
            has_warned = true;
            tokio::time::sleep(SAVE_PAUSE).await;
            amendment = server.inspect(Core::whole_roster);
        }
        server.handle(Event::RosterSaved);
    }
}

/// A whole roster may be megabytes, and calls would wait for the thread that encodes those.
async fn encode(amendment: Amendment) -> Vec<u8> {
    if !amendment.is_whole {
        return roster_format::encode(&amendment);
    }
    let encoded = tokio::task::spawn_blocking(move || roster_format::encode(&amendment));
    encoded.await.expect("encoding does not panic")
}

async fn refuse_callers(listener: &Listener) -> Infallible {
    let detail = "this master is a standby; give the election's URL as the master's address";
    let refusal = Refusal::new(Reason::NotLeader, detail);
    let refuse = |stream, caller| store_protocol::refuse(stream, caller, refusal.clone());
    listener.serve(refuse).await
}
