//! `kvferry status`.

pub(crate) mod json;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::json;
use store_client::{Client, Config, Report};
use store_master::{MasterAddress, admin::Summary};
use te_net::text::one_line;
use tokio::time::{sleep, timeout};
use transfer_engine::Engine;

use crate::{
    ephemeral_engine::EphemeralEngineFlags, exit::Exit, gflags, output, service::StopSignals, units,
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const NO_DONOR: &str = "no donor lends memory, so nothing can be stored; start a `kvferry node`";
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
#[command(mut_args = gflags::boolean)]
#[command(after_help = "Exits with 1 if no master answers, and with 3 if no donor lends memory.")]
pub(crate) struct Args {
    /// The master to ask: HOST:PORT, or the etcd:// or redis:// URL where masters are elected
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:50051")]
    master: String,
    /// Report again and again until stopped, through outages of the master too
    #[arg(long)]
    watch: bool,
    /// The pause between the reports of --watch, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    #[arg(requires = "watch")]
    interval: Duration,
    /// How long to wait for the master, in seconds or with a unit
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = units::seconds)]
    timeout: Duration,
    /// Print each report as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EphemeralEngineFlags,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (config, _metrics) = args.engine.prepare().await?;
    let engine = Engine::start(config).await?;
    let shown = args.show(engine.clone()).await;
    engine.shutdown().await;
    shown
}

impl Args {
    async fn show(&self, engine: Engine) -> Result<()> {
        let mut config = Config::default();
        config.timeout = self.timeout;
        let client = Client::connect(engine, &self.master, config).await?;
        let address = self.master.parse()?;
        if self.watch {
            let mut signals = StopSignals::listen()?;
            return tokio::select! {
                failed = self.watch(&client, &address) => failed,
                () = signals.next() => Ok(()),
            };
        }
        let (master, report) = self.ask(&client, &address).await?;
        let _ = output::stream(self.format(&master, &report)?.as_bytes())?;
        ensure!(!report.donors.is_empty(), Exit::Absent.because(NO_DONOR));
        Ok(())
    }

    async fn watch(&self, client: &Client, address: &MasterAddress) -> Result<()> {
        let (before, after) = match (self.json, io::stdout().is_terminal()) {
            (true, _) => ("", ""),
            (false, true) => (CLEAR_SCREEN, ""),
            (false, false) => ("", "\n"),
        };
        loop {
            let shown = match self.ask(client, address).await {
                Ok((master, report)) => self.format(&master, &report)?,
                Err(error) if self.json => output::json_line(&json!({"error": error.to_string()}))?,
                Err(error) => format!("error: {}\n", one_line(&error.to_string())),
            };
            if output::stream([before, &shown, after].concat().as_bytes())?.is_break() {
                return Ok(());
            }
            sleep(self.interval).await;
        }
    }

    /// The leader's address, and its report less this command's own engine.
    async fn ask(&self, client: &Client, address: &MasterAddress) -> Result<(String, Report)> {
        let mut report = client.report().await?;
        report
            .clients
            .retain(|it| it.name != client.engine().name());
        // The leader may outlast the store that elected it.
        let leader = timeout(self.timeout, address.resolve()).await;
        let leader = leader.ok().and_then(Result::ok);
        Ok((leader.unwrap_or_else(|| address.to_string()), report))
    }

    fn format(&self, master: &str, report: &Report) -> Result<String> {
        match self.json {
            true => output::json_line(&json::report(master, report)),
            false => Ok(Summary::new(master, report).to_string()),
        }
    }
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = Some(units::seconds(text)?).filter(|&it| it >= MIN_INTERVAL);
    interval.ok_or_else(|| format!("give at least {MIN_INTERVAL:?}"))
}
