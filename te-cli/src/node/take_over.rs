//! `kvferry node --take-over`, and making way for one.

use std::{
    env,
    ffi::OsStr,
    future, io,
    net::TcpListener,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{self, UnixDatagram},
        },
    },
};

use anyhow::{Context, Result, ensure};
use store_donor::{Config, Donor, Replacement, Successor};
use tracing::{info, warn};
use transfer_engine::Engine;

use super::Args;
use crate::engine_flags::Running;

/// Takes the running node over.
pub(super) async fn start(args: &Args, config: &Config) -> Result<(Running, Donor)> {
    let mut engine_config = args.engine.config()?;
    let started = async {
        let mut successor = Successor::prepare(engine_config.clone(), &args.master, config).await?;
        let engine = successor.engine().clone();
        check_loopback_port(&engine, args.loopback_port)?;
        let inherited = successor.take_sockets().pop().map(TcpListener::from);
        engine_config.listen = engine.local_addr().into();
        let metrics = args.engine.metrics.serve(inherited, &engine_config).await?;
        super::invite(&engine, args);

        let donor = successor.take_over().await?;
        anyhow::Ok((Running { engine, metrics }, donor))
    };
    started.await.context("cannot take over")
}

/// The engine has inherited the running node's sockets, all or none.
fn check_loopback_port(engine: &Engine, wanted: Option<u16>) -> Result<()> {
    let sockets = engine.peer_sockets()?.into_iter().map(TcpListener::from);
    let addresses = sockets
        .map(|it| it.local_addr())
        .collect::<io::Result<Vec<_>>>()?;
    let is_same = match wanted {
        Some(port) => (addresses.iter()).any(|&it| super::answers_on_loopback(it, port)),
        None => addresses.len() == 1,
    };
    ensure!(
        is_same,
        "the running node has another loopback port; give the same, or restart it to change that"
    );
    Ok(())
}

/// Starts to listen for a successor. The future resolves once one has taken over.
pub(super) fn replaced(donor: &Donor, running: &Running) -> impl Future<Output = ()> + use<> {
    let sockets = running
        .metrics
        .iter()
        .map(|it| it.listener().try_clone().map(Into::into));
    let listener = (sockets.collect::<io::Result<_>>())
        .and_then(|sockets| donor.listen_for_successor(sockets))
        .inspect_err(|error| warn!("no other process can take this node over: {error}"));
    async {
        let Ok(listener) = listener else {
            return future::pending().await;
        };
        let Replacement { process, .. } = listener.accept().await;
        info!(process, "another node has taken over");
        if let Some((socket, process)) = env::var_os("NOTIFY_SOCKET").zip(process)
            && let Err(error) = notify(&socket, &format!("MAINPID={process}"))
        {
            warn!(%error, "cannot tell systemd of the new main process");
        }
    }
}

/// As `sd_notify` does.
fn notify(socket: &OsStr, state: &str) -> io::Result<()> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => net::SocketAddr::from_abstract_name(name),
        None => net::SocketAddr::from_pathname(socket),
    };
    let sent = UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address?);
    sent.map(drop)
}
