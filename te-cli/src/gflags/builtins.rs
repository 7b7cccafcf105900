//! The flags that gflags gives every program: they bring in other flags, or excuse them.

use std::{env, ffi::OsString, path::Path};

use anyhow::{Context, Result, bail, ensure};
use clap::Command;

use super::{find, find_negated, split, takes_next_word, truth};
use crate::{deferred_log::DeferredLog, settings};

const MAX_NESTING: usize = 8;
const MAX_WORDS: usize = 1 << 16;

/// `words`, with each of these flags replaced by what it stands for.
pub(super) fn expand(
    command: &Command,
    words: Vec<OsString>,
    deferred: &mut DeferredLog,
) -> Result<Vec<OsString>> {
    let mut expansion = Expansion {
        command,
        deferred,
        words: Vec::new(),
        excused: Vec::new(),
    };
    expansion.extend(words, 0)?;
    let is_excused = |word: &OsString| {
        let name = unknown_name(command, word);
        let names = name
            .into_iter()
            .chain(name.and_then(|it| it.strip_prefix("no")));
        names
            .into_iter()
            .any(|name| expansion.excused.iter().any(|it| it == name))
    };
    expansion.words.retain(|word| !is_excused(word));
    Ok(expansion.words)
}

struct Expansion<'a> {
    command: &'a Command,
    deferred: &'a mut DeferredLog,
    words: Vec<OsString>,
    /// The names in `--undefok`.
    excused: Vec<String>,
}

impl Expansion<'_> {
    fn extend(&mut self, words: Vec<OsString>, depth: usize) -> Result<()> {
        ensure!(
            depth <= MAX_NESTING && self.words.len() <= MAX_WORDS,
            "flags that bring in flags go more than {MAX_NESTING} deep, or give more than \
             {MAX_WORDS}; does a file name itself?"
        );
        let mut words = words.into_iter();
        while let Some(word) = words.next() {
            let Some((name, value)) = word.to_str().and_then(split) else {
                self.words.push(word);
                continue;
            };
            let mut text = || {
                let next = || words.next()?.into_string().ok();
                let text = value.map(str::to_owned).or_else(next);
                text.with_context(|| format!("--{name} needs a value"))
            };
            match name {
                "flagfile" => {
                    for path in items(&text()?) {
                        let flags = self.read_file(path.as_ref());
                        self.extend(
                            flags.with_context(|| format!("cannot use {path}"))?,
                            depth + 1,
                        )?;
                    }
                }
                "fromenv" | "tryfromenv" => {
                    self.extend(variables(&text()?, name == "fromenv")?, depth + 1)?;
                }
                "undefok" => self.excused.extend(items(&text()?).map(str::to_owned)),
                "tab_completion_columns" => drop(text()?),
                "helpmatch" | "helpon" | "tab_completion_word" => {
                    self.words
                        .extend((!text()?.is_empty()).then(|| "--help".into()));
                }
                "help" | "helpfull" | "helppackage" | "helpshort" | "helpxml" | "version" => {
                    let flag = if name == "version" {
                        "--version"
                    } else {
                        "--help"
                    };
                    let is_on = value.is_none_or(|it| truth(it) != Some(false));
                    self.words.extend(is_on.then(|| flag.into()));
                }
                _ => {
                    let flag = find(self.command, name).filter(|_| value.is_none());
                    let followers = match flag {
                        _ if word == "--" => usize::MAX,
                        Some((_, flag)) => takes_next_word(flag).into(),
                        None => 0,
                    };
                    self.words.push(word);
                    self.words.extend(words.by_ref().take(followers));
                }
            }
        }
        Ok(())
    }

    /// Programs may share a file, so gflags passes over the flags of the others.
    fn read_file(&mut self, path: &Path) -> Result<Vec<OsString>> {
        let program = self.command.get_display_name().unwrap_or_default();
        let text = settings::read_text(path)?;
        let mut flags = Vec::new();
        for line in lines_for(program, &text).into_iter().map(joined) {
            match unknown_name(self.command, &line) {
                Some(name) if !["flagfile", "fromenv", "tryfromenv", "undefok"].contains(&name) => {
                    let path = path.display();
                    let warning = format!("--{name} in {path} is not a flag of {program}");
                    self.deferred.warnings.push(warning);
                }
                _ => flags.push(line),
            }
        }
        Ok(flags)
    }
}

/// A file has a flag on each line. Other lines name the programs that the flags below are for.
pub(crate) fn lines_for<'a>(program: &str, text: &'a str) -> Vec<&'a str> {
    let (mut flags, mut applies, mut is_in_heading) = (Vec::new(), true, false);
    let lines = text.split(['\r', '\n']).map(str::trim);
    for line in lines.filter(|it| !it.is_empty() && !it.starts_with('#')) {
        let is_flag = line.starts_with('-');
        if !is_flag {
            let mut patterns = line
                .split_whitespace()
                .filter_map(|it| it.rsplit('/').next());
            applies = (is_in_heading && applies) || patterns.any(|it| fits(it, program));
        } else if applies {
            flags.push(line);
        }
        is_in_heading = !is_flag;
    }
    flags
}

/// Makes `--flag value` one word. As an unknown flag, it would be dropped and its value logged.
pub(crate) fn joined(line: &str) -> OsString {
    match line.split_once(char::is_whitespace) {
        Some((flag, value)) if !flag.contains('=') => {
            format!("{flag}={}", value.trim_start_matches([' ', '\t', '='])).into()
        }
        _ => line.into(),
    }
}

/// In `pattern`, `*` stands for any text.
fn fits(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next().unwrap_or_default(), parts.next_back());
    let rest = (name.strip_prefix(first))
        .and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)));
    rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
}

/// The flags of these `names`, from the variables `FLAGS_name`.
fn variables(names: &str, are_required: bool) -> Result<Vec<OsString>> {
    let mut flags = Vec::new();
    for name in items(names) {
        match env::var_os(format!("FLAGS_{name}")) {
            Some(value) => flags.push([format!("--{name}=").into(), value].join("".as_ref())),
            None if are_required => bail!("--fromenv names {name}, but FLAGS_{name} is not set"),
            None => {}
        }
    }
    Ok(flags)
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|it| !it.is_empty())
}

/// The name in `word`, if that is a flag which `command` lacks.
fn unknown_name<'a>(command: &Command, word: &'a OsString) -> Option<&'a str> {
    let (name, _) = split(word.to_str()?)?;
    let flag = find(command, name).or_else(|| find_negated(command, name));
    flag.is_none().then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_a_program_the_flags_that_are_for_it() {
        let text = "# all\r\n --a=1 2 \r\n\r\nother\n./moon*_m*r x\nmore\r-b\n*client\n--c\n*\n--d";
        assert_eq!(lines_for("mooncake_master", text), ["--a=1 2", "-b", "--d"]);
        assert_eq!(
            lines_for("mooncake_client", text),
            ["--a=1 2", "--c", "--d"]
        );
        assert_eq!(lines_for("others", text), ["--a=1 2", "--d"]);
    }
}
