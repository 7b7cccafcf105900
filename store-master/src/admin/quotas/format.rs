//! Mooncake's policy of quotas, as text.

use serde_json::json;
use store_protocol::limits::MAX_TENANTS;

use super::yaml::{self, Node};
use crate::{Quotas, Tenant, admin::error::PolicyError};

pub(super) const MAX_BYTES: usize = 1 << 20;
/// As in Mooncake.
pub(super) const MAX_QUOTA: u64 = i64::MAX as u64;
/// Each is 1,024 times the one before, as in Mooncake.
const PREFIXES: [&str; 5] = ["", "K", "M", "G", "T"];

pub(crate) fn parse(bytes: &[u8]) -> Result<Quotas, PolicyError> {
    let invalid = |reason: &str| PolicyError::invalid(None, reason);
    if bytes.len() > MAX_BYTES {
        return Err(invalid(&format!("it is longer than {MAX_BYTES} bytes")));
    }
    let text = str::from_utf8(bytes).map_err(|_| invalid("it is not UTF-8; save it as that"))?;
    let [policy] = &yaml::documents(text.trim_start_matches('\u{feff}'))?[..] else {
        let reason = "it must hold one policy, at the least `version: 1` and `tenants: []`";
        return Err(invalid(reason));
    };
    let [version, tenants] = policy.fields(["version", "tenants"])?;
    let number = version.text("the version")?;
    if number != "1" {
        return Err(version.error(format!("the version is {number:?}, and only 1 is known")));
    }

    let mut quotas = Quotas::new();
    for entry in tenants.list("`tenants`")? {
        let [name, quota] = entry.fields(["name", "quota"])?;
        let text = name.text("a name")?;
        let tenant =
            (text.parse::<Tenant>()).map_err(|it| name.error(format!("{text:?}: {it}")))?;
        if quotas.insert(tenant, quota_bytes(quota)?).is_some() {
            return Err(name.error(format!("the tenant {text:?} is there twice")));
        }
    }
    // The default tenant always has a place at the master.
    let most = MAX_TENANTS - 1;
    match quotas.len() <= most {
        true => Ok(quotas),
        false => Err(invalid(&format!("it has more than {most} tenants"))),
    }
}

pub(crate) fn render(quotas: &Quotas) -> String {
    if quotas.is_empty() {
        return "version: 1\ntenants: []\n".to_owned();
    }
    let entries = quotas.iter().map(|(tenant, &bytes)| {
        let power = (bytes.trailing_zeros() as usize / 10).min(PREFIXES.len() - 1);
        // JSON's quoting is YAML's too.
        let (name, count) = (json!(tenant.name()), bytes >> (10 * power));
        format!("  - name: {name}\n    quota: {count}{}B\n", PREFIXES[power])
    });
    format!("version: 1\ntenants:\n{}", entries.collect::<String>())
}

fn quota_bytes(quota: &Node) -> Result<u64, PolicyError> {
    let text = quota.text("a quota")?.trim();
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit = unit.trim_start().to_ascii_uppercase();
    // A bare `G` is decimal to Kubernetes and binary to most others, so it is refused.
    let is_unit = |prefix: &&str| match unit.strip_prefix(prefix) {
        Some("B") => true,
        Some("") => prefix.is_empty(),
        Some("I" | "IB") => !prefix.is_empty(),
        _ => false,
    };
    let scale = PREFIXES
        .iter()
        .position(is_unit)
        .map(|power| 1 << (10 * power));
    let bytes = scale.and_then(|scale| digits.parse::<u64>().ok()?.checked_mul(scale));
    (bytes.filter(|bytes| (1..=MAX_QUOTA).contains(bytes))).ok_or_else(|| {
        quota.error(format!(
            "the quota {text:?} must be a whole number with B, KB, MB, GB, TB or no unit, \
             such as 200GB, from 1 byte to below 2^63"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Quotas, PolicyError> {
        super::parse(text.as_bytes())
    }

    fn quotas(entries: &[(&str, u64)]) -> Quotas {
        let entry = |&(name, bytes): &(&str, u64)| (name.parse().unwrap(), bytes);
        entries.iter().map(entry).collect()
    }

    fn policy(name: &str, quota: &str) -> String {
        format!("version: 1\ntenants:\n- name: {name}\n  quota: {quota}\n")
    }

    #[test]
    fn a_policy_is_the_same_however_it_was_written() {
        for text in [
            "version: 1\n\ntenants:\n  - name: 007\n    quota: 2GB\n  - name: b\n    quota: 2gb",
            "---\r\n# c\r\nTenants:\r\n- {Quota: 2 GiB, name: '007'}\r\n- name: b # d\r\n  \
             quota: 2147483648\r\nversion: \"1\"\r\n---\r\n",
            "{\"version\": 1, \"tenants\": [{\"name\": \"007\", \"quota\": &q \"2048Mi\"},\n\
             {\"name\": \"b\", \"quota\": *q}]}",
        ] {
            assert_eq!(
                parse(text).unwrap(),
                quotas(&[("007", 2 << 30), ("b", 2 << 30)])
            );
        }
        assert_eq!(parse("version: 1\ntenants:\n").unwrap(), Quotas::new());
    }

    #[test]
    fn what_is_saved_reads_back() {
        let odd = [
            ("null", 1),
            (" a: \"#\\ ", 1536),
            ("é\u{2028}\u{feff}", MAX_QUOTA),
            ("1e3", 1 << 50),
        ];
        for quotas in [quotas(&odd), Quotas::new()] {
            assert_eq!(parse(&render(&quotas)).unwrap(), quotas);
        }
        assert!(render(&quotas(&[("a", 200 << 30)])).ends_with("quota: 200GB\n"));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let good = policy("a", "1");
        let crowd: String = (1..MAX_TENANTS)
            .map(|n| format!("- {{name: {n}, quota: 1}}\n"))
            .collect();
        let mut mistakes = vec![
            (String::new(), "one policy"),
            (format!("{good}---\n{good}"), "one policy"),
            (good.replace("n: 1", "n: 2"), "line 1: the version"),
            (good.replace("quota", "qouta"), "line 4: expected"),
            (good.replace("  quota: 1\n", ""), "one is missing"),
            (
                format!("{good}  quota: 2"),
                "line 5: \"quota\" is there twice",
            ),
            (
                format!("{good}- {{name: a, quota: 1}}"),
                "line 5: the tenant \"a\"",
            ),
            (format!("{good}{crowd}"), "more than 4095"),
            (policy("_a", "1"), "line 3: \"_a\": a tenant's name"),
            (policy("''", "1"), "a name is empty"),
            (policy("&a [x]", "*a"), "line 4: an alias"),
            (policy(&"[".repeat(99), "1"), "line"),
        ];
        for quota in [
            "0",
            "-1",
            "1.5GB",
            "1,000",
            "2G",
            "1PB",
            "8388608TB",
            "0x10",
        ] {
            mistakes.push((policy("a", quota), "line 4: the quota"));
        }
        for (text, cause) in mistakes {
            let error = parse(&text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
