//! The publisher's side of ZeroMQ's wire protocol, ZMTP 3.0 and 3.1, with the NULL mechanism.

use bytes::{Buf, BufMut, BytesMut};

/// A subscriber sends only its properties, topics and pings.
const MAX_FRAME_BYTES: u64 = 8 << 10;

const GREETING_BYTES: usize = 64;
const MAX_PING_CONTEXT_BYTES: usize = 16;

// The flags of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

/// What a subscriber's bytes call for.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Send it these.
    Reply(Vec<u8>),
    /// It wants the empty topic, which is the only one that matches a message.
    Subscribe,
    Cancel,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Error {
    #[error("it does not speak ZMTP 3, as ZeroMQ 4 and later do")]
    Version,
    #[error("it wants a security mechanism, and there is only NULL")]
    Mechanism,
    #[error("it is not a SUB or XSUB socket")]
    SocketType,
    #[error("it sent a frame of more than {MAX_FRAME_BYTES} bytes")]
    TooLong,
    #[error("it sent a malformed frame")]
    Malformed,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Decoder {
    #[default]
    Greeting,
    Handshake,
    BetweenMessages,
    WithinMessage,
}

impl Decoder {
    /// Takes frames from `input` until one calls for something, or no whole one is left.
    pub(crate) fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Request>, Error> {
        if *self == Self::Greeting {
            if !take_greeting(input)? {
                return Ok(None);
            }
            *self = Self::Handshake;
        }
        while let Some((flags, body)) = take_frame(input)? {
            let request = match flags & COMMAND {
                0 => self.on_message(flags, &body)?,
                _ => self.on_command(&body)?,
            };
            if request.is_some() {
                return Ok(request);
            }
        }
        Ok(None)
    }

    /// In 3.0 a subscription is a message.
    fn on_message(&mut self, flags: u8, body: &[u8]) -> Result<Option<Request>, Error> {
        let request = match (*self, body) {
            (Self::Handshake, _) => return Err(Error::Malformed),
            (Self::BetweenMessages, [1]) => Some(Request::Subscribe),
            (Self::BetweenMessages, [0]) => Some(Request::Cancel),
            _ => None,
        };
        *self = match flags & MORE {
            0 => Self::BetweenMessages,
            _ => Self::WithinMessage,
        };
        Ok(request)
    }

    fn on_command(&mut self, body: &[u8]) -> Result<Option<Request>, Error> {
        let (name, data) = split_name(body).ok_or(Error::Malformed)?;
        Ok(match (*self, name, data) {
            (Self::Handshake, b"READY", properties) => {
                if !matches!(socket_type(properties), Some(b"SUB" | b"XSUB")) {
                    return Err(Error::SocketType);
                }
                *self = Self::BetweenMessages;
                Some(command(b"\x05READY\x0bSocket-Type\0\0\0\x03PUB"))
            }
            (Self::Handshake, ..) => return Err(Error::Malformed),
            (_, b"SUBSCRIBE", []) => Some(Request::Subscribe),
            (_, b"CANCEL", []) => Some(Request::Cancel),
            // The first two bytes are a time to live.
            (_, b"PING", [_, _, context @ ..]) => {
                let context = &context[..context.len().min(MAX_PING_CONTEXT_BYTES)];
                Some(command(&[b"\x04PONG", context].concat()))
            }
            _ => None,
        })
    }
}

/// What opens a connection: the signature, version 3.1 and the mechanism.
pub(crate) fn greeting() -> [u8; GREETING_BYTES] {
    let mut greeting = [0; GREETING_BYTES];
    greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL");
    greeting
}

/// All that is said to a subscriber that is turned away.
pub(super) fn refusal(reason: &str) -> Vec<u8> {
    let reason = &reason.as_bytes()[..reason.len().min(u8::MAX.into())];
    let mut output = greeting().to_vec();
    put_frame(
        &mut output,
        COMMAND,
        &[b"\x05ERROR", &[reason.len() as u8][..], reason].concat(),
    );
    output
}

pub(super) fn put_message(output: &mut Vec<u8>, frames: &[&[u8]]) {
    for (at, frame) in frames.iter().enumerate() {
        let flags = if at + 1 < frames.len() { MORE } else { 0 };
        put_frame(output, flags, frame);
    }
}

fn put_frame(output: &mut Vec<u8>, flags: u8, body: &[u8]) {
    match u8::try_from(body.len()) {
        Ok(len) => output.extend([flags, len]),
        Err(_) => {
            output.put_u8(flags | LONG);
            output.put_u64(body.len() as u64);
        }
    }
    output.extend(body);
}

fn command(body: &[u8]) -> Request {
    let mut frame = Vec::new();
    put_frame(&mut frame, COMMAND, body);
    Request::Reply(frame)
}

/// Says whether it was whole. An earlier version's is shorter, and is refused as soon as that shows.
fn take_greeting(input: &mut BytesMut) -> Result<bool, Error> {
    let breaks = |at: usize, rule: fn(u8) -> bool| input.get(at).is_some_and(|&it| !rule(it));
    if breaks(0, |it| it == 0xff) || breaks(9, |it| it & 1 == 1) || breaks(10, |it| it >= 3) {
        return Err(Error::Version);
    }
    if input.len() < GREETING_BYTES {
        return Ok(false);
    }
    let mechanism = 12..32;
    if input[mechanism.clone()] != greeting()[mechanism] {
        return Err(Error::Mechanism);
    }
    input.advance(GREETING_BYTES);
    Ok(true)
}

fn take_frame(input: &mut BytesMut) -> Result<Option<(u8, BytesMut)>, Error> {
    let mut rest = &input[..];
    let Ok(flags) = rest.try_get_u8() else {
        return Ok(None);
    };
    if flags & !(MORE | LONG | COMMAND) != 0 {
        return Err(Error::Malformed);
    }
    match rest.try_get_uint(if flags & LONG == 0 { 1 } else { 8 }) {
        Ok(len) if len > MAX_FRAME_BYTES => Err(Error::TooLong),
        Ok(len) if len as usize <= rest.len() => {
            input.advance(input.len() - rest.len());
            Ok(Some((flags, input.split_to(len as usize))))
        }
        _ => Ok(None),
    }
}

fn split_name(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = bytes.split_first()?;
    rest.split_at_checked(len.into())
}

fn socket_type(mut properties: &[u8]) -> Option<&[u8]> {
    loop {
        let (name, mut rest) = split_name(properties)?;
        let len = rest.try_get_u32().ok()?;
        let (value, rest) = rest.split_at_checked(len as usize)?;
        if name.eq_ignore_ascii_case(b"Socket-Type") {
            return Some(value);
        }
        properties = rest;
    }
}

/// All that `bytes` call for when they arrive in pieces of `len`, and the error that ends them.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn decode_in_pieces(bytes: &[u8], len: usize) -> (Vec<Request>, Option<Error>) {
    let (mut decoder, mut input, mut requests) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in bytes.chunks(len) {
        input.extend_from_slice(piece);
        while let Some(request) = decoder.decode(&mut input).transpose() {
            match request {
                Ok(request) => requests.push(request),
                Err(error) => return (requests, Some(error)),
            }
        }
        assert!(input.len() as u64 <= MAX_FRAME_BYTES + 9);
    }
    (requests, None)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const READY: &[u8] = b"\x04\x26\x05READY\x08Identity\0\0\0\0\x0bsocket-type\0\0\0\x03SUB";

    /// A subscription in each version's way, among frames that call for nothing.
    fn session() -> Vec<u8> {
        let frames: [&[u8]; _] = [
            &greeting(),
            READY,
            b"\x00\x02\x01t\x04\x0b\x09SUBSCRIBEt\x04\x04\x03NEW",
            b"\x01\x01m\x00\x01\x01",
            b"\x00\x01\x01\x02\0\0\0\0\0\0\0\x01\x00",
            b"\x04\x0a\x09SUBSCRIBE\x04\x09\x04PING\0\0hi\x04\x07\x06CANCEL",
        ];
        frames.concat()
    }

    #[test]
    fn subscriptions_of_both_versions_are_taken_and_pings_answered() {
        use Request::{Cancel, Reply, Subscribe};
        let ready = Reply(b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB".into());
        let pong = Reply(b"\x04\x07\x04PONGhi".into());
        let requests = vec![ready, Subscribe, Cancel, Subscribe, pong, Cancel];
        assert_eq!(decode_in_pieces(&session(), 1), (requests, None));
    }

    #[test]
    fn what_is_no_subscriber_is_refused_with_the_reason() {
        let greeted = |frames: &[u8]| [&greeting(), frames].concat();
        let mut plain = greeting();
        plain[12..17].copy_from_slice(b"PLAIN");
        let push = b"\x04\x1a\x05READY\x0bSocket-Type\0\0\0\x04PUSH";
        for (bytes, error) in [
            (b"GET".to_vec(), Error::Version),
            (b"\xff\0\0\0\0\0\0\0\x01\x7f\x01".to_vec(), Error::Version),
            (plain.to_vec(), Error::Mechanism),
            (greeted(push), Error::SocketType),
            (greeted(b"\x00\x01\x01"), Error::Malformed),
            (greeted(b"\x04\x00"), Error::Malformed),
            (greeted(b"\x06\0\0\0\0\0\0\x20\x01"), Error::TooLong),
        ] {
            assert_eq!(decode_in_pieces(&bytes, 1), (Vec::new(), Some(error)));
        }
    }

    proptest! {
        #[test]
        fn damaged_bytes_mean_the_same_however_they_arrive(
            damage in prop::collection::vec((any::<Index>(), any::<u8>()), 1..4),
            len in 1..20_usize,
        ) {
            let mut bytes = session();
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            prop_assert_eq!(decode_in_pieces(&bytes, len), decode_in_pieces(&bytes, usize::MAX));
        }
    }
}
