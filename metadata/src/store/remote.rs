//! What the back ends that cross a network share.

use std::{error::Error as StdError, iter, time::Duration};

use crate::Error;

/// How a store is named in errors, and how long it is waited for.
#[derive(Debug)]
pub(super) struct Remote {
    pub(super) name: String,
    pub(super) timeout: Duration,
}

impl Remote {
    #[cfg(any(feature = "http", feature = "redis"))]
    pub(super) async fn within_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::time::timeout(self.timeout, request)
            .await
            .unwrap_or_else(|_| Err(self.unavailable(no_answer(self.timeout))))
    }

    pub(super) fn unavailable(&self, reason: impl Into<String>) -> Error {
        Error::unavailable(&self.name, reason)
    }

    #[cfg(any(feature = "etcd", feature = "redis"))]
    pub(super) fn tls_failed(&self, reason: impl Into<String>) -> Error {
        Error::Tls {
            store: self.name.clone(),
            reason: reason.into(),
        }
    }

    pub(super) fn refused(&self, reason: impl Into<String>) -> Error {
        Error::Refused {
            store: self.name.clone(),
            reason: reason.into(),
        }
    }
}

pub(super) fn no_answer(waited: Duration) -> String {
    format!("no answer within {waited:.1?}")
}

/// The innermost error says "connection refused" where the outermost says "transport error".
pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

pub(super) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}
