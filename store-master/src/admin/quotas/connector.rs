//! Where the policy is stored.

use std::{
    fmt,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use metadata::Register;
use tempfile::NamedTempFile;
use tokio::{task::spawn_blocking, time::sleep};

use super::format;
use crate::{
    Quotas,
    admin::error::{Error, PolicyError},
};

/// Nothing announces a change to a file that hosts share.
const FILE_POLL: Duration = Duration::from_millis(250);
/// How long a file must stay the same. Part of one that is being written can pass for a policy.
const FILE_SETTLING: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub(super) enum Connector {
    File(PathBuf),
    Etcd(Register),
}

/// What a connector holds. Only etcd may hold nothing.
pub(super) type Stored = Option<Vec<u8>>;

impl Connector {
    /// `seen` is believed at once, and any other file only when it has settled.
    pub(super) async fn read(&self, seen: &Stored) -> Result<Stored, Error> {
        match self {
            Self::File(path) => (read_settled(path, seen).await).map_err(|it| self.unusable(it)),
            Self::Etcd(register) => register.read().await.map_err(|it| self.unusable(it)),
        }
    }

    pub(super) fn parse(&self, stored: &Stored) -> Result<Quotas, Error> {
        let quotas = stored.as_deref().map_or(Ok(Quotas::new()), format::parse);
        quotas.map_err(|it| self.unusable(it))
    }

    /// Returns false if etcd no longer holds `seen`.
    pub(super) async fn replace(&self, seen: &Stored, text: &[u8]) -> Result<bool, PolicyError> {
        match self {
            Self::File(path) => {
                let (path, text) = (path.clone(), text.to_owned());
                let replaced = spawn_blocking(move || replace_file(&path, &text)).await;
                replaced.map_err(io::Error::from)??;
                Ok(true)
            }
            Self::Etcd(register) => Ok(register.replace(seen.as_deref(), text).await?),
        }
    }

    /// Returns when it may hold something other than `seen`.
    pub(super) async fn wait_for_change(&self, seen: &Stored) -> Result<(), Error> {
        let Self::Etcd(register) = self else {
            sleep(FILE_POLL).await;
            return Ok(());
        };
        (register.changed(seen.as_deref()).await).map_err(|it| self.unusable(it))
    }

    fn unusable(&self, cause: impl Into<PolicyError>) -> Error {
        let (place, cause) = (self.to_string(), cause.into());
        Error::Policy { place, cause }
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

async fn read_settled(path: &Path, seen: &Stored) -> io::Result<Stored> {
    let mut found = read_file(path.to_owned()).await?;
    while found != *seen {
        sleep(FILE_SETTLING).await;
        match read_file(path.to_owned()).await? {
            again if again == found => break,
            again => found = again,
        }
    }
    Ok(found)
}

/// Of a file that is too long, just enough for the parser to say so.
async fn read_file(path: PathBuf) -> io::Result<Stored> {
    let read = move || {
        // A pipe would be empty the second time, or never open.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        (file.take(format::MAX_BYTES as u64 + 1)).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    };
    spawn_blocking(read).await?
}

/// Whole or not at all.
fn replace_file(path: &Path, text: &[u8]) -> io::Result<()> {
    // A link is followed, lest it be replaced.
    let path = path.canonicalize()?;
    let folder = path.parent().unwrap_or(&path);
    let mut file = NamedTempFile::with_prefix_in(".kvferry-", folder)?;
    (file.as_file()).set_permissions(path.metadata()?.permissions())?;
    file.write_all(text)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(folder)?.sync_all()
}
