//! `kvferry ls`.

use anyhow::Result;
use serde_json::json;
use store_client::Client;

use super::{StoreFlags, classify, key::Key};
use crate::{gflags, output};

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// List only the keys that have a match of this regular expression
    pattern: Option<String>,
    #[command(flatten)]
    store: StoreFlags,
}

pub(crate) async fn run(Args { pattern, store }: Args) -> Result<()> {
    let line = |key| match store.json {
        true => format!("{}\n", json!({ "key": Key(key) })),
        false => format!("{}\n", Key(key)),
    };
    let work = async |client: &Client| {
        let pattern = pattern.as_deref().unwrap_or_default();
        let mut listing = client.list(pattern).await.map_err(classify)?;
        while let Some(page) = listing.next_page().await? {
            let lines: String = page.into_iter().map(line).collect();
            if output::stream(lines.as_bytes())?.is_break() {
                break;
            }
        }
        Ok(())
    };
    store.with_client(work).await
}
