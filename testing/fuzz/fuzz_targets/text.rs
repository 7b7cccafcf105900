//! What people and the kernel write: addresses, settings, files and lists.

#![no_main]

use std::{fmt::Display, str::FromStr};

use libfuzzer_sys::{Corpus, fuzz_target};
use metadata::{Location, MasterAddress};
use te_cli::fuzzing as cli;
use transfer_engine::Protocols;
use transport_core::{Faults, MemoryLocation, PeerAddress, PriorityMatrix};

fuzz_target!(|input: &[u8]| -> Corpus {
    let Some((parser, Ok(text))) =
        (input.split_first()).map(|(it, rest)| (it, str::from_utf8(rest)))
    else {
        return Corpus::Reject;
    };
    match parser {
        0 => reads_back::<PeerAddress>(text),
        1 => reads_back::<Faults>(text),
        2 => reads_back::<MemoryLocation>(text),
        3 => reads_back::<Protocols>(text),
        // These are shown without their login, and so need not read back.
        4 => _ = text.parse::<Location>().map(|it| it.to_string()),
        5 => _ = text.parse::<MasterAddress>().map(|it| it.to_string()),
        6 => _ = text.parse::<PriorityMatrix>(),
        7 => _ = PeerAddress::with_default_port(text, 1),
        8 => transport_core::fuzzing::read_sysfs_list(text),
        9 => cli::respell_flags(text),
        10 => cli::read_settings(text),
        11 => cli::read_masters_file(text),
        12 => cli::read_trace(text),
        13 => cli::read_units(text),
        14 => store_master::fuzzing::read_policy_back(text.as_bytes()),
        _ => return Corpus::Reject,
    }
    Corpus::Keep
});

fn reads_back<T: FromStr + Display>(text: &str) {
    if let Ok(shown) = text.parse::<T>().map(|it| it.to_string()) {
        let again = shown.parse::<T>().map(|it| it.to_string());
        assert_eq!(again.ok(), Some(shown));
    }
}
