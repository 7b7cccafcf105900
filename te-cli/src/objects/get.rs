//! `kvferry get`.

use std::{collections::BTreeSet, fmt, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::Serialize;
use store_client::{Client, Error, Source};
use transfer_engine::Access;

use super::{
    BYTES_BAR, StoreFlags, classify, destination::Destination, is_dash, key::Key, progress,
};
use crate::{exit::Exit, gflags, output, service::StopSignals, units};

/// How much of a value is in memory at a time. It fits the usual locked-memory limit of 8 MiB.
const PIECE_BYTES: usize = 2 << 20;

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// The key, in which \\ is a backslash and \xNN is any byte
    #[arg(value_parser = Key::parser())]
    key: Key,
    /// The file to make or replace, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    store: StoreFlags,
}

#[derive(Debug, Serialize)]
struct Report<'a> {
    key: &'a Key,
    bytes: usize,
    transport: String,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let Args { key, file, store } = &args;
    ensure!(
        !(store.json && is_dash(file)),
        Exit::Usage.because("the value and the --json report cannot share stdout; name a file")
    );
    let work = async |client: &Client| {
        let unwritable = || format!("cannot write {file:?}");
        let mut destination = Destination::open(file).with_context(unwritable)?;
        let has_temporary_file = destination.has_temporary_file();
        let report = tokio::select! {
            biased;
            stopped = stop_signal(), if has_temporary_file => {
                stopped?;
                bail!("stopped by a signal; {file:?} is as it was");
            }
            report = copy(client, key, &mut destination) => report,
        };
        let report = report.with_context(|| format!("cannot get `{key}`"))?;
        destination.finish().with_context(unwritable)?;
        Ok(report)
    };
    let report = store.with_client(work).await?;
    match is_dash(file) {
        true => Ok(()),
        false => output::report(&report, store.json),
    }
}

/// Every piece is of the value that the key had at the start.
async fn copy<'a>(client: &Client, key: &'a Key, to: &mut Destination) -> Result<Report<'a>> {
    let session = client.begin_reads(&[key]).await;
    let len = session.results()[0].clone().map_err(classify)?;
    let bar = progress(BYTES_BAR, Some(len as u64))?;
    let mut protocols = BTreeSet::new();
    let engine = client.engine();
    let mut buffer = engine.allocate(len.min(PIECE_BYTES), Access::Local).await?;
    for offset in (0..len).step_by(PIECE_BYTES) {
        let piece = buffer.split_to(PIECE_BYTES.min(len - offset));
        let mut outcomes = session.batch_read(&[key], [[(piece, offset)]]).await;
        let outcome = outcomes.remove(0);
        ensure!(
            !matches!(outcome.result, Err(Error::VersionGone)),
            "its value was replaced or removed during the read; try again"
        );
        if let Source::Transport(protocol) = outcome.result?.source {
            protocols.insert(protocol);
        }
        buffer = outcome.buffers.into_single().expect("one buffer was given");
        let bytes = buffer.bytes().expect("local host memory can be borrowed");
        if to.write(bytes)?.is_break() {
            break;
        }
        bar.inc(bytes.len() as u64);
    }
    Ok(Report {
        key,
        bytes: len,
        transport: units::transports(&protocols),
    })
}

async fn stop_signal() -> Result<()> {
    StopSignals::listen()?.next().await;
    Ok(())
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = ByteSize(self.bytes as u64);
        writeln!(f, "got {}: {size} over {}", self.key, self.transport)
    }
}
