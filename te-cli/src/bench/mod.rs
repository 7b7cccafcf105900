//! `kvferry bench`.

mod args;
mod buffers;
mod report;
mod submitter;

use std::{thread, time::Instant};

use anyhow::{Context, Result, ensure};
use tracing::info;
use transfer_engine::{Access, Buffer, Engine, Operation, Peer};
use transport_core::Topology;

pub(crate) use self::args::Args;
use self::{args::Mode, report::Report, submitter::Submitter};
use crate::{
    child::{Child, Launcher},
    output, service,
};

pub(crate) async fn run(args: Args, launcher: &Launcher) -> Result<()> {
    let running = args.engine.start(None).await?;
    let engine = &running.engine;
    let result = match (args.mode, &args.segment_id) {
        (Mode::Target, _) => serve(&args, engine).await,
        (Mode::Initiator, Some(target)) => measure(&args, engine, target).await,
        (Mode::Initiator, None) => measure_own_target(&args, engine, launcher).await,
    };
    engine.shutdown().await;
    result
}

async fn serve(args: &Args, engine: &Engine) -> Result<()> {
    let len = args.buffer_size.unwrap_or(1 << 30).max(args.span()?);
    let _buffers = buffers::allocate(args, engine, len, Access::ReadWrite, usize::MAX).await?;
    service::serve_until_stopped(engine.address())
        .await
        .map(drop)
}

async fn measure_own_target(args: &Args, engine: &Engine, launcher: &Launcher) -> Result<()> {
    let mut command = launcher.command("bench")?;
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
    let threads = args.threads.into();
    let local = buffers::allocate(args, engine, args.span()?, Access::Local, threads).await?;
    let mut submitters = deal(args, &peer, local)?;
    let operation = args.operation.into();

    let report = tokio::task::block_in_place(|| -> Result<_> {
        // Either way it is the timed transfers' own bytes that are compared.
        if args.verify {
            in_parallel(&mut submitters, |submitter| match operation {
                Operation::Read => submitter.fill().and_then(|()| submitter.send_and_forget()),
                Operation::Write => submitter.fill(),
            })?;
        }
        let (rails, started) = (engine.rails(), Instant::now());
        let all_stats = in_parallel(&mut submitters, |submitter| {
            submitter.repeat(operation, started, args.duration)
        })?;
        let report = Report::new(args, &all_stats, started.elapsed(), &rails, &engine.rails());
        if args.verify {
            in_parallel(&mut submitters, |submitter| match operation {
                Operation::Read => submitter.check(),
                Operation::Write => submitter.fetch().and_then(|()| submitter.check()),
            })?;
        }
        Ok(report)
    })?;
    eprintln!("{}", report.mooncake_line());
    output::report(&report, args.json)
}

/// Mooncake's pattern: request `i` of thread `t` is block `i * threads + t` on both sides, and the
/// threads go round each side's buffers.
fn deal(args: &Args, peer: &Peer, local: Vec<Buffer>) -> Result<Vec<Submitter>> {
    let (remote, span) = (buffers::offered(&peer.descriptor()), args.span()?);
    let shortest = remote.iter().map(|range| range.end - range.start).min();
    let shortest = shortest.context("the target offers no memory yet")?;
    ensure!(
        shortest >= span as u64,
        "the target's buffer has {shortest} bytes, and this run needs {span}; \
         start it with --buffer_size={span}"
    );

    let (threads, places, seed) = (usize::from(args.threads), local.len(), fastrand::u64(..));
    let for_thread =
        |thread: usize| Submitter::new(peer.clone(), local[thread % places].region(), seed);
    let mut submitters: Vec<_> = (0..threads).map(for_thread).collect();
    for (place, buffer) in local.into_iter().enumerate() {
        for (index, block) in buffer.into_chunks(args.block_size).enumerate() {
            let thread = index % threads;
            if thread % places == place {
                let offset = (index * args.block_size) as u64;
                submitters[thread].add(block, remote[thread % remote.len()].start + offset);
            }
        }
    }
    Ok(submitters)
}

/// Runs each submitter on a thread near its memory.
fn in_parallel<T: Send>(
    submitters: &mut [Submitter],
    work: impl Fn(&mut Submitter) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let topology = Topology::discover();
    let work = |submitter: &mut Submitter| {
        submitter.move_thread_near(&topology)?;
        work(submitter)
    };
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
