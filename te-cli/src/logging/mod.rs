//! The log: one line for each event, as text or JSON, at a limited rate.

pub(crate) mod glog;
mod queue;
mod throttle;

use std::{
    env,
    io::{self, IsTerminal},
    sync::LazyLock,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use te_net::text::{one_line, printable_json};
use tracing::{Event, Subscriber, error, warn};
use tracing_subscriber::{
    EnvFilter, Layer, Registry,
    field::MakeExt,
    filter::LevelFilter,
    fmt::{
        self, FmtContext, FormatEvent,
        format::{JsonFields, Writer, debug_fn},
        writer::BoxMakeWriter,
    },
    layer::{Context, SubscriberExt},
    util::SubscriberInitExt,
};

pub use self::queue::LogQueue;
use self::{
    glog::GlogFlags,
    throttle::{Suppressed, Throttle},
};

/// The target of the lines that no filter hides and no limit holds back.
const ALWAYS: &str = "kvferry";
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

static THROTTLE: LazyLock<Throttle> = LazyLock::new(Throttle::default);

// Not a doc comment, which would become the description of every command.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct LogFlags {
    /// DEBUG, INFO, WARNING or ERROR [default: INFO; WARNING for doctor, status, put, get, ls and rm]
    #[arg(long, value_name = "LEVEL", value_parser = parse_level)]
    log_level: Option<LevelFilter>,
    /// Log lines of text, or one JSON object on each line
    #[arg(
        long,
        value_name = "FORMAT",
        ignore_case = true,
        default_value = "text"
    )]
    log_format: Format,
    #[command(flatten)]
    glog: GlogFlags,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl LogFlags {
    /// The level is that of `KVFERRY_LOG`, or else of `--log-level`, glog's flags or `MC_LOG_LEVEL`.
    pub(crate) fn start(&self, program: &str, default: LevelFilter) -> Result<()> {
        let mooncakes = mooncake_level();
        let level =
            (self.log_level.or(self.glog.level())).or(mooncakes.as_ref().ok().copied().flatten());
        let filter = EnvFilter::builder()
            .with_env_var("KVFERRY_LOG")
            .with_default_directive(level.unwrap_or(default).into())
            .from_env_lossy()
            .add_directive(format!("{ALWAYS}=warn").parse()?);
        let files = self.glog.writer(program);
        let (files, opened) = files.map_or_else(|it| (None, Err(it)), |it| (it, Ok(())));
        let is_terminal = files.is_none() && io::stderr().is_terminal();
        let lines = fmt::layer().with_writer(files.unwrap_or(BoxMakeWriter::new(io::stderr)));
        let lines = match self.log_format {
            Format::Json => (lines.json().flatten_event(true))
                .map_event_format(PrintableJson)
                .boxed(),
            Format::Text => {
                let field = debug_fn(|line, field, value| {
                    let value = one_line(&format!("{value:?}"));
                    match field.name() {
                        "message" => line.write_str(&value),
                        name => write!(line, "{name}={value}"),
                    }
                });
                (lines.fmt_fields(field.delimited(" ")))
                    .with_target(false)
                    .with_ansi(is_terminal)
                    .boxed()
            }
        };
        // A program that embeds the command may have a subscriber of its own.
        let subscriber = tracing_subscriber::registry().with(lines).with(RateLimit);
        let _ = subscriber.with(filter).try_init();
        mooncakes.and(opened)
    }

    /// Makes a child process, which shares our standard error, log in the same format.
    pub(crate) fn for_child(&self) -> &'static str {
        match self.log_format {
            Format::Text => "--log-format=text",
            Format::Json => "--log-format=json",
        }
    }

    /// Says why the command failed.
    pub(crate) fn report(&self, failure: &anyhow::Error) {
        match self.log_format {
            Format::Text => eprintln!("error: {}", one_line(&format!("{failure:#}"))),
            Format::Json => error!(target: ALWAYS, "{failure:#}"),
        }
    }
}

/// Runs `work`, and meanwhile and at its end says how many lines were suppressed.
pub(crate) async fn counting_suppressed<T>(work: impl Future<Output = T>) -> T {
    let report = || {
        for Suppressed { site, lines } in THROTTLE.take_suppressed() {
            warn!(target: ALWAYS, site, lines, "{}", Suppressed::MESSAGE);
        }
    };
    let reporter = tokio::spawn(async move {
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            report();
        }
    });
    let result = work.await;
    reporter.abort();
    report();
    result
}

/// Formats as `F` does, and escapes what a terminal would obey but JSON allows.
struct PrintableJson<F>(F);

impl<F: FormatEvent<Registry, JsonFields>> FormatEvent<Registry, JsonFields> for PrintableJson<F> {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let mut line = String::new();
        (self.0).format_event(context, Writer::new(&mut line), event)?;
        writeln!(writer, "{}", printable_json(line.trim_end()))
    }
}

struct RateLimit;

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let site = event.metadata();
        site.target() == ALWAYS || THROTTLE.admits(site, Instant::now())
    }
}

fn mooncake_level() -> Result<Option<LevelFilter>> {
    let variable = env::var("MC_LOG_LEVEL").ok();
    let named =
        |text: String| parse_level(&text).map_err(|why| anyhow!("MC_LOG_LEVEL={text:?}: {why}"));
    (variable.filter(|text| !text.trim().is_empty()))
        .map(named)
        .transpose()
}

/// A level as glog or Python names it.
fn parse_level(text: &str) -> Result<LevelFilter, &'static str> {
    match &*text.trim().to_ascii_uppercase() {
        "TRACE" | "DEBUG" => Ok(LevelFilter::DEBUG),
        "INFO" => Ok(LevelFilter::INFO),
        "WARN" | "WARNING" => Ok(LevelFilter::WARN),
        "ERROR" | "CRITICAL" => Ok(LevelFilter::ERROR),
        _ => Err("the levels are DEBUG, INFO, WARNING and ERROR"),
    }
}
