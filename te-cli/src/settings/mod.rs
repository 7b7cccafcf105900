//! Settings from variables and from a file. They become flags, so a command needs no code for them.

mod file;
mod variables;

use std::{env, error::Error as _, ffi::OsString, path::Path};

use anyhow::{Context, Result, anyhow};
use clap::{Arg, ArgMatches, Command, parser::ValueSource};

pub(crate) use self::file::{File, advice, read_text};
use crate::child::CHILD_VARIABLE;

const CONFIG: &str = "config";

/// A value for a flag, from somewhere other than the command line.
#[derive(Debug)]
struct Setting<'a> {
    flag: &'a Arg,
    value: OsString,
    /// Where the user wrote it.
    origin: String,
}

/// `--config`.
pub(crate) fn config_flag() -> Arg {
    Arg::new(CONFIG)
        .long(CONFIG)
        .value_name("FILE")
        .value_parser(clap::value_parser!(OsString))
        .help("A TOML file of settings; KVFERRY_<FLAG> variables win over it, and flags over those")
}

/// The flags that the variables and the file add to the command line `given`.
pub(crate) fn flags(program: &Command, given: &ArgMatches) -> Result<Vec<OsString>> {
    let found = (given.subcommand())
        .and_then(|(name, given)| Some((program.find_subcommand(name)?, given)));
    // A child is told all that it should know. It must not take its parent's ports, say.
    let Some((command, given)) = found.filter(|_| env::var_os(CHILD_VARIABLE).is_none()) else {
        return Ok(Vec::new());
    };

    let variables = variables::read(command);
    let path = (given.try_get_one::<OsString>(CONFIG).ok().flatten()).or_else(|| {
        let mut variables = variables.iter();
        Some(&variables.find(|it| it.flag.get_id() == CONFIG)?.value)
    });
    let [own, shared] = match path.filter(|path| !path.is_empty()).map(Path::new) {
        Some(path) => read_text(path)
            .and_then(|text| File::parse(program, &text))
            .with_context(|| format!("cannot use {}", path.display()))?
            .settings(command, path),
        None => Default::default(),
    };
    merge(command, given, [variables, own, shared])
}

/// Takes `layers` strongest first. A setting gives way to a stronger one that it cannot go with.
fn merge<'a>(
    command: &'a Command,
    given: &ArgMatches,
    layers: [Vec<Setting<'a>>; 3],
) -> Result<Vec<OsString>> {
    let is_given =
        |flag: &&Arg| given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
    let mut taken: Vec<_> = command.get_arguments().filter(is_given).collect();
    let mut flags = Vec::new();
    for mut layer in layers {
        layer.retain(|it| !taken.iter().any(|flag| excludes(command, flag, it.flag)));
        layer.retain(|it| !variables::preempt(it.flag));
        for setting in layer {
            flags.push(setting.to_flag()?);
            taken.push(setting.flag);
        }
    }
    Ok(flags)
}

fn excludes(command: &Command, a: &Arg, b: &Arg) -> bool {
    let conflicts = |a, b| command.get_arg_conflicts_with(a).contains(&b);
    let are_alternatives = command.get_groups().any(|group| {
        let has = |flag: &Arg| group.get_args().any(|id| id == flag.get_id());
        has(a) && has(b) && !group.clone().is_multiple()
    });
    a.get_id() == b.get_id() || conflicts(a, b) || conflicts(b, a) || are_alternatives
}

/// The flags of `command` that are settings, each with its name. Those that are hidden only keep
/// Mooncake's scripts working.
fn of(command: &Command) -> impl Iterator<Item = (String, &Arg)> {
    command
        .get_arguments()
        .filter(|flag| flag.get_action().takes_values() && !flag.is_hide_set())
        .filter_map(|flag| Some((flag.get_long()?.replace('-', "_"), flag)))
}

impl Setting<'_> {
    /// Tries the value alone first: clap would quote it, and blame a flag that nobody typed.
    fn to_flag(&self) -> Result<OsString> {
        let spelled = |long: &str| [format!("--{long}=").as_ref(), &*self.value].join("".as_ref());
        let alone = Arg::new("value")
            .long("value")
            .value_parser(self.flag.get_value_parser().clone())
            .ignore_case(self.flag.is_ignore_case_set());
        let trial = Command::new("trial").no_binary_name(true).arg(alone);
        match trial.try_get_matches_from([spelled("value")]) {
            Ok(_) => Ok(spelled(self.flag.get_long().unwrap_or_default())),
            Err(error) => Err(anyhow!(
                "{} has a wrong value: {}",
                self.origin,
                self.remedy(&error)
            )),
        }
    }

    fn remedy(&self, error: &clap::Error) -> String {
        let choices = self.flag.get_possible_values();
        let choices = choices.iter().filter(|choice| !choice.is_hide_set());
        let choices: Vec<_> = choices.map(|choice| choice.get_name()).collect();
        // A parser's own words may quote the value, and a login is part of a URL.
        let value = self.value.to_string_lossy();
        let may_hold_login = value.contains('@') || value.contains("://");
        match error.source() {
            _ if !choices.is_empty() => format!("use one of {}", choices.join(", ")),
            Some(cause) if !may_hold_login => cause.to_string(),
            _ => "see --help".to_owned(),
        }
    }
}
