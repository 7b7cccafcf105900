//! `kvferry put`.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use serde::Serialize;
use store_client::{Buffers, Client, PutOptions, Stored};
use tracing::warn;
use transfer_engine::{Access, Buffer};

use super::{BYTES_BAR, StoreFlags, classify, is_dash, key::Key, progress};
use crate::{exit::Exit, gflags, output, units};

/// The least and the most by which the memory for an input grows.
const GROWTH: (usize, usize) = (64 << 10, 64 << 20);

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// The key, in which \\ is a backslash and \xNN is any byte
    #[arg(value_parser = Key::parser())]
    key: Key,
    /// The file to store, or - for standard input
    file: PathBuf,
    /// Overwrite the value that the key has
    #[arg(long)]
    replace: bool,
    /// How many copies to make, each on another node
    #[arg(long, value_name = "N", default_value_t = 1)]
    replicas: u32,
    /// Refuse a longer input, since all of it is held in memory
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = units::size)]
    max_size: usize,
    #[command(flatten)]
    store: StoreFlags,
}

#[derive(Debug, Serialize)]
struct Report<'a> {
    key: &'a Key,
    bytes: usize,
    stored: bool,
    replicas: u32,
    transport: Option<&'static str>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (key, file) = (&args.key, &args.file);
    let input = open(file).with_context(|| format!("cannot open {file:?}"))?;
    let work = async |client: &Client| {
        let value = read(input, args.max_size).with_context(|| format!("cannot read {file:?}"))?;
        (put(client, &args, value).await).with_context(|| format!("cannot put `{key}`"))
    };
    let report = args.store.with_client(work).await?;
    output::report(&report, args.store.json)?;
    ensure!(
        report.stored,
        Exit::Kept.because(format!(
            "`{key}` has a value already, which stays; --replace overwrites it"
        ))
    );
    Ok(())
}

async fn put<'a>(client: &Client, args: &'a Args, value: Buffers) -> Result<Report<'a>> {
    let mut report = Report {
        key: &args.key,
        bytes: value.total_len(),
        stored: false,
        replicas: 0,
        transport: None,
    };
    let _spinner = progress("{spinner} storing {total_bytes}", Some(report.bytes as u64))?;
    let regions: Vec<_> = value.iter().map(|piece| piece.region().clone()).collect();
    client.engine().register(&regions).await?;

    let options = PutOptions::default()
        .replace(args.replace)
        .replicas(args.replicas);
    let mut outcomes = client.batch_put(&[&args.key], [value], &options).await;
    if let Stored::Written {
        protocol, replicas, ..
    } = outcomes.remove(0).result.map_err(classify)?
    {
        (report.stored, report.replicas) = (true, replicas);
        report.transport = Some(protocol.as_str());
        if replicas < args.replicas {
            warn!(
                "made {replicas} of {} copies; each needs a node with room",
                args.replicas
            );
        }
    }
    Ok(report)
}

fn open(path: &Path) -> io::Result<File> {
    match is_dash(path) {
        true => Ok(io::stdin().as_fd().try_clone_to_owned()?.into()),
        false => File::open(path),
    }
}

/// All of `input`. Its stated length is only a hint: pipes and the files of `/proc` have none.
fn read(mut input: File, limit: usize) -> Result<Buffers> {
    let check = |len: u64| {
        let limit = ByteSize(limit as u64);
        ensure!(len <= limit.0, "it has more than {limit}; raise --max-size");
        Ok(())
    };
    let stated = input.metadata()?.len();
    check(stated)?;
    let bar = match stated {
        0 => progress("{spinner} read {bytes}", None)?,
        _ => progress(BYTES_BAR, Some(stated))?,
    };

    let (mut pieces, mut len) = (Vec::new(), 0_usize);
    loop {
        // One byte more than is stated, so that a file's end is met in its last piece.
        let expected = (stated as usize).checked_sub(len).filter(|_| stated > 0);
        let room = expected
            .map_or(len, |rest| rest + 1)
            .clamp(GROWTH.0, GROWTH.1);
        let mut piece = Buffer::allocate(room, Access::Local)?;
        let bytes = piece
            .bytes_mut()
            .expect("local host memory can be borrowed");
        let filled = fill(bytes, &mut input, &bar)?;
        len += filled;
        check(len as u64)?;
        pieces.extend((filled > 0).then(|| piece.split_to(filled)));
        if filled < room {
            ensure!(len > 0, "it is empty, and a value has at least one byte");
            return Ok(pieces.into());
        }
    }
}

/// Reads until `target` is full or `input` ends, and returns how many bytes came.
fn fill(mut target: &mut [u8], input: &mut File, bar: &ProgressBar) -> io::Result<usize> {
    let mut source = bar.wrap_read(input).take(target.len() as u64);
    Ok(io::copy(&mut source, &mut target)? as usize)
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, size) = (self.key, ByteSize(self.bytes as u64));
        match (self.transport, self.replicas) {
            (None, _) => Ok(()),
            (Some(transport), 1) => writeln!(f, "stored {key}: {size} over {transport}"),
            (Some(transport), n) => {
                writeln!(f, "stored {key}: {size} over {transport}, {n} copies")
            }
        }
    }
}
