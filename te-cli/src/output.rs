//! Standard output, whose reader may be a terminal or may have left.

use std::{
    fmt::{self, Write as _},
    io::{self, Write as _},
    ops::ControlFlow,
};

use anyhow::{Context, Result};
use serde::Serialize;

/// Writes `bytes`, and breaks if the reader has gone, as `head` does once it has enough.
pub(crate) fn stream(bytes: &[u8]) -> Result<ControlFlow<()>> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(ControlFlow::Continue(())),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        Err(error) => Err(error).context("cannot write to standard output"),
    }
}

/// Prints `report` for a person, or as one line of JSON.
pub(crate) fn report(report: &(impl fmt::Display + Serialize), as_json: bool) -> Result<()> {
    let text = match as_json {
        true => serde_json::to_string(report)? + "\n",
        false => report.to_string(),
    };
    stream(text.as_bytes()).map(drop)
}

/// Someone else's bytes as one line of text. A backslash is doubled, and each byte that is not
/// UTF-8, or is part of a character that acts on a terminal, becomes `\xNN`.
pub(crate) fn escaped(bytes: impl AsRef<[u8]>) -> String {
    let in_hex = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            let _ = write!(text, "\\x{byte:02x}");
        }
    };
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            if character == '\\' {
                text.push_str("\\\\");
            } else if character.is_control() || steers_layout(character) {
                in_hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        in_hex(&mut text, chunk.invalid());
    }
    text
}

/// Marks of direction, separators of lines, and characters of no width.
fn steers_layout(character: char) -> bool {
    matches!(
        character,
        '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
    )
}
