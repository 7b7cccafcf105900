//! Both ends of the TCP data port.

#![cfg_attr(fuzzing, no_main)]

use arbitrary::Arbitrary;
use kvferry_fuzz::{Number, fuzz_target, with_stream};
use transport_core::{Access, Buffer, Operation, Request};
use transport_tcp::fuzzing;

const REGION_LEN: usize = 32 << 10;
const UNTOUCHED: u8 = 0;

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    Requests(Vec<Piece<'a>>),
    Replies {
        is_version_2: bool,
        /// Whether each is a write, and its length.
        requests: Vec<(bool, u8)>,
        replies: &'a [u8],
    },
    Greeting(&'a [u8]),
}

/// A part of what an initiator sends. It cannot guess addresses, so they are relative.
#[derive(Arbitrary, Debug)]
enum Piece<'a> {
    Header {
        region: u8,
        offset: Number,
        len: Number,
        opcode: u8,
    },
    Bytes(&'a [u8]),
    Filler(u16),
}

fuzz_target!(|input: Input<'_>| match input {
    Input::Requests(pieces) => serve(&pieces),
    Input::Replies {
        is_version_2,
        requests,
        replies,
    } => ask(is_version_2, &requests, replies),
    Input::Greeting(json) => {
        let frame = [&(json.len() as u16).to_le_bytes(), json].concat();
        with_stream(&frame.repeat(2), fuzzing::receive_greeting_and_answer);
    }
});

fn serve(pieces: &[Piece<'_>]) {
    let buffers = [Access::ReadWrite, Access::ReadOnly, Access::Local]
        .map(|access| Buffer::allocate(REGION_LEN, access).unwrap());
    let mut input = Vec::new();
    for piece in pieces {
        match *piece {
            Piece::Header {
                region,
                offset,
                len,
                opcode,
            } => {
                let base = buffers[usize::from(region) % buffers.len()].addr();
                let words = [len.get(), base.wrapping_add(offset.get()), opcode.into()];
                input.extend(words.map(u64::to_le_bytes).as_flattened());
            }
            Piece::Bytes(bytes) => input.extend(bytes),
            Piece::Filler(len) => input.extend(vec![!UNTOUCHED; len.into()]),
        }
    }
    let regions = buffers.each_ref().map(|buffer| buffer.region().clone());
    with_stream(&input, async |stream| {
        fuzzing::serve(stream, &regions).await
    });
    for unwritable in &buffers[1..] {
        assert!(unwritable.to_vec().unwrap() == [UNTOUCHED; REGION_LEN]);
    }
}

fn ask(is_version_2: bool, requests: &[(bool, u8)], replies: &[u8]) {
    let mut memory = Buffer::allocate(256 * requests.len() + 1, Access::Local).unwrap();
    let request = |&(is_write, len): &(bool, u8)| {
        let operation = [Operation::Read, Operation::Write][usize::from(is_write)];
        Request::new(operation, memory.split_to(usize::from(len) + 1), 0)
    };
    let batch = requests.iter().map(request).collect();
    let outcomes = with_stream(replies, async |stream| {
        fuzzing::exchange(stream, batch, is_version_2).await
    });
    assert_eq!(outcomes.len(), requests.len());
    let read = (outcomes.iter().zip(requests))
        .filter(|(outcome, (is_write, _))| outcome.result().is_ok() && !is_write)
        .map(|(outcome, _)| outcome.buffer().len());
    assert!(read.sum::<usize>() <= replies.len());
}
