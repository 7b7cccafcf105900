//! `--config_path`: a YAML or JSON file whose keys are the flags' names.

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result, bail, ensure};
use clap::Command;
use yaml_rust2::{Yaml, YamlLoader};

use crate::{deferred_log::DeferredLog, gflags, settings};

/// The file's settings as flags of `program`'s master, whose parser then refuses a wrong value.
pub(crate) fn flags(
    program: &Command,
    path: &Path,
    deferred: &mut DeferredLog,
) -> Result<Vec<OsString>> {
    let flags = settings::read_text(path).and_then(|text| parse(program, &text, deferred));
    flags.with_context(|| format!("cannot use {}", path.display()))
}

pub(crate) fn parse(
    program: &Command,
    text: &str,
    deferred: &mut DeferredLog,
) -> Result<Vec<OsString>> {
    let master = program.find_subcommand("master").expect("it is a command");
    let documents = YamlLoader::load_from_str(text)?;
    let [Yaml::Hash(settings)] = &documents[..] else {
        bail!("it must hold one mapping of settings, such as `rpc_port: 50051`");
    };
    let mut flags = Vec::new();
    for (name, value) in settings {
        let name = name
            .as_str()
            .context("a setting's name is not text")?
            .trim()
            .to_ascii_lowercase();
        // Flags from here would win over the secret's variables.
        ensure!(
            name.replace('-', "_") != "secret_file",
            "{name} belongs in a flag, a variable or the file of --config"
        );
        let is_setting = |(long, _): &(&str, _)| !["config", "config_path"].contains(long);
        let Some((name, _)) = gflags::find(master, &name).filter(is_setting) else {
            // Mooncake passes over it, and its samples have keys of other releases.
            let names = master.get_arguments().filter_map(|it| it.get_long());
            let advice = settings::advice(&name, names.filter(|it| *it != name));
            let warning = format!("`{name}` in --config_path is not a setting{advice}");
            deferred.warnings.push(warning);
            continue;
        };
        let value = match value {
            Yaml::String(text) | Yaml::Real(text) => text.clone(),
            Yaml::Integer(number) => number.to_string(),
            Yaml::Boolean(switch) => switch.to_string(),
            Yaml::Null => continue,
            _ => bail!("{name} must be one number, text or boolean"),
        };
        flags.push(format!("--{name}={value}").into());
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<OsString>> {
        super::parse(&crate::program(), text, &mut DeferredLog::default())
    }

    #[test]
    fn yaml_and_json_give_the_same_flags_however_they_were_saved() {
        for text in [
            "rpc_port: 7\nenable_ha: false\nlog_dir: \"a b\"\nnovelty: [1]",
            "# master\r\nRPC_Port: 7\r\n\r\nenable_ha: false\r\nlog_dir: a b\r\ncluster_id:\r\n",
            "{\n\t\"rpc_port\": 7,\n\t\"enable_ha\": false,\n\t\"log_dir\": \"a b\"\n}",
        ] {
            assert_eq!(
                parse(text).unwrap(),
                ["--rpc_port=7", "--enable_ha=false", "--log_dir=a b"]
            );
        }
        assert!(
            parse("port: [1]")
                .unwrap_err()
                .to_string()
                .contains("port must be")
        );
        assert!(parse("Secret-File: a").is_err());
        assert!(parse("port: 1\nport: 2").is_err() && parse("").is_err());
    }
}
