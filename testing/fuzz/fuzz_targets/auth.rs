//! The cluster secret's handshake and HTTP headers. The fuzzer does not know the secret.

#![cfg_attr(fuzzing, no_main)]

use kvferry_fuzz::{fuzz_target, with_stream};
use te_net::auth::{
    Secret, answer,
    digest::{Prover, Verifier},
    introduce,
};

fuzz_target!(|input: &[u8]| {
    let Some((parser, bytes)) = input.split_first() else {
        return;
    };
    let secret = Secret::new("what the fuzzer cannot guess").unwrap();
    match (parser, str::from_utf8(bytes)) {
        (0, _) => with_stream(bytes, async |mut stream| {
            assert!(answer(&mut stream, Some(&secret), "").await.is_err());
        }),
        (1, _) => with_stream(bytes, async |mut stream| {
            assert!(introduce(&mut stream, Some(&secret), "").await.is_err());
        }),
        (2, Ok(header)) => assert!(
            Verifier::new(secret)
                .check("GET", "/", Some(header))
                .is_err()
        ),
        (3, Ok(challenge)) => {
            let prover = Prover::new(secret);
            prover.hear(challenge);
            prover.authorization("GET", "/");
        }
        (4, Ok(text)) => _ = Secret::new(text),
        _ => {}
    }
});
