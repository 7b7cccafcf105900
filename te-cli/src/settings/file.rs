//! One TOML file for a whole cluster: shared keys at the top, and a table for each command.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Read,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Command;
use toml::{Table, Value};

use super::{CONFIG, Setting};

const MAX_BYTES: u64 = 1 << 20;
/// TOML lets no key share its name with a table, so `--master` has a second one.
const MASTER_ALIAS: &str = "master_address";
const MIN_LIKENESS: f64 = 0.8;

/// A file in which every table is a command, and every key a setting.
#[derive(Debug, Default)]
pub(crate) struct File {
    shared: Values,
    tables: BTreeMap<String, Values>,
}

type Values = BTreeMap<String, String>;

impl File {
    pub(crate) fn parse(program: &Command, text: &str) -> Result<Self> {
        let document: Table = text.parse().map_err(|error| describe(&error, text))?;
        let (mut file, mut shared) = (Self::default(), Table::new());
        for (name, value) in document {
            let Value::Table(table) = value else {
                shared.insert(name, value);
                continue;
            };
            let command = find_command(program, &name)?;
            let name = command.get_name();
            let values = values(table, &keys(command).collect(), &format!("of [{name}]"))?;
            let earlier = file.tables.insert(name.to_owned(), values);
            ensure!(earlier.is_none(), "the table [{name}] is there twice");
        }
        let all = program.get_subcommands().flat_map(keys).collect();
        file.shared = values(shared, &all, "of any command")?;
        Ok(file)
    }

    /// What the table of `command` says, and what the shared keys say to it.
    pub(super) fn settings<'a>(&self, command: &'a Command, path: &Path) -> [Vec<Setting<'a>>; 2] {
        let name = command.get_name();
        let own = (self.tables.get(name), format!("in [{name}]"));
        [own, (Some(&self.shared), "at the top".to_owned())].map(|(values, place)| {
            let setting = |(key, flag): (String, _)| {
                Some(Setting {
                    flag,
                    value: values?.get(&key)?.into(),
                    origin: format!("`{key}` {place} of {}", path.display()),
                })
            };
            super::of(command).filter_map(setting).collect()
        })
    }
}

/// The text of a file of settings, without a byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let (file, mut bytes) = (fs::File::open(path)?, Vec::new());
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "it is longer than {MAX_BYTES} bytes"
    );
    let text = str::from_utf8(&bytes).map_err(|_| anyhow!("it is not UTF-8; save it as that"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The parser's own report would show the line, and any password on it.
fn describe(error: &toml::de::Error, text: &str) -> anyhow::Error {
    let span = error.span().unwrap_or_default();
    let before = text.bytes().take(span.start);
    let line = 1 + before.filter(|&byte| byte == b'\n').count();
    match text.get(span) {
        Some("master") => anyhow!(
            "line {line}: {}; beside a table [master], the key `master` is called `{MASTER_ALIAS}`",
            error.message()
        ),
        _ => anyhow!("line {line} is not valid TOML: {}", error.message()),
    }
}

fn find_command<'a>(program: &'a Command, table: &str) -> Result<&'a Command> {
    let commands = || (program.get_subcommands()).filter(|command| keys(command).next().is_some());
    let found = commands().find(|command| normal(command.get_name()) == normal(table));
    found.with_context(|| {
        let advice = advice(table, commands().map(Command::get_name));
        format!("the table [{table}] is not a command{advice}")
    })
}

fn keys(command: &Command) -> impl Iterator<Item = String> {
    let names = super::of(command).map(|(name, _)| name);
    names.filter(|name| name != CONFIG)
}

fn values(table: Table, known: &BTreeSet<String>, owner: &str) -> Result<Values> {
    let mut values = Values::new();
    for (written, value) in table {
        let key = match normal(&written) {
            key if key == MASTER_ALIAS => "master".to_owned(),
            key => key,
        };
        if !known.contains(&key) {
            let advice = advice(&key, known.iter().map(String::as_str));
            bail!("`{written}` is not a setting {owner}{advice}");
        }
        let text = match value {
            Value::Array(items) => (items.into_iter().map(scalar))
                .collect::<Option<Vec<_>>>()
                .map(|items| items.join(",")),
            value => scalar(value),
        };
        let text = text.with_context(|| {
            format!("`{written}` must be text, a number, a boolean or a list of those")
        })?;
        let earlier = values.insert(key, text);
        ensure!(
            earlier.is_none(),
            "`{written}` is there twice, in two spellings"
        );
    }
    Ok(values)
}

fn scalar(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(switch) => Some(switch.to_string()),
        Value::Datetime(_) | Value::Array(_) | Value::Table(_) => None,
    }
}

fn normal(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

/// The end of a sentence about a `name` that is not `known`.
pub(crate) fn advice<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    known
        .map(|known| (strsim::jaro(name, known), known))
        .filter(|&(likeness, _)| likeness >= MIN_LIKENESS)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, nearest)| format!("; did you mean `{nearest}`?"))
        .unwrap_or_default()
}
