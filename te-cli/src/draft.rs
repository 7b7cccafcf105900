//! Replacing a file whole or not at all.

use std::{
    fs::Permissions,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use tempfile::NamedTempFile;

/// It lies beside its path, takes that place once it is whole, and is deleted otherwise.
#[derive(Debug)]
pub(crate) struct Draft {
    file: NamedTempFile,
    path: PathBuf,
}

impl Draft {
    /// `inherited` are the permissions of the file at `path`, if there is one.
    pub(crate) fn beside(path: PathBuf, inherited: Option<Permissions>) -> io::Result<Self> {
        let mode = inherited.as_ref().map_or(0o666, Permissions::mode);
        let file = tempfile::Builder::new()
            .prefix(".kvferry-")
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(path.parent().unwrap_or(&path))?;
        if let Some(permissions) = inherited {
            // The umask is for new files only.
            file.as_file().set_permissions(permissions)?;
        }
        Ok(Self { file, path })
    }

    pub(crate) fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.as_file_mut().write_all(bytes)
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(self.path)?;
        Ok(())
    }
}
