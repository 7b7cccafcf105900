use std::{fmt, str::FromStr};

use crate::Error;

/// Failures to inject into a node's RDMA paths. The default is none.
///
/// As text it is a list such as `mlx5_0>mlx5_1=silent,mlx5_2=failed`. Each entry names a path, as
/// `LOCAL>REMOTE`, or a local NIC and so all its paths. A path's own entry wins over its NIC's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults(Vec<Entry>);

/// What an injected failure does to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InjectedFault {
    /// It reports an error at once.
    Failed,
    /// It connects, carries nothing and reports nothing.
    Silent,
    /// It loses one answer in 16, which breaks the connection.
    Lossy,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    local: String,
    remote: Option<String>,
    fault: InjectedFault,
}

impl Faults {
    /// Whether nothing is injected.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The fault on the path between two NICs.
    pub fn on_path(&self, local: &str, remote: &str) -> Option<InjectedFault> {
        let applies = |entry: &&Entry| {
            entry.local.eq_ignore_ascii_case(local)
                && (entry.remote.as_ref()).is_none_or(|name| name.eq_ignore_ascii_case(remote))
        };
        let entries = self.0.iter().filter(applies);
        Some(entries.max_by_key(|entry| entry.remote.is_some())?.fault)
    }

    /// The local and the remote NIC of each entry, in lower case.
    pub fn nics(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        (self.0.iter()).map(|entry| (entry.local.as_str(), entry.remote.as_deref()))
    }
}

impl FromStr for Faults {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut faults = Self::default();
        for written in text.split(',').map(str::trim).filter(|w| !w.is_empty()) {
            let invalid = |problem| Error::Invalid(format!("the fault {written:?} {problem}"));
            let entry = Entry::parse(&written.to_ascii_lowercase()).map_err(invalid)?;
            let place = (entry.local.as_str(), entry.remote.as_deref());
            if faults.nics().any(|earlier| earlier == place) {
                return Err(invalid("is the second one for its NIC or path"));
            }
            faults.0.push(entry);
        }
        Ok(faults)
    }
}

impl Entry {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const FORM: &str = "is not like NIC=failed or LOCAL_NIC>REMOTE_NIC=silent";
        let name = |nic: &str| {
            let nic = nic.trim();
            let is_name = !nic.is_empty() && !nic.contains(|c: char| c == '>' || c.is_whitespace());
            is_name.then(|| nic.to_owned()).ok_or(FORM)
        };
        let (place, fault) = text.split_once('=').ok_or(FORM)?;
        let (local, remote) = match place.split_once('>') {
            Some((local, remote)) => (name(local)?, Some(name(remote)?)),
            None => (name(place)?, None),
        };
        let fault = match fault.trim() {
            "failed" => InjectedFault::Failed,
            "silent" => InjectedFault::Silent,
            "lossy" => InjectedFault::Lossy,
            _ => return Err("must end in =failed, =silent or =lossy"),
        };
        Ok(Self {
            local,
            remote,
            fault,
        })
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, entry) in self.0.iter().enumerate() {
            write!(f, "{}{}", if index > 0 { "," } else { "" }, entry.local)?;
            if let Some(remote) = &entry.remote {
                write!(f, ">{remote}")?;
            }
            f.write_str(match entry.fault {
                InjectedFault::Failed => "=failed",
                InjectedFault::Silent => "=silent",
                InjectedFault::Lossy => "=lossy",
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spaces_do_not_matter_and_a_path_wins_over_its_nic() {
        let faults: Faults = " A0 > b0 = Silent,\r\n a0=FAILED, ".parse().unwrap();
        assert_eq!(faults.to_string(), "a0>b0=silent,a0=failed");
        assert_eq!(faults.on_path("a0", "B0"), Some(InjectedFault::Silent));
        assert_eq!(faults.on_path("a0", "b1"), Some(InjectedFault::Failed));
        assert_eq!(faults.on_path("b0", "a0"), None);
        assert!(" ".parse::<Faults>().unwrap().is_empty());
    }

    #[test]
    fn a_bad_entry_is_quoted_with_the_cause() {
        for (text, cause) in [
            ("a0", r#""a0" is not like"#),
            ("a0>=failed", "is not like"),
            ("a0>b0>c0=failed", "is not like"),
            ("a0=failed,a1=slow", r#""a1=slow" must end in"#),
            ("a0=failed,A0=lossy", "second one"),
        ] {
            let error = text.parse::<Faults>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
