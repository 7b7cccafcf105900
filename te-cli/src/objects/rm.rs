//! `kvferry rm`.

use std::{collections::BTreeSet, fmt};

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use serde::Serialize;
use store_client::{Client, Error, RemoveOptions};

use super::{StoreFlags, classify, key::Key, progress};
use crate::{exit::Exit, gflags, output};

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// The keys, in which \\ is a backslash and \xNN is any byte
    #[arg(value_name = "KEY", value_parser = Key::parser(), required_unless_present = "matching")]
    keys: Vec<Key>,
    /// Remove every key that has a match of this regular expression; ^ matches all
    // An empty one would too, and is more likely a script's unset variable.
    #[arg(long, value_name = "PATTERN", conflicts_with = "keys")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    matching: Option<String>,
    /// Remove leased objects too: those that were read in the last seconds
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    store: StoreFlags,
}

#[derive(Debug, Default, Serialize)]
struct Report {
    removed: u64,
    /// How many keys still have a value.
    kept: u64,
    missing: Vec<Key>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let options = RemoveOptions::default().force(args.force);
    let work = async |client: &Client| {
        let _spinner = progress("{spinner} removing, {elapsed}", None)?;
        match &args.matching {
            Some(pattern) => remove_matching(client, pattern, &options, args.force).await,
            None => remove_keys(client, &args.keys, &options).await,
        }
    };
    let report = args.store.with_client(work).await?;
    output::report(&report, args.store.json)?;
    match (report.kept, &report.missing[..]) {
        (1.., _) => Err(Exit::Kept.because(
            "a key that was just read is leased, and stays; wait some seconds, or use --force",
        )),
        (0, [only]) => Err(Exit::Absent.because(format!("`{only}` has no value"))),
        (0, [first, others @ ..]) => {
            Err(Exit::Absent.because(format!("`{first}` and {} more have no value", others.len())))
        }
        (0, []) if report.removed == 0 => Err(Exit::Absent.because("no key matches")),
        (0, []) => Ok(()),
    }
}

async fn remove_keys(client: &Client, keys: &[Key], options: &RemoveOptions) -> Result<Report> {
    // A key that is named twice would be missing the second time.
    let keys = Vec::from_iter(BTreeSet::from_iter(keys));
    let mut report = Report::default();
    for (result, key) in (client.batch_remove(&keys, options).await.into_iter()).zip(keys) {
        match result {
            Err(Error::NotFound) => report.missing.push(key.clone()),
            Err(Error::Leased) => report.kept += 1,
            result => {
                result.with_context(|| format!("cannot remove `{key}`"))?;
                report.removed += 1;
            }
        }
    }
    Ok(report)
}

async fn remove_matching(
    client: &Client,
    pattern: &str,
    options: &RemoveOptions,
    is_forced: bool,
) -> Result<Report> {
    let mut report = Report {
        removed: (client.remove_matching(pattern, options).await).map_err(classify)?,
        ..Report::default()
    };
    if !is_forced {
        // The removal passes over leased keys without a word.
        let mut listing = client.list(pattern).await?;
        while let Some(page) = listing.next_page().await? {
            report.kept += page.len() as u64;
        }
    }
    Ok(report)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "removed {}", self.removed)?;
        for (what, count) in [("kept", self.kept), ("missing", self.missing.len() as u64)] {
            if count > 0 {
                write!(f, ", {what} {count}")?;
            }
        }
        writeln!(f)
    }
}
