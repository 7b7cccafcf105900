//! Mooncake's programs use gflags, and its users' scripts spell flags accordingly.

pub(crate) mod builtins;

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command, builder::BoolishValueParser, error::ErrorKind};
use te_net::text::one_line;

use crate::deferred_log::DeferredLog;

/// Makes `flag` a gflags boolean: bare it is true, and it takes a value only after `=`.
pub(crate) fn boolean(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    let has_default = !flag.get_default_values().is_empty();
    let flag = if has_default {
        flag
    } else {
        flag.default_value("false")
    };
    flag.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
        .value_name("BOOL")
        .hide_possible_values(true)
}

/// A flag's text. To gflags and in Mooncake's files, an empty one is the same as no flag.
pub(crate) fn given(flag: &Option<String>) -> Option<&str> {
    flag.as_deref().filter(|value| !value.trim().is_empty())
}

/// The meaning of a boolean's value.
pub(crate) fn truth(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "on" | "t" | "true" | "y" | "yes" => Some(true),
        "0" | "off" | "f" | "false" | "n" | "no" => Some(false),
        _ => None,
    }
}

/// The command line `args` as `program` takes it.
pub(crate) fn translate(
    mut program: Command,
    mut args: Vec<OsString>,
    deferred: &mut DeferredLog,
) -> Result<Vec<OsString>, clap::Error> {
    program.build();
    if let Some(command) = (args.get(1)).and_then(|name| program.find_subcommand_mut(name)) {
        let words = builtins::expand(command, args.split_off(2), deferred);
        args.extend(respell(command, words.map_err(crate::usage_error)?)?);
    }
    Ok(args)
}

/// Rewrites `-flag`, `--noflag`, and `-` for `_` or the reverse, as `command` spells them.
pub(crate) fn respell(
    command: &mut Command,
    words: Vec<OsString>,
) -> Result<Vec<OsString>, clap::Error> {
    let takes_operands = command.get_positionals().next().is_some();
    let (mut words, mut respelled) = (words.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next_if(|word| word != "--") {
        let text = word.to_str().unwrap_or_default();
        let Some((name, value)) = split(text) else {
            if let Some((name, _)) = text.split_once('=')
                && (find(command, name).is_some() || !takes_operands)
            {
                let text = one_line(text);
                let message = format!("`{text}` lacks its dashes; write `--{text}`");
                return Err(command.error(ErrorKind::UnknownArgument, message));
            }
            // A script's quoted variable may be empty.
            respelled.extend((takes_operands || !word.is_empty()).then_some(word));
            continue;
        };
        match (find(command, name), value) {
            (Some((long, _)), Some(value)) => respelled.push(format!("--{long}={value}").into()),
            (Some((long, flag)), None) => {
                respelled.push(format!("--{long}").into());
                // gflags turns a bare boolean on whatever follows, which suits only `true`.
                let next = words.peek().and_then(|it| truth(it.to_str()?));
                match next.filter(|_| is_boolean(flag) && !takes_operands) {
                    Some(true) => drop(words.next()),
                    Some(false) => {
                        let message =
                            format!("a boolean's value follows `=`; write `--{long}=false`");
                        return Err(command.error(ErrorKind::NoEquals, message));
                    }
                    None => respelled.extend(words.next_if(|_| takes_next_word(flag))),
                }
            }
            (None, _) => respelled.push(match find_negated(command, name) {
                Some((long, _)) if value.is_none() => format!("--{long}=false").into(),
                _ => word,
            }),
        }
    }
    respelled.extend(words);
    Ok(respelled)
}

/// The name and the value in `word`, if it is a flag.
fn split(word: &str) -> Option<(&str, Option<&str>)> {
    let flag = word.strip_prefix('-')?.trim_start_matches('-');
    Some(match flag.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (flag, None),
    })
}

/// The flag of `command` that has `name` in some spelling, with its own spelling.
pub(crate) fn find<'a>(command: &'a Command, name: &str) -> Option<(&'a str, &'a Arg)> {
    let name = name.replace('_', "-");
    command.get_arguments().find_map(|flag| {
        let long = flag.get_long()?;
        let mut spellings = flag.get_all_aliases().into_iter().flatten().chain([long]);
        spellings
            .any(|spelling| spelling.replace('_', "-") == name)
            .then_some((long, flag))
    })
}

fn find_negated<'a>(command: &'a Command, name: &str) -> Option<(&'a str, &'a Arg)> {
    find(command, name.strip_prefix("no")?).filter(|(_, flag)| is_boolean(flag))
}

fn is_boolean(flag: &Arg) -> bool {
    flag.is_require_equals_set()
}

fn takes_next_word(flag: &Arg) -> bool {
    flag.get_action().takes_values() && !is_boolean(flag)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respelled(line: &str) -> Result<String, clap::Error> {
        let words = line.split(' ').map(OsString::from).collect();
        let words = translate(crate::program(), words, &mut DeferredLog::default())?;
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn every_gflags_spelling_becomes_ours() {
        assert_eq!(
            respelled("k bench -threads=2 --block-size 8 -verify --noinit_mem -gpu_id -1 -h")
                .unwrap(),
            "k bench --threads=2 --block_size 8 --verify --init_mem=false --gpu_id -1 -h"
        );
        assert_eq!(
            respelled("k replay a=b.jsonl --block_size=1").unwrap(),
            "k replay a=b.jsonl --block-size=1"
        );
    }

    #[test]
    fn a_word_after_a_boolean_may_only_confirm_it() {
        assert_eq!(respelled("k bench -json true ").unwrap(), "k bench --json");
        let error = respelled("k bench --json false").unwrap_err();
        assert!(error.to_string().contains("`--json=false`"), "{error}");
        assert_eq!(respelled("k rm --force no").unwrap(), "k rm --force no");
    }

    #[test]
    fn values_and_operands_are_not_taken_for_the_flags_of_gflags() {
        for line in ["k bench --segment_id --flagfile=x", "k rm -- -helpshort"] {
            assert_eq!(respelled(line).unwrap(), line);
        }
    }

    #[test]
    fn a_flag_without_dashes_is_shown_with_them_but_a_value_is_left_alone() {
        let error = respelled("k bench --verify threads=2").unwrap_err();
        assert!(error.to_string().contains("write `--threads=2`"), "{error}");
        respelled("k bench --segment_id threads=2").unwrap();
    }
}
