//! Listings and removals that walk the master's index, one short page for each call.

use std::fmt;

use regex::bytes::{Regex, RegexBuilder};
use store_protocol::{Keys, Sweep};
use te_metrics::store::InFlight;

use crate::master::SweepCursor;
use crate::shared::Shared;
use crate::{Client, Error, RemoveOptions, Result};

const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_COMPILED_BYTES: usize = 10 << 20;

impl Client {
    /// Begins to list the keys that have a value and a match of `pattern`, which is as for
    /// [`remove_matching`](Self::remove_matching). The empty pattern matches every key.
    ///
    /// Listing leases nothing and does not count as a use.
    pub async fn list(&self, pattern: &str) -> Result<Listing> {
        Listing::begin(self, pattern, Sweep::default()).await
    }

    /// Removes the objects whose key has a match of the regular expression `pattern`, anywhere in
    /// it, and returns how many that were. Otherwise like [`remove_all`](Self::remove_all).
    ///
    /// The syntax is that of the `regex` crate. The matching is done here, so every key of the
    /// tenant is sent to this client.
    pub async fn remove_matching(&self, pattern: &str, options: &RemoveOptions) -> Result<u64> {
        let _in_flight = InFlight::begin();
        let sweep = Sweep {
            prepares_removal: true,
            pattern: pattern.into(),
            ..Sweep::default()
        };
        let mut listing = Listing::begin(self, pattern, sweep).await?;
        let mut removed = 0;
        while let Some(matching) = listing.next_matches().await? {
            for result in self.0.master.remove(matching, options.force).await {
                match result {
                    Ok(()) => removed += 1,
                    Err(Error::NotFound | Error::Leased) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(removed)
    }

    /// Removes every object of the tenant, leased ones only if forced, and returns how many that were.
    ///
    /// It goes through the index in short steps, between which the master serves others, so objects
    /// that are put meanwhile may stay. An error, or dropping this future, stops it partway.
    pub async fn remove_all(&self, options: &RemoveOptions) -> Result<u64> {
        let _in_flight = InFlight::begin();
        let mut cursor = SweepCursor::new(Sweep {
            remove: true,
            force: options.force,
            ..Sweep::default()
        });
        let mut removed = 0_u64;
        while let Some(swept) = self.0.master.sweep(&mut cursor).await? {
            removed = removed.saturating_add(swept.removed);
        }
        Ok(removed)
    }
}

/// The keys that match a pattern, a page at a time and in no order. See [`Client::list`].
///
/// A key that is put or removed meanwhile may or may not be given. If the connection to the master
/// is lost, the listing starts again, so that keys may be given twice.
pub struct Listing {
    client: Client,
    /// A pattern can be slow to compile or to match, so neither is asked of the master or the runtime.
    regex: Regex,
    cursor: SweepCursor,
}

impl Listing {
    async fn begin(client: &Client, pattern: &str, sweep: Sweep) -> Result<Self> {
        let pattern = pattern.to_owned();
        Ok(Self {
            client: client.clone(),
            regex: spawn_blocking(&client.0, move || compile(&pattern)).await??,
            cursor: SweepCursor::new(sweep),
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
        while let Some(listed) = self.client.0.master.sweep(&mut self.cursor).await? {
            let regex = self.regex.clone();
            let select = move || {
                let keys = listed.keys.iter();
                keys.filter(|key| regex.is_match(key)).collect()
            };
            let matching: Keys = spawn_blocking(&self.client.0, select).await?;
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

async fn spawn_blocking<T: Send + 'static>(
    client: &Shared,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let outcome = client.runtime.spawn_blocking(work).await;
    outcome.map_err(|_| Error::Closed)
}
