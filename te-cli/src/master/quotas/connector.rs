//! Where the policy is kept.

use std::{
    fmt,
    fs::File,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use metadata::Register;
use tokio::{task::spawn_blocking, time::sleep};

use crate::{draft::Draft, settings};

/// Nothing announces a change to a file that hosts share.
const FILE_POLL: Duration = Duration::from_millis(250);
/// How long a file must stay the same. Part of one that is being written can pass for a policy.
const FILE_SETTLING: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) enum Connector {
    File(PathBuf),
    Etcd(Register),
}

/// What a connector holds. Only etcd may hold nothing.
pub(super) type Stored = Option<Vec<u8>>;

impl Connector {
    pub(super) fn etcd(members: &str, cluster: &str) -> Result<Self> {
        let cluster = cluster.trim().trim_end_matches('/');
        let key = format!("mooncake-store/{cluster}/tenant_quota_policy");
        let location = format!("etcd://{}", members.trim()).parse()?;
        Ok(Self::Etcd(Register::open(location, key)?))
    }

    /// `seen` is believed at once, and any other file only when it has settled.
    pub(super) async fn read(&self, seen: &Stored) -> Result<Stored> {
        let path = match self {
            Self::File(path) => path,
            Self::Etcd(register) => return Ok(register.read().await?),
        };
        let mut found = read_file(path).await?;
        while found != *seen {
            sleep(FILE_SETTLING).await;
            match read_file(path).await? {
                again if again == found => break,
                again => found = again,
            }
        }
        Ok(found)
    }

    /// Returns false if etcd no longer holds `seen`.
    pub(super) async fn replace(&self, seen: &Stored, text: &str) -> Result<bool> {
        match self {
            Self::File(path) => {
                let (path, text) = (path.clone(), text.to_owned());
                spawn_blocking(move || replace_file(&path, &text)).await??;
                Ok(true)
            }
            Self::Etcd(register) => Ok(register.replace(seen.as_deref(), text.as_bytes()).await?),
        }
    }

    /// Returns when it may hold something other than `seen`.
    pub(super) async fn wait_for_news(&self, seen: &Stored) -> Result<()> {
        match self {
            Self::File(_) => sleep(FILE_POLL).await,
            Self::Etcd(register) => register.changed(seen.as_deref()).await?,
        }
        Ok(())
    }
}

impl fmt::Display for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Etcd(register) => register.fmt(f),
        }
    }
}

async fn read_file(path: &Path) -> Result<Stored> {
    let path = path.to_owned();
    let read = move || {
        // A pipe would be empty the second time, or never open.
        ensure!(path.metadata()?.is_file(), "it is not a plain file");
        Ok(Some(settings::read_text(&path)?.into_bytes()))
    };
    spawn_blocking(read).await?
}

fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    // A link is followed, lest it be replaced.
    let path = path.canonicalize()?;
    let mut draft = Draft::beside(path.clone(), Some(path.metadata()?.permissions()))?;
    draft.write_all(text.as_bytes())?;
    draft.finish()?;
    File::open(path.parent().unwrap_or(&path))?.sync_all()
}
