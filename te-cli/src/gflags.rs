//! Mooncake's programs use gflags, and its users' scripts spell flags accordingly.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command, builder::BoolishValueParser, error::ErrorKind};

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

/// Rewrites `-flag`, `--noflag`, and `-` for `_` or the reverse, as `program` spells them.
pub(crate) fn respell(
    program: &mut Command,
    args: impl IntoIterator<Item = OsString>,
) -> Result<Vec<OsString>, clap::Error> {
    let mut args: Vec<_> = args.into_iter().collect();
    program.build();
    let Some(command) = args
        .get(1)
        .and_then(|name| program.find_subcommand_mut(name))
    else {
        return Ok(args);
    };

    let mut words = args[2..].iter_mut().take_while(|word| *word != "--");
    while let Some(word) = words.next() {
        let Some(text) = word.to_str() else { continue };
        let undashed = text.trim_start_matches('-');
        let (name, value) = undashed.split_at(undashed.find('=').unwrap_or(undashed.len()));

        if undashed == text {
            let takes_operands = command.get_positionals().next().is_some();
            if !value.is_empty() && (find(command, name).is_some() || !takes_operands) {
                let message = format!("`{text}` lacks its dashes; write `--{text}`");
                return Err(command.error(ErrorKind::UnknownArgument, message));
            }
        } else if let Some((long, flag)) = find(command, name) {
            let value_follows =
                value.is_empty() && flag.get_action().takes_values() && !is_boolean(flag);
            *word = format!("--{long}{value}").into();
            if value_follows {
                words.next();
            }
        } else if let Some((long, flag)) = undashed
            .strip_prefix("no")
            .and_then(|name| find(command, name))
            && is_boolean(flag)
        {
            *word = format!("--{long}=false").into();
        }
    }
    Ok(args)
}

fn find<'a>(command: &'a Command, name: &str) -> Option<(&'a str, &'a Arg)> {
    let name = name.replace('_', "-");
    command.get_arguments().find_map(|flag| {
        let long = flag.get_long()?;
        let mut spellings = flag.get_all_aliases().into_iter().flatten().chain([long]);
        spellings
            .any(|spelling| spelling.replace('_', "-") == name)
            .then_some((long, flag))
    })
}

fn is_boolean(flag: &Arg) -> bool {
    flag.is_require_equals_set()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn respelled(line: &str) -> Result<String, clap::Error> {
        let words = respell(
            &mut crate::Cli::command(),
            line.split(' ').map(OsString::from),
        )?;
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
    fn a_flag_without_dashes_is_shown_with_them_but_a_value_is_left_alone() {
        let error = respelled("k bench --verify threads=2").unwrap_err();
        assert!(error.to_string().contains("write `--threads=2`"), "{error}");
        respelled("k bench --segment_id threads=2").unwrap();
    }
}
