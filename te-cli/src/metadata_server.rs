//! `kvferry metadata-server`.

use std::{env, error::Error, num::NonZeroUsize, str::FromStr};

use anyhow::{Context, Result};
use metadata::{Admission, HttpServer, HttpServerLimits};

use crate::{admission_flags::AdmissionFlags, service};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    #[command(flatten)]
    admission: AdmissionFlags,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let server = bind(&args.host, args.port, args.admission.read()?).await?;
    service::serve_until_stopped(server.local_addr()).await?;
    server.shutdown().await;
    Ok(())
}

/// It obeys the variables of Mooncake's server.
pub(crate) async fn bind(host: &str, port: u16, admission: Admission) -> Result<HttpServer> {
    let mut limits = HttpServerLimits::default();
    for (name, limit) in [
        ("MC_METADATA_MAX_BODY_BYTES", &mut limits.value_bytes),
        ("MC_METADATA_MAX_KEYS", &mut limits.keys),
        ("MC_METADATA_MAX_TOTAL_BYTES", &mut limits.total_bytes),
    ] {
        *limit = variable::<NonZeroUsize>(name)?.map_or(*limit, NonZeroUsize::get);
    }
    let token = variable("MC_METADATA_HTTP_TOKEN")?;
    let server = HttpServer::bind_with((host, port), limits, admission, token).await;
    server.with_context(|| format!("cannot serve metadata on port {port} of {host}"))
}

fn variable<T: FromStr<Err: Error + Send + Sync + 'static>>(name: &str) -> Result<Option<T>> {
    let value = env::var_os(name).unwrap_or_default();
    let text = value.to_string_lossy();
    let text = Some(text.trim()).filter(|it| !it.is_empty());
    (text.map(str::parse).transpose()).with_context(|| format!("{name} has a wrong value"))
}
