//! Both ends of the same-host socket. The fuzzer does not know the secret.

#![cfg_attr(fuzzing, no_main)]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use kvferry_fuzz::{Number, fuzz_target, with_pair};
use te_net::auth::Secret;
use transport_core::{Access, Buffer, Memory, Region};
use transport_local::fuzzing;

const REGION_LEN: usize = 4 << 10;
const WISH_OPENING: &[u8] = b"\x89kvlocl1";

static REGIONS: LazyLock<[Region; 3]> =
    LazyLock::new(|| BUFFERS.each_ref().map(|it| it.region().clone()));
/// Only the first may be handed over, and only the last written.
static BUFFERS: LazyLock<[Buffer; 3]> = LazyLock::new(|| {
    let kinds = [
        (true, Access::ReadOnly),
        (true, Access::Local),
        (false, Access::ReadWrite),
    ];
    kinds.map(|(is_shared, access)| {
        let mut memory = Memory::allocate(REGION_LEN).unwrap();
        if is_shared {
            memory.share().unwrap();
        }
        Buffer::new(memory, access)
    })
});

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    Wish {
        has_secret: bool,
        pieces: Vec<Piece<'a>>,
    },
    Verdict(&'a [u8]),
    Orders(Vec<Piece<'a>>),
}

/// A part of what an initiator sends. It cannot guess addresses, so they are relative.
#[derive(Arbitrary, Debug)]
enum Piece<'a> {
    Opening,
    Address { region: u8, offset: Number },
    Number(Number),
    Bytes(&'a [u8]),
}

fuzz_target!(|input: Input<'_>| match input {
    Input::Wish { has_secret, pieces } => wish(has_secret, &pieces),
    Input::Orders(pieces) => orders(&pieces),
    // No files come with it.
    Input::Verdict(bytes) => with_pair(bytes, async |ours, _theirs| {
        assert!(!fuzzing::is_granted(ours).await);
    }),
});

fn encode(pieces: &[Piece<'_>]) -> Vec<u8> {
    let mut input = Vec::new();
    for piece in pieces {
        match *piece {
            Piece::Opening => input.extend(WISH_OPENING),
            Piece::Address { region, offset } => {
                let base = REGIONS[usize::from(region) % REGIONS.len()].addr();
                input.extend(base.wrapping_add(offset.get()).to_le_bytes());
            }
            Piece::Number(number) => input.extend(number.get().to_le_bytes()),
            Piece::Bytes(bytes) => input.extend(bytes),
        }
    }
    input
}

fn orders(pieces: &[Piece<'_>]) {
    with_pair(&encode(pieces), async |ours, mut theirs| {
        let drain = async { tokio::io::copy(&mut theirs, &mut tokio::io::sink()).await };
        let _ = tokio::join!(fuzzing::serve_channel(ours, &*REGIONS), drain);
    });
    for unwritable in &BUFFERS[..2] {
        assert!(unwritable.bytes().unwrap() == [0; REGION_LEN]);
    }
}

fn wish(has_secret: bool, pieces: &[Piece<'_>]) {
    let input = encode(pieces);
    let secret = has_secret.then(|| Secret::new("what the fuzzer cannot guess").unwrap());
    let is_granted = with_pair(&input, async |ours, theirs| {
        fuzzing::answer(ours, &*REGIONS, secret).await;
        fuzzing::is_granted(theirs).await
    });

    let start = REGIONS[0].addr();
    let [start, end] = [start, start + REGION_LEN as u64].map(u64::to_le_bytes);
    let is_due = !has_secret && input.starts_with(&[WISH_OPENING, &start, &end].concat());
    assert_eq!(is_granted, is_due);
}
