//! The certificates with which redis and etcd are reached.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use percent_encoding::percent_decode_str;

/// Several times a system's whole bundle of authorities.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The PEM files that a connection string names. Each new connection reads them, so a renewed
/// certificate needs no restart.
#[derive(Clone, Default)]
pub(crate) struct TlsFiles {
    /// Replaces the system's authorities.
    cacert: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
}

/// What [`TlsFiles`] hold.
pub(super) struct Pems {
    pub(super) cacert: Option<String>,
    /// The client's certificate chain, and its key.
    pub(super) identity: Option<(String, String)>,
}

impl TlsFiles {
    /// Reads `cacert=FILE&cert=FILE&key=FILE`. Errors quote nothing: it may be half a password.
    pub(crate) fn parse(query: &str) -> Result<Self, &'static str> {
        const FORM: &str = "after a ? come cacert=FILE, cert=FILE and key=FILE, each at most once \
                            and joined by &, with any of ? @ & % in a password or a path \
                            percent-encoded";
        let mut files = Self::default();
        for parameter in query.split('&') {
            let (name, path) = parameter.split_once('=').ok_or(FORM)?;
            let file = match name.to_ascii_lowercase().as_str() {
                "cacert" => &mut files.cacert,
                "cert" => &mut files.cert,
                "key" => &mut files.key,
                _ => return Err(FORM),
            };
            if file.is_some() || path.contains(['?', '@']) {
                return Err(FORM);
            }
            let path = percent_decode_str(path).decode_utf8().or(Err(FORM))?;
            // A node passes its master's address on to processes in other folders.
            if file.insert(path.as_ref().into()).is_relative() {
                return Err("cacert, cert and key must be absolute paths");
            }
        }
        match files.cert.is_some() == files.key.is_some() {
            true => Ok(files),
            false => Err("a client certificate needs both cert=FILE and key=FILE"),
        }
    }

    pub(super) async fn read(&self) -> io::Result<Pems> {
        let Self { cacert, cert, key } = self.clone();
        let read_all = move || {
            let cacert = cacert.map(|path| read_pem(&path, "CERTIFICATE"));
            let cert = cert.map(|path| read_pem(&path, "CERTIFICATE"));
            let key = key.map(|path| read_pem(&path, "PRIVATE KEY"));
            Ok(Pems {
                cacert: cacert.transpose()?,
                identity: cert.transpose()?.zip(key.transpose()?),
            })
        };
        tokio::task::spawn_blocking(read_all).await?
    }
}

/// Whether `cause` says that one end turned the other down. Only rustls's words tell, since both
/// clients pass some of its errors on as text.
pub(super) fn is_rejection(cause: &str) -> bool {
    let signs = [
        "invalid peer certificate",
        "peer is incompatible",
        "received corrupt message",
        "received fatal alert",
    ];
    // That alert tells of the server's own trouble, which may pass.
    signs.iter().any(|sign| cause.contains(sign)) && !cause.contains("alert: InternalError")
}

/// The text of a file that has a section of this `kind`.
fn read_pem(path: &Path, kind: &str) -> io::Result<String> {
    let read = || {
        // A pipe would be empty the second time, or never open.
        let about = path.metadata()?;
        if !about.is_file() || about.len() > MAX_FILE_BYTES {
            return Err(io::Error::other("it is not a plain file of up to 1 MiB"));
        }
        let mut bytes = Vec::new();
        (File::open(path)?.take(MAX_FILE_BYTES)).read_to_end(&mut bytes)?;
        // Files that were joined keep their byte order marks.
        let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
        let is_encrypted = kind == "PRIVATE KEY" && text.contains("ENCRYPTED");
        match text.contains(&format!("{kind}-----")) && !is_encrypted {
            true => Ok(text),
            false => Err(io::Error::other(format!(
                "it has no unencrypted {kind} in PEM"
            ))),
        }
    };
    read().map_err(|error| io::Error::other(format!("cannot use {path:?}: {error}")))
}

#[cfg(all(test, feature = "tls"))]
mod tests {
    use rustls::{AlertDescription, Error};

    use super::*;

    #[test]
    fn a_servers_own_trouble_is_no_rejection() {
        let rejects = |alert| is_rejection(&Error::AlertReceived(alert).to_string());
        assert!(rejects(AlertDescription::BadCertificate));
        assert!(!rejects(AlertDescription::InternalError));
    }
}
