//! Removals that walk the master's index, one short stretch for each call.

use regex::bytes::{Regex, RegexBuilder};
use store_protocol::{Keys, Status, Sweep};

use crate::client::Shared;
use crate::master::Walk;
use crate::{Error, Result};

const MAX_PATTERN_BYTES: usize = 64 << 10;
const MAX_COMPILED_BYTES: usize = 10 << 20;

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

/// A pattern can be slow to compile or to match, so neither is asked of the master or the runtime.
pub(crate) async fn remove_matching(client: &Shared, pattern: &str, force: bool) -> Result<u64> {
    let pattern = pattern.to_owned();
    let regex = aside(client, move || compile(&pattern)).await??;
    let mut walk = Walk::new(Sweep {
        prepares_removal: true,
        ..Sweep::default()
    });
    let mut removed = 0;
    while let Some(listed) = client.master.sweep(&mut walk).await? {
        let regex = regex.clone();
        let select = move || {
            listed
                .keys
                .iter()
                .filter(|key| regex.is_match(key))
                .collect()
        };
        let matching: Keys = aside(client, select).await?;
        if !matching.is_empty() {
            let statuses = client.master.remove(matching, force).await?;
            removed += statuses.iter().filter(|&&it| it == Status::Done).count() as u64;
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
