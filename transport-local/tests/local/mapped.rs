//! What goes through a mapping, and when that ends.

use std::{iter, sync::Arc};

use te_testkit::assert_pattern;
use transport_core::{
    Access, Buffer, Error, Identity, Link, LinkToken, Operation, Protocol, Remote, Request,
    SegmentDescriptor, Span, Transport, conformance::Side,
};
use transport_local::{LocalConfig, Secret};

use crate::{LEN, Node, assert_fails, read_of, run, shared, start};

async fn pair() -> (Node, Node) {
    let config = LocalConfig::default;
    (Node::start(config()).await, Node::start(config()).await)
}

fn link(reader: &Node, descriptor: SegmentDescriptor) -> Arc<dyn Link> {
    reader.transport.open(Remote::new(descriptor)).unwrap()
}

#[tokio::test]
async fn only_reads_that_no_mapping_can_serve_fall_back() {
    let identity = Identity::new("target");
    let target = start(identity.clone(), Side::Target).await;
    let reader = start(Identity::new("reader"), Side::Initiator).await;
    let open = Buffer::new(shared(Side::Target, 8), Access::ReadWrite);
    let private = Buffer::allocate(8, Access::ReadWrite).unwrap();
    let regions = [&open, &private].map(|buffer| buffer.region().clone());
    target.register(&regions).await.unwrap();
    let mut descriptor = SegmentDescriptor::new(&identity);
    target.describe(&mut descriptor);
    let remote = Remote::new(descriptor);
    let token = LinkToken {
        epoch: 1,
        serial: 1,
    };
    let [plain, fenceable] =
        [remote.clone(), remote.with_token(token)].map(|it| reader.open(it).unwrap());

    for (link, operation, buffer, protocol) in [
        (&plain, Operation::Read, &open, Protocol::Local),
        (&plain, Operation::Write, &open, Protocol::Local),
        (&fenceable, Operation::Write, &private, Protocol::Local),
        (&plain, Operation::Read, &private, Protocol::Tcp),
        (&fenceable, Operation::Read, &open, Protocol::Tcp),
    ] {
        let local = Buffer::allocate(8, Access::Local).unwrap();
        let outcome = run(link, Request::new(operation, local, buffer.addr())).await;
        outcome.result().unwrap();
        assert_eq!(outcome.protocol(), Some(protocol));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn unregistering_ends_the_reads_of_that_region_until_it_is_registered_again() {
    let (reader, target) = pair().await;
    let going = target.offer(1, Access::ReadOnly).await;
    let staying = target.offer(2, Access::ReadOnly).await;
    let link = link(&reader, target.descriptor());
    let both = || vec![read_of(going.addr(), LEN), read_of(staying.addr(), LEN)];
    for (seed, outcome) in (1..).zip(link.transfer(both()).await) {
        assert_pattern(seed, 0, outcome.into_result().unwrap().bytes().unwrap());
    }

    let spans = iter::repeat_n(Span::new(0, going.addr(), LEN), 1 << 12);
    let long = Request::with_spans(Operation::Read, read_of(0, LEN).into_buffer(), spans);
    let under_way = link.transfer(vec![long, read_of(staying.addr(), LEN)]);
    let regions = [going.region().clone()];
    target.transport.unregister(&regions).await.unwrap();
    for outcomes in [under_way.await, link.transfer(both()).await] {
        assert_fails!(outcomes[0], Error::OutOfRange { .. });
        assert_pattern(2, 0, outcomes[1].buffer().bytes().unwrap());
        outcomes[1].result().unwrap();
    }

    target.transport.register(&regions).await.unwrap();
    let again = run(&link, read_of(going.addr() + 3, 100)).await;
    assert_pattern(1, 3, again.into_result().unwrap().bytes().unwrap());
}

#[tokio::test]
async fn a_descriptor_that_claims_too_much_gets_nothing() {
    let (reader, target) = pair().await;
    let own = target.offer(1, Access::Local).await;
    let offered = target.offer(2, Access::ReadOnly).await;
    let mut descriptor = target.descriptor();
    let range = |buffer: &Buffer, len| buffer.addr()..buffer.addr() + len as u64;
    assert_eq!(descriptor.shared, Some(vec![range(&offered, LEN)]));

    descriptor.shared = Some(vec![range(&own, LEN), range(&offered, 2 * LEN), 8..8]);
    let link = link(&reader, descriptor);
    for addr in [own.addr(), offered.addr() + LEN as u64] {
        assert_fails!(run(&link, read_of(addr, 8)).await, Error::OutOfRange { .. });
    }
    assert_fails!(run(&link, read_of(8, 8)).await, Error::Unsupported { .. });
}

#[tokio::test]
async fn memory_is_handed_over_only_between_ends_with_the_same_secret() {
    let with = async |letter: &str| {
        let mut config = LocalConfig::default();
        config.secret = Secret::new(&letter.repeat(16)).ok();
        Node::start(config).await
    };
    for (ours, theirs) in [("a", "a"), ("b", "a"), ("", "a"), ("a", "")] {
        let (reader, target) = (with(ours).await, with(theirs).await);
        let offered = target.offer(1, Access::ReadOnly).await;
        let link = link(&reader, target.descriptor());
        let outcome = run(&link, read_of(offered.addr(), 64)).await;
        if ours == theirs {
            assert_pattern(1, 0, outcome.into_result().unwrap().bytes().unwrap());
        } else {
            assert_fails!(outcome, Error::Denied { .. });
            assert_eq!(outcome.buffer().bytes().unwrap(), [0; 64]);
            let (next, _) = transport_core::provider::Batch::new(vec![read_of(offered.addr(), 64)]);
            assert!(!link.takes(&next));
        }
    }
}

/// A copy that kept its threads would keep them for 20 GiB.
#[tokio::test]
async fn a_long_copy_holds_up_neither_its_submitter_nor_a_later_batch() {
    let (reader, target) = pair().await;
    let offered = target.offer(1, Access::ReadOnly).await;
    let link = link(&reader, target.descriptor());
    let whole = async || run(&link, read_of(offered.addr(), LEN)).await.into_result();

    let spans = iter::repeat_n(Span::new(0, offered.addr(), LEN), 1 << 12);
    let long = Request::with_spans(Operation::Read, whole().await.unwrap(), spans);
    let long = link.transfer(vec![long]);
    assert_pattern(1, 0, whole().await.unwrap().bytes().unwrap());
    assert!(!long.is_ready());

    reader.transport.shutdown().await;
    assert_fails!(long.await[0], Error::Closed);
    assert_fails!(run(&link, read_of(offered.addr(), 8)).await, Error::Closed);
}
