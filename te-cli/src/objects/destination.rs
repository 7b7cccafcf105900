//! Where `get` puts a value.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    ops::ControlFlow,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
};

use anyhow::Result;
use tempfile::NamedTempFile;

use super::is_dash;
use crate::output;

#[derive(Debug)]
pub(super) enum Destination {
    Stdout,
    /// A device or a named pipe, which must not be replaced.
    Special(File),
    /// A temporary file beside the path, which takes that place once whole and is deleted otherwise.
    Regular(NamedTempFile, PathBuf),
}

impl Destination {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        if is_dash(path) {
            return Ok(Self::Stdout);
        }
        // This changes nothing, and refuses a folder or a file that may not be written.
        let existing = match File::options().write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Self::beside(path::absolute(path)?, None);
            }
            opened => opened?,
        };
        let metadata = existing.metadata()?;
        match metadata.is_file() {
            true => Self::beside(path.canonicalize()?, Some(metadata.permissions())),
            false => Ok(Self::Special(existing)),
        }
    }

    /// `inherited` are the permissions of the file at `path`, if there is one.
    fn beside(path: PathBuf, inherited: Option<Permissions>) -> io::Result<Self> {
        let mode = inherited.as_ref().map_or(0o666, Permissions::mode);
        let file = tempfile::Builder::new()
            .prefix(".kvferry-")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(path.parent().unwrap_or(&path))?;
        if let Some(permissions) = inherited {
            // The umask is for new files only.
            file.as_file().set_permissions(permissions)?;
        }
        Ok(Self::Regular(file, path))
    }

    /// Whether there is something to clear up if the command is stopped.
    pub(super) fn has_temporary_file(&self) -> bool {
        matches!(self, Self::Regular(..))
    }

    /// Breaks if nobody reads any more.
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<ControlFlow<()>> {
        match self {
            Self::Stdout => return output::stream(bytes),
            Self::Special(file) => file.write_all(bytes)?,
            Self::Regular(file, _) => file.as_file_mut().write_all(bytes)?,
        }
        Ok(ControlFlow::Continue(()))
    }

    pub(super) fn finish(self) -> io::Result<()> {
        if let Self::Regular(file, path) = self {
            file.as_file().sync_all()?;
            file.persist(path)?;
        }
        Ok(())
    }
}
