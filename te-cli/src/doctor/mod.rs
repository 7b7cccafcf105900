//! `kvferry doctor`.

mod devices;
mod findings;
mod gpus;
mod memory;
mod mooncake;
mod paths;
mod peer;
mod port;
mod report;
mod services;
mod topology;

use std::time::Duration;

use anyhow::{Result, ensure};
use transfer_engine::{Engine, EngineConfig, metadata::Location};

use self::{
    devices::Devices,
    findings::Findings,
    gpus::Gpus,
    memory::Memory,
    mooncake::MooncakeNames,
    peer::PeerCheck,
    report::Report,
    services::{Master, Metadata},
    topology::HostTopology,
};
use crate::{
    child::Launcher, ephemeral_engine::EphemeralEngineFlags, exit::Exit, gflags, output, units,
};

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
pub(crate) struct Args {
    /// A node to try every path to: its name, which with P2PHANDSHAKE is its HOST:PORT
    peer: Option<String>,
    /// A master to ask: HOST:PORT, or the etcd:// or redis:// URL where masters are elected
    #[arg(long, value_name = "ADDRESS")]
    master: Option<String>,
    /// How long to wait for each answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::seconds)]
    timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EphemeralEngineFlags,
}

pub(crate) async fn run(args: Args, launcher: &Launcher) -> Result<()> {
    ensure!(
        !args.timeout.is_zero(),
        Exit::Usage.because("--timeout must be above zero")
    );
    let (mut config, _metrics) = args.engine.prepare().await?;
    (config.timeout, config.directory.timeout) = (args.timeout, args.timeout);

    let report = examine(&args, config, launcher).await;
    output::report(&report, args.json)?;
    ensure!(
        !report.findings.has_problem(),
        Exit::Unhealthy.because("there is a problem; the findings say what to do")
    );
    Ok(())
}

async fn examine(args: &Args, mut config: EngineConfig, launcher: &Launcher) -> Report {
    let mut findings = Findings::default();
    #[cfg(feature = "rdma")]
    let host = config.rdma.topology();
    #[cfg(not(feature = "rdma"))]
    let host = transport_core::Topology::discover();
    let mut rdma = Devices::examine(&config, &host, &mut findings);
    let nics = rdma.selected();
    let memory = Memory::examine(nics.len(), &mut findings);
    rdma.set_page_bytes(memory.lent_page_bytes);
    let topology = HostTopology::examine(&config, host, &nics, &mut findings);
    let gpus = Gpus::examine(&mut findings);
    let metadata = Metadata::examine(&config, &mut findings).await;
    let mooncake = MooncakeNames::examine(launcher, &mut findings).await;
    let mut report = Report {
        rdma,
        memory,
        topology,
        gpus,
        metadata,
        mooncake,
        transports: Vec::new(),
        master: None,
        peer: None,
        findings,
    };

    let findings = &mut report.findings;
    let can_find_peers = report.metadata.as_ref().is_none_or(|store| store.answers);
    if !can_find_peers {
        config.metadata = Location::default();
    }
    let engine = match Engine::start(config.clone()).await {
        Ok(engine) => engine,
        Err(error) => {
            findings.problem(
                format!("a node cannot start with these settings: {error}"),
                "Correct that and run again: no master or peer was tried.",
            );
            return report;
        }
    };
    let protocols = engine.protocols();
    report.transports = protocols.iter().map(|it| it.as_str()).collect();
    if let Some(address) = &args.master {
        report.master = Master::examine(&engine, address, args.timeout, findings).await;
    }
    engine.shutdown().await;

    match &args.peer {
        Some(name) if can_find_peers => {
            report.peer = Some(PeerCheck::examine(&config, &protocols, name, findings).await);
        }
        Some(name) => findings.note(
            format!("{name} was not tried, since its name is in the metadata store"),
            "Run again once the store answers.",
        ),
        None => {}
    }
    report
}
