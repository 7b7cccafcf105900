//! Shows other people's keys, names and errors so that they stay text: they start no line, and
//! drive no terminal.

use std::fmt::Write;

/// Whether a terminal obeys `character` instead of showing it: controls, marks of direction,
/// separators of lines, and characters of no width.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
        )
}

/// A key or a name, spelt so that it can be read back. A backslash is doubled, and each byte that is
/// not UTF-8, or is part of an [unprintable](is_unprintable) character, becomes `\xNN`.
pub fn escaped(bytes: impl AsRef<[u8]>) -> String {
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
            } else if is_unprintable(character) {
                in_hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        in_hex(&mut text, chunk.invalid());
    }
    text
}

/// A message, with Rust's escapes for what is unprintable. Parts that are escaped already stay so.
pub fn one_line(message: &str) -> String {
    replace_unprintable(message, |it| it.escape_default().to_string())
}

/// One line of JSON, with the same meaning. An encoder escapes only the first 32 controls.
pub fn printable_json(json: &str) -> String {
    replace_unprintable(json, |it| format!("\\u{:04x}", u32::from(it)))
}

fn replace_unprintable(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unprintable(character) {
            true => line.push_str(&escape(character)),
            false => line.push(character),
        }
    }
    line
}
