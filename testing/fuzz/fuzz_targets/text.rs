//! What people, the kernel and the metadata stores write: addresses, settings, files and lists.

#![cfg_attr(fuzzing, no_main)]

use std::{fmt::Display, str::FromStr};

use kvferry_fuzz::fuzz_target;
use metadata::{Location, MasterAddress};
use store_donor::mooncake::parse_size;
use store_protocol::Tenant;
use te_cli::fuzzing as cli;
use te_net::{TrustedNetworks, auth::Token};
use transfer_engine::Protocols;
use transport_core::{Faults, MemoryLocation, PeerAddress, PriorityMatrix};

fuzz_target!(|input: &[u8]| {
    let Some((parser, Ok(text))) =
        (input.split_first()).map(|(it, rest)| (it, str::from_utf8(rest)))
    else {
        return;
    };
    match parser {
        0 => reads_back::<PeerAddress>(text),
        1 => reads_back::<Faults>(text),
        2 => reads_back::<MemoryLocation>(text),
        3 => reads_back::<Protocols>(text),
        4 => keeps_its_tls::<Location>(text),
        5 => keeps_its_tls::<MasterAddress>(text),
        6 => _ = text.parse::<PriorityMatrix>(),
        7 => _ = PeerAddress::with_default_port(text, 1),
        8 => transport_core::fuzzing::read_sysfs_list(text),
        9 => cli::respell_flags(text),
        10 => cli::read_settings(text),
        11 => cli::read_masters_file(text),
        12 => cli::read_trace(text),
        13 => cli::read_units(text),
        14 => store_master::fuzzing::read_policy_back(text.as_bytes()),
        15 => cli::read_flag_file(text),
        16 => te_net::fuzzing::read_socket_table(text),
        17 => reads_back::<Tenant>(text),
        18 => token_is_shown(text),
        19 => assert_eq!(
            parse_size(text),
            parse_size(&format!(" {}\r\n", text.to_ascii_uppercase()))
        ),
        20 => metadata::fuzzing::read_election_keys(text.as_bytes()),
        21 => metadata::fuzzing::read_replicas(text),
        22 => reads_back::<TrustedNetworks>(text),
        _ => {}
    }
});

fn reads_back<T: FromStr + Display>(text: &str) {
    if let Ok(shown) = text.parse::<T>().map(|it| it.to_string()) {
        let again = shown.parse::<T>().map(|it| it.to_string());
        assert_eq!(again.ok(), Some(shown));
    }
}

fn keeps_its_tls<T: FromStr + Display>(text: &str) {
    let Ok(shown) = text.parse::<T>().map(|it| it.to_string()) else {
        return;
    };
    let typed = text.to_ascii_lowercase();
    let typed = typed.trim_start_matches(|it: char| !it.is_ascii_alphanumeric());
    let asks_for_tls = match shown.split_once("://") {
        Some(("redis" | "rediss", _)) => typed.starts_with("rediss://"),
        Some(("etcd", _)) => typed.split('?').next().unwrap().contains("https://"),
        _ => return,
    };
    let has_tls = shown.starts_with("rediss://") || shown.starts_with("etcd://https://");
    assert_eq!(has_tls, asks_for_tls);
    assert!(has_tls || !typed.contains('?') || typed.contains("?cluster="));
    // A login is not shown.
    if !typed.contains('@') {
        reads_back::<T>(text);
    }
}

fn token_is_shown(text: &str) {
    if let Ok(token) = text.parse::<Token>() {
        assert!(token.is_shown_by(&token.authorization()));
        assert!(!token.is_shown_by(&(token.authorization() + "x")));
    }
}
