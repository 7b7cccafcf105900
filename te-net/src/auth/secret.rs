use std::{
    env, fmt,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use subtle::ConstantTimeEq;

/// Whoever records a handshake can try guesses at leisure, so a short secret is none.
const MIN_LEN: usize = 16;
const MAX_LEN: usize = 1024;
const MAX_FILE_LEN: u64 = 4096;

const VARIABLE: &str = "KVFERRY_SECRET";
const FILE_VARIABLE: &str = "KVFERRY_SECRET_FILE";

/// The text that all members of a cluster share. `Debug` does not show it.
#[derive(Clone)]
pub struct Secret(Arc<str>);

/// Why there is no [`Secret`]. It never quotes one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SecretError {
    /// The text is too short, too long, or not one line.
    #[error(
        "a cluster secret is one line of {MIN_LEN} to {MAX_LEN} bytes; \
         make one with `head -c 32 /dev/urandom | base64`"
    )]
    Unfit,

    /// The file cannot be read as text. Its path is not quoted either, since a slip puts the secret there.
    #[error("cannot read the cluster secret from its file: {0}")]
    File(io::Error),

    /// Both variables are set.
    #[error("both {VARIABLE} and {FILE_VARIABLE} are set; unset one")]
    Ambiguous,
}

impl Secret {
    /// A byte order mark, and white space at either end, are no part of it.
    pub fn new(text: &str) -> Result<Self, SecretError> {
        let text = text.trim_start_matches('\u{feff}').trim();
        match (MIN_LEN..=MAX_LEN).contains(&text.len()) && !text.contains(char::is_control) {
            true => Ok(Self(text.into())),
            false => Err(SecretError::Unfit),
        }
    }

    /// Reads a file of UTF-8.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, SecretError> {
        let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_LEN)));
        Self::new(&text.map_err(SecretError::File)?)
    }

    /// The secret in `KVFERRY_SECRET`, or in the file that `KVFERRY_SECRET_FILE` names.
    ///
    /// A variable that is set and empty is an error, lest a slip in a script open the cluster.
    pub fn from_env() -> Result<Option<Self>, SecretError> {
        match (env::var_os(VARIABLE), env::var_os(FILE_VARIABLE)) {
            (None, None) => Ok(None),
            (Some(text), None) => Self::new(text.to_str().ok_or(SecretError::Unfit)?).map(Some),
            (None, Some(path)) => Self::from_file(path).map(Some),
            (Some(_), Some(_)) => Err(SecretError::Ambiguous),
        }
    }

    pub(crate) fn text(&self) -> &str {
        &self.0
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_bytes().ct_eq(other.0.as_bytes()).into()
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "Sixteen bytes or more";

    fn saved_as(bytes: impl AsRef<[u8]>) -> Result<Secret, SecretError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Secret::from_file(&file)
    }

    #[test]
    fn a_file_gives_the_same_secret_however_it_was_saved() {
        for text in [format!("{TEXT}\n"), format!("\u{feff}\r\n {TEXT} \r\n\r\n")] {
            assert_eq!(saved_as(text).unwrap(), Secret::new(TEXT).unwrap());
        }
        assert_ne!(
            saved_as(TEXT.to_lowercase()).unwrap(),
            saved_as(TEXT).unwrap()
        );
    }

    #[test]
    fn what_is_no_secret_is_refused_and_never_quoted() {
        for text in [
            String::new(),
            "Six".into(),
            format!("{TEXT}\n{TEXT}"),
            TEXT.repeat(999),
        ] {
            let error = saved_as(text).unwrap_err();
            assert!(matches!(error, SecretError::Unfit) && !error.to_string().contains("Six"));
        }
        let error = saved_as(b"\xff\xfeS\0").unwrap_err();
        assert!(error.to_string().contains("UTF-8"), "{error}");
        assert!(!format!("{:?}", saved_as(TEXT).unwrap()).contains("Six"));
    }
}
