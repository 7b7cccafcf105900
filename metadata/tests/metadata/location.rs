//! Connection strings as people type them.

use metadata::{Error, Location};
use proptest::{prelude::*, test_runner::RngSeed};

/// Checks how `typed` is understood or, if its back end is not in this build, refused.
#[track_caller]
fn check(typed: &str, understood: &str) {
    let missing = [
        ("redis", "redis", cfg!(feature = "redis")),
        ("etcd", "etcd", cfg!(feature = "etcd")),
        ("http", "http", cfg!(feature = "http")),
        ("rediss", "tls", cfg!(feature = "tls")),
        ("etcd://https", "tls", cfg!(feature = "tls")),
    ]
    .into_iter()
    .find(|(start, _, compiled)| understood.starts_with(start) && !compiled);
    match (typed.parse::<Location>(), missing) {
        (Ok(location), None) => assert_eq!(location.to_string(), understood),
        (Err(error), Some((_, feature, _))) => {
            assert!(error.to_string().contains(&format!("feature `{feature}`")));
        }
        (outcome, _) => panic!("{typed:?} gave {outcome:?}"),
    }
}

#[test]
fn every_form_is_understood() {
    check("P2PHANDSHAKE", "P2PHANDSHAKE");
    check("\u{feff} p2pHandshake\r\n", "P2PHANDSHAKE");
    check("memory://a", "memory://a");
    check("redis://host", "redis://host:6379");
    check("REDIS://[::1]:1/2", "redis://[::1]:1/2");
    check("redis://user:p@ss@host:1/", "redis://user:***@host:1");
    check("redis://:secret@host:1", "redis://:***@host:1");
    check("redis://secret@host:1", "redis://***@host:1");
    check("etcd://a:1, b:2;[::1]:3;", "etcd://a:1,b:2,[::1]:3");
    check("etcd://a,etcd://b:2,http://c:3/", "etcd://a:2379,b:2,c:3");
    check(
        "Rediss://:secret@host/2?CACert=/a%26b",
        "rediss://:***@host:6379/2",
    );
    check(
        "etcd://https://a;HTTPS://b:2/?key=/k&cert=/c",
        "etcd://https://a:2379,https://b:2",
    );
    check("a:1;b:80", "etcd://a:1,b:80");
    check("http://host:8080", "http://host:8080/metadata");
    check("Http://host:8080/other", "http://host:8080/other");
}

#[test]
fn mistakes_are_explained() {
    for (typed, explanation) in [
        ("", "use P2PHANDSHAKE"),
        ("P2PHANDSHAK", "use P2PHANDSHAKE"),
        ("zookeeper://host:1", "unknown scheme \"zookeeper\""),
        ("https://host/metadata", "etcd://https://HOST:PORT"),
        ("redis://host?cacert=/ca", "plain text; write rediss://"),
        ("etcd://a:1?cacert=/ca", "plain text; write https://"),
        ("etcd://https://a:1,b:2", "every member"),
        ("etcd://http://a:1,https://b:2", "every member"),
        ("etcd://unix://a:1", "member 1"),
        ("rediss://host?cert=/c", "both cert=FILE and key=FILE"),
        ("rediss://host?cacert=ca.pem", "absolute"),
        ("rediss://host?cacert=/a&cacert=/b", "at most once"),
        ("rediss://host?insecure=true", "cacert=FILE"),
        ("rediss://host#insecure", "a #"),
        ("redis://", "no host"),
        ("redis://host:65536", "invalid port"),
        ("redis://host/one", "database is not a number"),
        ("redis://user:a/b@host", "percent-encoded"),
        ("etcd://", "at least one"),
        ("etcd://a:1,b:x", "member 2"),
        ("etcd://a:1/path", "member 1"),
        ("etcd://user:password@a:1", "no user or password"),
        ("http://host/metadata?key=a", "query"),
        ("memory://", "needs a name"),
    ] {
        let error = typed.parse::<Location>().unwrap_err();
        assert!(matches!(error, Error::InvalidLocation { .. }), "{error}");
        assert!(error.to_string().contains(explanation), "{typed}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_password_is_never_shown_however_it_is_mistyped(
        scheme in "(redis://|redis:/|rediss://|etcd://|http://|reds://|)",
        user in "(user:|:|)",
        before in "[1a/?#@:%,; é]{0,3}",
        after in "[1a/?#@:%,; é]{0,3}",
    ) {
        let typed = format!("{scheme}{user}{before}secret{after}@host:1");
        // With no colon before it and one after it, the word is a user name.
        prop_assume!(!user.is_empty() || !after.contains(':'));
        let shown = format!("{:?}", typed.parse::<Location>());
        prop_assert!(!shown.contains("secret"), "{typed} gave {shown}");
    }
}
