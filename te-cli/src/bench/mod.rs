//! `kvferry bench`.

mod args;
mod report;
mod submitter;

use std::{thread, time::Instant};

use anyhow::{Context, Result, ensure};
use tracing::info;
use transfer_engine::{Access, Buffer, Engine, Operation, Peer};

pub(crate) use self::args::Args;
use self::{
    args::Mode,
    report::Report,
    submitter::{Submitter, Tally},
};
use crate::{child::Child, pattern, service};

/// What Mooncake fills its buffers with.
const FILL: u8 = 0xCC;

pub(crate) async fn run(args: Args) -> Result<()> {
    args.check()?;
    let running = args.engine.start().await?;
    let engine = &running.engine;
    let result = match (args.mode, &args.segment_id) {
        (Mode::Target, _) => serve(&args, engine).await,
        (Mode::Initiator, Some(target)) => measure(&args, engine, target).await,
        (Mode::Initiator, None) => measure_own_target(&args, engine).await,
    };
    engine.shutdown().await;
    result
}

async fn serve(args: &Args, engine: &Engine) -> Result<()> {
    let len = args.buffer_size.unwrap_or(1 << 30).max(args.span()?);
    let _buffer = allocate(args, engine, len, Access::ReadWrite).await?;
    service::serve_until_stopped(engine.address()).await
}

async fn measure_own_target(args: &Args, engine: &Engine) -> Result<()> {
    let mut command = Child::command("bench")?;
    command.args(args.for_own_target()?);
    args.engine.pass_on(engine, &mut command);
    let target = Child::start("target", command).await?;
    info!(
        "no --segment_id given, so started a target of our own at {}",
        target.address
    );
    let result = measure(args, engine, &target.address).await;
    target.stop().await;
    result
}

async fn measure(args: &Args, engine: &Engine, target: &str) -> Result<()> {
    let peer = engine
        .open(target)
        .await
        .with_context(|| format!("cannot open {target:?}"))?;
    let local = allocate(args, engine, args.span()?, Access::Local).await?;
    let mut submitters = deal(args, &peer, local)?;
    let operation = args.operation.into();

    let (tally, elapsed) = tokio::task::block_in_place(|| -> Result<_> {
        // Either way it is the timed transfers' own bytes that are compared.
        if args.verify {
            in_parallel(&mut submitters, |submitter| match operation {
                Operation::Read => submitter.fill().and_then(|()| submitter.send_and_forget()),
                Operation::Write => submitter.fill(),
            })?;
        }
        let started = Instant::now();
        let tallies = in_parallel(&mut submitters, |submitter| {
            submitter.repeat(operation, started, args.duration)
        })?;
        let elapsed = started.elapsed();
        if args.verify {
            in_parallel(&mut submitters, |submitter| match operation {
                Operation::Read => submitter.check(),
                Operation::Write => submitter.fetch().and_then(|()| submitter.check()),
            })?;
        }
        Ok((Tally::sum(tallies), elapsed))
    })?;
    Report::new(args, &tally, elapsed).print(args)
}

async fn allocate(args: &Args, engine: &Engine, len: usize, access: Access) -> Result<Buffer> {
    let mut buffer = engine.allocate(len, access).await?;
    if args.init_mem {
        // Untouched pages all read as one cached page of zeroes, which would flatter the figures.
        pattern::flood(&mut buffer, FILL)?;
    }
    Ok(buffer)
}

/// Mooncake's pattern: request `i` of thread `t` is block `i * threads + t` on both sides.
fn deal(args: &Args, peer: &Peer, local: Buffer) -> Result<Vec<Submitter>> {
    let descriptor = peer.descriptor();
    let remote = descriptor
        .buffers
        .first()
        .context("the target offers no memory yet")?;
    ensure!(
        remote.length >= local.len() as u64,
        "the target's buffer has {} bytes, and this run needs {}; start it with --buffer_size={1}",
        remote.length,
        local.len(),
    );
    let seed = fastrand::u64(..);
    let mut submitters: Vec<_> = (0..args.threads)
        .map(|_| Submitter::new(peer.clone(), seed))
        .collect();
    for (index, block) in local.into_chunks(args.block_size).enumerate() {
        let offset = (index * args.block_size) as u64;
        submitters[index % usize::from(args.threads)].add(block, remote.addr + offset);
    }
    Ok(submitters)
}

fn in_parallel<T: Send>(
    submitters: &mut [Submitter],
    work: impl Fn(&mut Submitter) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let threads: Vec<_> = submitters
            .iter_mut()
            .map(|submitter| scope.spawn(|| work(submitter)))
            .collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}
