//! The private parsers, for the targets in `testing/fuzz`.

use crate::{gflags, master, program, replay, settings, units};

/// Reads a command line. Its values are not parsed, since some name files.
pub fn respell_flags(line: &str) {
    let mut words = line.split(' ');
    let mut program = program();
    program.build();
    if let Some(command) = words.next().and_then(|it| program.find_subcommand_mut(it))
        && let Ok(respelled) = gflags::respell(command, words.clone().map(Into::into).collect())
    {
        assert!(respelled.len() <= words.count());
    }
}

/// Reads the file of `--flagfile`, which must give only flags, whatever its line ends.
pub fn read_flag_file(text: &str) {
    use gflags::builtins::{joined, lines_for};

    let lines = lines_for("mooncake_master", text);
    assert_eq!(
        lines_for("mooncake_master", &text.replace('\n', "\r\n")),
        lines
    );
    assert!((lines.into_iter()).all(|line| joined(line).as_encoded_bytes().starts_with(b"-")));
}

/// Reads the file of `--config`.
pub fn read_settings(text: &str) {
    let _ = settings::File::parse(&program(), text);
}

/// Reads the file of `--config_path`.
pub fn read_masters_file(text: &str) {
    let _ = master::config_file::parse(&program(), text, &mut Default::default());
}

/// Reads a trace.
pub fn read_trace(text: &str) {
    let _ = replay::trace::parse(text.as_bytes(), usize::MAX);
}

/// Reads a size and a time.
pub fn read_units(text: &str) {
    assert_ne!(units::size(text), Ok(0));
    assert_eq!(
        units::seconds(text).is_ok(),
        units::milliseconds(text).is_ok()
    );
}
