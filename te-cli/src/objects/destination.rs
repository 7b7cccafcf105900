//! Where `get` puts a value.

use std::{
    fs::File,
    io::{self, Write},
    ops::ControlFlow,
    path::{self, Path},
};

use anyhow::Result;

use super::is_dash;
use crate::{draft::Draft, output};

#[derive(Debug)]
pub(super) enum Destination {
    Stdout,
    /// A device or a named pipe, which must not be replaced.
    Special(File),
    Regular(Draft),
}

impl Destination {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        if is_dash(path) {
            return Ok(Self::Stdout);
        }
        // This changes nothing, and refuses a folder or a file that may not be written.
        let existing = match File::options().write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Draft::beside(path::absolute(path)?, None).map(Self::Regular);
            }
            opened => opened?,
        };
        let metadata = existing.metadata()?;
        match metadata.is_file() {
            true => {
                Draft::beside(path.canonicalize()?, Some(metadata.permissions())).map(Self::Regular)
            }
            false => Ok(Self::Special(existing)),
        }
    }

    /// Whether there is something to clear up if the command is stopped.
    pub(super) fn has_draft(&self) -> bool {
        matches!(self, Self::Regular(_))
    }

    /// Breaks if nobody reads any more.
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<ControlFlow<()>> {
        match self {
            Self::Stdout => return output::stream(bytes),
            Self::Special(file) => file.write_all(bytes)?,
            Self::Regular(draft) => draft.write_all(bytes)?,
        }
        Ok(ControlFlow::Continue(()))
    }

    pub(super) fn finish(self) -> io::Result<()> {
        match self {
            Self::Regular(draft) => draft.finish(),
            Self::Stdout | Self::Special(_) => Ok(()),
        }
    }
}
