//! Flags of Mooncake's programs that kvferry does not act on. Launch scripts pass them all the same.

use clap::{Arg, ArgAction, ArgMatches, error::ErrorKind};

use crate::{deferred_log::DeferredLog, gflags};

/// Flags that are handled alike.
pub(crate) struct Ignored {
    pub(crate) handling: Handling,
    /// Each as `name=default`, with Mooncake's default, which also shows the flag's type.
    pub(crate) flags: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Handling {
    /// It would keep data or limit a resource. The text says what to do instead.
    Refused(&'static str),
    /// kvferry gives what it is for, in the way that the text says.
    Needless(&'static str),
    /// It tunes a part of Mooncake that kvferry does not have.
    Tuning,
}

/// What the value of such a flag is parsed to, unless it asks for nothing.
type Request = Option<(Handling, &'static str)>;

/// The flags of `table`, which the help does not show.
pub(crate) fn flags(table: &'static [Ignored]) -> impl Iterator<Item = Arg> {
    table.iter().flat_map(|&Ignored { handling, flags }| {
        let flags = flags.split_whitespace().filter_map(|it| it.split_once('='));
        flags.map(move |(name, default)| {
            let mut flag = Arg::new(name).long(name).hide(true);
            if default.parse::<bool>().is_ok() {
                flag = gflags::boolean(flag.action(ArgAction::SetTrue));
            }
            let parse = move |text: &str| -> Result<Request, &'static str> {
                Ok(asks_for_something(text, default)?.then_some((handling, name)))
            };
            flag.allow_negative_numbers(true).value_parser(parse)
        })
    })
}

fn asks_for_something(text: &str, default: &str) -> Result<bool, &'static str> {
    if let Ok(default) = default.parse::<bool>() {
        return Ok(gflags::truth(text).ok_or("give true or false")? && !default);
    }
    match default.parse::<f64>() {
        Ok(default) => Ok(![0.0, default].contains(&text.parse().map_err(|_| "give a number")?)),
        Err(_) => Ok(!["", "0", default].contains(&text)),
    }
}

/// Refuses or notes each of the ignored flags in `given`.
pub(crate) fn check(given: &ArgMatches, deferred: &mut DeferredLog) -> Result<(), clap::Error> {
    let mut requests: Vec<_> = (given.ids())
        .filter_map(|id| *given.try_get_one::<Request>(id.as_str()).ok()??)
        .collect();
    requests.sort_unstable();
    for alike in requests.chunk_by(|a, b| a.0 == b.0) {
        let flags: Vec<_> = alike.iter().map(|(_, name)| format!("--{name}")).collect();
        match alike[0].0 {
            Handling::Refused(advice) => {
                let message = format!("kvferry cannot honour {}: {advice}\n", flags.join(", "));
                return Err(clap::Error::raw(ErrorKind::InvalidValue, message));
            }
            Handling::Needless(reason) => {
                deferred
                    .notes
                    .push(format!("no need for {}: {reason}", flags.join(", ")));
            }
            Handling::Tuning => {
                let warning = |flag| format!("{flag} has no effect in kvferry");
                deferred.warnings.extend(flags.iter().map(warning));
            }
        }
    }
    Ok(())
}
