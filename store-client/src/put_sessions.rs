//! Put sessions for callers that name them by key.

use std::fmt;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;
use transport_core::Buffer;

use crate::{Client, Error, PutOptions, PutSession, Result, Stored};

/// At most one open [`PutSession`] for each key. Threads may share it, and dropping it revokes them.
pub struct PutSessions {
    client: Client,
    open: Mutex<HashMap<Box<[u8]>, SharedSession>>,
}

/// Locked by a write, and emptied by the session's end.
type SharedSession = Arc<Mutex<Option<PutSession>>>;

impl PutSessions {
    /// Has no session yet.
    pub fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            open: Mutex::default(),
        }
    }

    /// [`Client::begin_puts`]. A key that has a session fails as [`Error::InSession`].
    pub async fn begin(
        &self,
        values: &[(impl AsRef<[u8]>, usize)],
        options: &PutOptions,
    ) -> Vec<Result<()>> {
        let sessions = self.client.begin_puts(values, options).await;
        let (mut open, mut begun) = (self.open.lock(), HashSet::new());
        let keys = values.iter().map(|(key, _)| key.as_ref());
        let results = keys.zip(sessions).map(|(key, session)| match session? {
            _ if begun.contains(key) => Err(Error::Exists),
            _ if open.contains_key(key) => Err(Error::InSession),
            session => {
                begun.insert(key);
                open.insert(key.into(), Arc::new(Mutex::new(Some(session))));
                Ok(())
            }
        });
        results.collect()
    }

    /// [`PutSession::write`], which may block.
    pub fn write(&self, key: impl AsRef<[u8]>, ranges: &[(Buffer, usize)]) -> Result<()> {
        let slot = self.open.lock().get(key.as_ref()).cloned();
        let slot = slot.ok_or(Error::NotInSession)?;
        (slot.lock().as_mut().ok_or(Error::NotInSession)?).write(ranges)
    }

    /// [`Client::end_puts`]. The sessions end whatever comes of it.
    pub async fn end(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<Stored>> {
        let (ended, sessions) = self.take(keys);
        let stored = self.client.end_puts(sessions).await;
        results_of(keys, ended.into_iter().zip(stored).collect())
    }

    /// Ends the keys' sessions, and stores nothing.
    pub fn revoke(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Result<()>> {
        let revoked = self.take(keys).0.into_iter();
        results_of(keys, revoked.map(|key| (key, Ok(()))).collect())
    }

    /// Takes the session of each of `keys` that has one, once the write to it has ended.
    fn take<'a>(&self, keys: &'a [impl AsRef<[u8]>]) -> (Vec<&'a [u8]>, Vec<PutSession>) {
        let take = |key: &'a [u8]| {
            let slot = self.open.lock().remove(key)?;
            Some((key, slot.lock().take()?))
        };
        keys.iter().map(AsRef::as_ref).filter_map(take).unzip()
    }
}

impl fmt::Debug for PutSessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PutSessions").finish_non_exhaustive()
    }
}

/// Gives each of `keys` the result of its session, however often the key is named.
fn results_of<T: Clone>(
    keys: &[impl AsRef<[u8]>],
    results: HashMap<&[u8], Result<T>>,
) -> Vec<Result<T>> {
    let results = keys.iter().map(|key| results.get(key.as_ref()).cloned());
    (results.map(|it| it.unwrap_or(Err(Error::NotInSession)))).collect()
}
