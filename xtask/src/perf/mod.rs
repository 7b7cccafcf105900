//! `cargo xtask perf`: measures a release build, part by part, and writes a report.
//!
//! Each part runs in a process of its own, `xtask measure`, so that it can be put in a network
//! namespace or in the lab.

mod copies;
mod cpu;
mod disk;
mod engine;
mod figures;
mod gpu;
mod html;
mod idle;
mod nixl;
mod null_device;
mod prefetch;
mod programs;
mod replay;
mod same_host;
mod service;
mod sockets;
mod soft_roce;
mod store;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use self::figures::{Report, Section};
use self::programs::Programs;
use crate::cargo;
use crate::command::CommandExt;
use crate::lab::{self, Lab, isolation};
use crate::packages::{self, Installer};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The parts to measure [default: all that the options allow]
    #[arg(ignore_case = true)]
    parts: Vec<Part>,
    /// Also run these, in turns with kvferry, in a network namespace that has only loopback
    #[arg(
        long,
        ignore_case = true,
        value_delimiter = ',',
        conflicts_with = "protocol"
    )]
    vs: Vec<Rival>,
    /// A FAST '25 trace for the store to replay [default: a generated one]
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The transports of every part but copies, same-host, gpu and disk: tcp, rdma, auto, or a list
    #[arg(long, default_value = "rdma,tcp")]
    protocol: String,
    /// The rounds of which a comparison takes the median [default: 3 with --vs or --lab, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    rounds: Option<u8>,
    /// The folder for report.html and report.json [default: perf, in the target folder]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Also measure RDMA in the lab, which takes some minutes
    #[arg(long)]
    lab: bool,
    #[command(flatten)]
    lab_options: lab::Options,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Rival {
    /// In the parts engine, store and rdma
    Mooncake,
    /// In the part engine
    Nixl,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Part {
    /// Transfers between two processes
    Engine,
    /// The store through Python; needs --vs mooncake
    Store,
    /// The store under a trace
    Replay,
    /// The hit rate by capacity
    Hits,
    /// Gets in flight together
    Prefetch,
    /// A put with three copies against one with one, on donors 1 ms away
    Copies,
    /// Puts and gets through shared memory, against memcpy
    SameHost,
    /// A paged cache on a GPU, against one pinned copy; also leaves a program for other hosts
    Gpu,
    /// Gets from the SSD tier, against direct reads
    Disk,
    /// What an unused store costs
    Idle,
    /// Requests a second, on an RDMA device that does nothing
    NullDevice,
    /// Registering memory; printed, and not in the report
    Registration,
    /// Reads on one RDMA cable; needs --lab
    Rdma,
}

/// All that a measuring process needs to know.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    programs: Programs,
    gpu_check: Option<PathBuf>,
    trace: Option<PathBuf>,
    protocol: String,
    rounds: u8,
}

pub(crate) fn run(args: Args, installer: &Installer) -> Result<()> {
    let parts = args.parts()?;
    if let Some(trace) = &args.trace {
        ensure!(
            trace.is_file(),
            "the trace {} is not a file",
            trace.display()
        );
    }
    let has_rival = !args.vs.is_empty();
    let out = args
        .out
        .map_or_else(|| Ok(cargo::target_dir()?.join("perf")), anyhow::Ok)?;
    let plan = Plan {
        programs: Programs::build(installer, &args.vs)?,
        gpu_check: (parts.contains(&Part::Gpu).then(|| gpu::build(&out))).transpose()?,
        trace: args.trace.as_ref().map(std::path::absolute).transpose()?,
        protocol: if has_rival {
            "tcp".into()
        } else {
            args.protocol
        },
        rounds: (args.rounds).unwrap_or(if has_rival || args.lab { 3 } else { 1 }),
    };
    ensure!(
        !args.lab || plan.programs.rdma.is_some(),
        "--lab needs a build with RDMA"
    );
    let lab_options = match has_rival {
        true => args.lab_options.in_guest(),
        false => args.lab_options,
    };
    if args.lab {
        installer.provide(&[&Lab::new(lab_options).packages(), packages::PERFTEST].concat())?;
    }

    let mut report = Report::of_this_machine()?;
    println!("{}", report.hardware);
    let xtask = env::current_exe()?;
    for part in parts {
        let mut command = match (part, &plan.programs.rdma) {
            (Part::NullDevice | Part::Registration, None) => {
                println!("\n{part}: not measured, since this build has no RDMA.");
                continue;
            }
            (Part::Registration, Some(rdma)) => {
                Command::new(&rdma.registration).run()?;
                if args.lab {
                    lab_options
                        .command(&rdma.registration)?
                        .args(["real", "3"])
                        .run()?;
                }
                continue;
            }
            (Part::Rdma, _) => lab_options.command(&xtask)?,
            _ if has_rival => isolation::on_loopback(&xtask),
            _ => Command::new(&xtask),
        };
        command.args(["measure", &serde_json::to_string(&(part, &plan))?]);
        let (started, stolen) = (Instant::now(), cpu::stolen_seconds()?);
        let measured = command.stderr(Stdio::inherit()).output()?;
        ensure!(
            measured.status.success(),
            "cannot measure `{part}`; see above"
        );
        let mut section: Section = serde_json::from_slice(&measured.stdout)?;
        let stolen = 100.0 * (cpu::stolen_seconds()? - stolen) / started.elapsed().as_secs_f64();
        if stolen >= 1.0 {
            section.method += &format!(" Other guests of the host took {stolen:.0}% of the time.");
        }
        println!("\n{section}");
        report.sections.push(section);
    }

    let write = |name, contents: String| {
        let written = fs::create_dir_all(&out).and_then(|()| fs::write(out.join(name), contents));
        written.with_context(|| format!("cannot write {}", out.join(name).display()))
    };
    write("report.json", serde_json::to_string_pretty(&report)?)?;
    write("report.html", html::page(&report)?)?;
    println!("\nWrote report.html and report.json to {}", out.display());
    Ok(())
}

/// `xtask measure`: prints one part's [`Section`] as JSON.
pub(crate) fn measure(order: &str) -> Result<()> {
    let (part, plan): (Part, Plan) = serde_json::from_str(order)?;
    let section = match part {
        Part::Engine => engine::measure(&plan),
        Part::Store => store::measure(&plan),
        Part::Replay => replay::measure_speed(&plan),
        Part::Hits => replay::measure_hits(&plan),
        Part::Prefetch => prefetch::measure(&plan),
        Part::Copies => copies::measure(&plan),
        Part::SameHost => same_host::measure(&plan),
        Part::Gpu => gpu::measure(&plan.gpu_check.context("its program was not built")?),
        Part::Disk => disk::measure(&plan),
        Part::Idle => idle::measure(&plan),
        Part::NullDevice => null_device::measure(&plan),
        Part::Rdma => soft_roce::measure(&plan),
        Part::Registration => unreachable!("it is a program of its own"),
    };
    println!("{}", serde_json::to_string(&section?)?);
    Ok(())
}

impl Args {
    fn parts(&self) -> Result<Vec<Part>> {
        let lack = |part| match part {
            Part::Store if !self.vs.contains(&Rival::Mooncake) => Some("--vs mooncake"),
            Part::Rdma if !self.lab => Some("--lab"),
            _ => None,
        };
        for &part in &self.parts {
            if let Some(option) = lack(part) {
                anyhow::bail!("`{part}` needs {option}");
            }
        }
        let all = Part::value_variants().iter().copied();
        let is_wanted = |part: &Part| self.parts.is_empty() || self.parts.contains(part);
        Ok(all
            .filter(is_wanted)
            .filter(|&it| lack(it).is_none())
            .collect())
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            self.to_possible_value()
                .expect("no part is hidden")
                .get_name(),
        )
    }
}
