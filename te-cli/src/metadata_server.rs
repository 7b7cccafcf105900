//! `kvferry metadata-server`.

use anyhow::{Context, Result};
use metadata::{HttpServer, HttpServerLimits, Secret};

use crate::{secret_flag::SecretFlag, service};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    #[command(flatten)]
    secret: SecretFlag,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let server = bind(&args.host, args.port, args.secret.read()?).await?;
    service::serve_until_stopped(server.local_addr()).await?;
    server.shutdown().await;
    Ok(())
}

pub(crate) async fn bind(host: &str, port: u16, secret: Option<Secret>) -> Result<HttpServer> {
    let server =
        HttpServer::bind_with_secret((host, port), HttpServerLimits::default(), secret).await;
    server.with_context(|| format!("cannot serve metadata on port {port} of {host}"))
}
