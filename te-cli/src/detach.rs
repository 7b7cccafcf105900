//! `--detach`: a command starts itself again as an orphan, and returns once that serves.
//!
//! A go-between starts the orphan and ends at once. systemd lets a main process stop in peace only
//! if that was its own child by the time that it was named.

use std::{
    env, fmt,
    io::{self, Write},
    ops::ControlFlow,
    process::Stdio,
};

use anyhow::{Context, Result};

use crate::child::{Launcher, await_ready, parent_gone};

const ROLE_VARIABLE: &str = "KVFERRY_DETACH_ROLE";
const GO_BETWEEN: &str = "go-between";
const ORPHAN: &str = "orphan";

/// Does this process's part. Only the orphan is to continue.
pub(crate) async fn advance(launcher: &Launcher) -> Result<ControlFlow<()>> {
    let mut command = launcher.again()?;
    match env::var(ROLE_VARIABLE).as_deref() {
        Ok(ORPHAN) => {
            parent_gone().await;
            return Ok(ControlFlow::Continue(()));
        }
        Ok(GO_BETWEEN) => {
            let orphan = command.env(ROLE_VARIABLE, ORPHAN).spawn();
            orphan.context("cannot start the node")?;
        }
        _ => {
            command.env(ROLE_VARIABLE, GO_BETWEEN);
            let go_between = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let mut go_between = go_between.context("cannot start the node")?;
            // The orphan has both pipes, and waits for this one to close.
            let stdin = go_between.stdin.take();
            go_between.wait().await?;
            drop(stdin);
            await_ready("node", &mut go_between).await?;
        }
    }
    Ok(ControlFlow::Break(()))
}

/// Has an orphan say that it is ready. The command that waits for that may have been ended.
pub(crate) fn tell_starter(line: fmt::Arguments<'_>) {
    if env::var(ROLE_VARIABLE).as_deref() == Ok(ORPHAN) {
        let _ = writeln!(io::stdout(), "{line}");
    }
}
