//! Listings and removals that walk the master's index, one short stretch for each call.

use std::fmt;

use regex::bytes::{Regex, RegexBuilder};
use store_protocol::{Keys, Sweep};

use crate::client::Shared;
use crate::master::Walk;
use crate::{Client, Error, Result};

const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_COMPILED_BYTES: usize = 10 << 20;

/// The keys that match a pattern, a page at a time and in no order. See [`Client::list`].
///
/// A key that is put or removed meanwhile may or may not be given. If the connection to the master
/// is lost, the listing starts again, so that keys may be given twice.
pub struct Listing {
    client: Client,
    /// A pattern can be slow to compile or to match, so neither is asked of the master or the runtime.
    regex: Regex,
    walk: Walk,
}

impl Listing {
    pub(crate) async fn begin(client: &Client, pattern: &str, sweep: Sweep) -> Result<Self> {
        let pattern = pattern.to_owned();
        Ok(Self {
            client: client.clone(),
            regex: aside(&client.0, move || compile(&pattern)).await??,
            walk: Walk::new(sweep),
        })
    }

    /// The next keys, at least one, or `None` after the last.
    ///
    /// Dropping this future may skip a page.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Vec<u8>>>> {
        let page = self.next_matches().await?;
        Ok(page.map(|keys| keys.iter().map(Vec::from).collect()))
    }

    async fn next_matches(&mut self) -> Result<Option<Keys>> {
        while let Some(listed) = self.client.0.master.sweep(&mut self.walk).await? {
            let regex = self.regex.clone();
            let select = move || {
                let keys = listed.keys.iter();
                keys.filter(|key| regex.is_match(key)).collect()
            };
            let matching: Keys = aside(&self.client.0, select).await?;
            if !matching.is_empty() {
                return Ok(Some(matching));
            }
        }
        Ok(None)
    }
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing")
            .field("pattern", &self.regex.as_str())
            .finish_non_exhaustive()
    }
}

pub(crate) async fn remove_all(client: &Shared, force: bool) -> Result<u64> {
    let mut walk = Walk::new(Sweep {
        remove: true,
        force,
        ..Sweep::default()
    });
    let mut removed = 0_u64;
    while let Some(swept) = client.master.sweep(&mut walk).await? {
        removed = removed.saturating_add(swept.removed);
    }
    Ok(removed)
}

pub(crate) async fn remove_matching(client: &Client, pattern: &str, force: bool) -> Result<u64> {
    let sweep = Sweep {
        prepares_removal: true,
        pattern: pattern.into(),
        ..Sweep::default()
    };
    let mut listing = Listing::begin(client, pattern, sweep).await?;
    let mut removed = 0;
    while let Some(matching) = listing.next_matches().await? {
        for result in client.0.master.remove(&matching, force).await {
            match result {
                Ok(()) => removed += 1,
                Err(Error::NotFound | Error::Leased) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(removed)
}

fn compile(pattern: &str) -> Result<Regex> {
    let invalid = |reason| Error::InvalidPattern { reason };
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(invalid(format!("it has over {MAX_PATTERN_BYTES} bytes")));
    }
    let regex = RegexBuilder::new(pattern)
        .size_limit(MAX_COMPILED_BYTES)
        .build();
    regex.map_err(|error| invalid(error.to_string()))
}

async fn aside<T: Send + 'static>(
    client: &Shared,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let outcome = client.runtime.spawn_blocking(work).await;
    outcome.map_err(|_| Error::Closed)
}
