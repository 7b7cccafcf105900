//! Keys are any bytes, and a command line, a terminal and JSON hold only some.

use std::{ffi::OsString, fmt, os::unix::ffi::OsStrExt};

use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::{Serialize, Serializer};
use te_net::text::escaped;

/// Read as it is [shown](escaped), so that whatever `ls` prints names its key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) Vec<u8>);

impl Key {
    pub(super) fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(|text: OsString| Self::unescape(text.as_bytes()))
    }

    fn unescape(mut text: &[u8]) -> Result<Self, &'static str> {
        const BAD_ESCAPE: &str = r"write a backslash as \\, and any other byte as \xNN";
        let digit = |digit: u8| char::from(digit).to_digit(16).ok_or(BAD_ESCAPE);
        let mut key = Vec::new();
        loop {
            let byte;
            (byte, text) = match text {
                [] if key.is_empty() => return Err("a key cannot be empty"),
                [] => return Ok(Self(key)),
                [b'\\', b'\\', rest @ ..] => (b'\\', rest),
                [b'\\', b'x', high, low, rest @ ..] => {
                    ((digit(*high)? * 16 + digit(*low)?) as u8, rest)
                }
                [b'\\', ..] => return Err(BAD_ESCAPE),
                [plain, rest @ ..] => (*plain, rest),
            };
            key.push(byte);
        }
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escaped(self))
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_key_is_shown_without_control_characters_and_read_back() {
        for pair in (0..=u16::MAX).map(u16::to_be_bytes) {
            let key = Key([&pair[..], b"x41"].concat());
            let shown = key.to_string();
            assert!(!shown.contains(char::is_control), "{shown:?}");
            assert_eq!(Key::unescape(shown.as_bytes()), Ok(key));
        }
    }
}
