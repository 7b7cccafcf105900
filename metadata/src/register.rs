//! A value that outlasts those who write it.

use std::{fmt, sync::Arc};

use crate::{Condition, Location, Result, master_address::TIMEOUT, store::CoordinationStore};

/// One key of etcd or redis that has no lease, for settings that several processes share.
///
/// A request ends within two seconds. `Display` names the key and the store, less any password.
#[derive(Clone, Debug)]
pub struct Register {
    location: Location,
    store: Arc<dyn CoordinationStore>,
    key: String,
}

impl Register {
    /// It connects on first use. Other kinds of store give [`NoStore`](crate::Error::NoStore).
    pub fn open(location: Location, key: impl Into<String>) -> Result<Self> {
        Ok(Self {
            store: location.open_for_coordination(TIMEOUT)?,
            location,
            key: key.into(),
        })
    }

    /// Its value, if it was ever written.
    pub async fn read(&self) -> Result<Option<Vec<u8>>> {
        self.store.get(&self.key).await
    }

    /// Writes `value` if the key still holds `seen`, and returns whether it did. After a lost
    /// answer, what it finds instead may be its own write.
    pub async fn replace(&self, seen: Option<&[u8]>, value: &[u8]) -> Result<bool> {
        let when = [Condition::unchanged(&self.key, seen)];
        self.store.commit(&when, &[(&self.key, Some(value))]).await
    }

    /// Waits until it holds something other than `seen`.
    pub async fn changed(&self, seen: Option<&[u8]>) -> Result<()> {
        self.store.next_value(&self.key, seen).await.map(drop)
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the key {:?} of {}", self.key, self.location)
    }
}
