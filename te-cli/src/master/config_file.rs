//! `--config_path`: a YAML or JSON file whose keys are the flags' names.

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result, bail, ensure};
use yaml_rust2::{Yaml, YamlLoader};

use crate::settings;

/// The file's settings as flags. Their parser then refuses a name or a value that is wrong.
pub(super) fn flags(path: &Path) -> Result<Vec<OsString>> {
    parse(&settings::read_text(path)?)
}

pub(crate) fn parse(text: &str) -> Result<Vec<OsString>> {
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

    #[test]
    fn yaml_and_json_give_the_same_flags_however_they_were_saved() {
        for text in [
            "rpc_port: 7\nenable_ha: false\nlog_dir: \"a b\"\n",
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
