//! Slicing, results and their order, with the test standing in for a transport.

use std::time::Duration;

use proptest::prelude::*;
use transport_core::{
    Access, Buffer, Error, Operation, Protocol, Request, Span,
    provider::{Batch, InFlight, Slicer},
};

fn start(batch: Batch) -> InFlight {
    batch.start(Protocol::Tcp, |_, _, _, _, _, _| ())
}

fn request(operation: Operation, len: usize) -> Request {
    Request::new(
        operation,
        Buffer::allocate(len, Access::Local).unwrap(),
        0x1000,
    )
}

proptest! {
    #[test]
    fn slices_cover_each_byte_of_each_span_once(
        shapes in prop::collection::vec(prop::collection::vec((0..50_usize, 0..500_u64, 0..50_usize), 0..5), 0..8),
        max_len in 1..70_usize,
    ) {
        let pieces = Buffer::allocate(800, Access::Local).unwrap().into_chunks(100);
        let (mut requests, mut expected) = (Vec::new(), Vec::new());
        for (index, (spans, piece)) in shapes.iter().zip(pieces).enumerate() {
            for &(offset, remote, len) in spans {
                let local = piece.addr() + offset as u64;
                expected.extend((0..len as u64).map(|byte| (index, local + byte, remote + byte)));
            }
            let spans = spans.iter().map(|&(offset, remote, len)| Span::new(offset, remote, len));
            requests.push(Request::with_spans(Operation::Read, piece, spans));
        }

        let (batch, future) = Batch::new(requests);
        let (in_flight, mut slicer, mut seen) = (start(batch), Slicer::default(), Vec::new());
        while let Some(slice) = slicer.next(&in_flight, max_len) {
            prop_assert!((1..=max_len).contains(&slice.len));
            seen.extend((0..slice.len as u64).map(|byte| (slice.request, slice.local + byte, slice.remote + byte)));
            in_flight.landed(slice.request, slice.len);
        }
        prop_assert_eq!(in_flight.len(), expected.len());
        prop_assert_eq!(seen, expected);
        drop(in_flight);
        prop_assert!(future.wait().iter().all(|outcome| outcome.result().is_ok()));
    }

    #[test]
    fn a_paged_request_pairs_the_bytes_of_its_pages_in_as_few_spans_as_it_can(
        pages in prop::collection::vec((0..4_u32, 0..4_u32), 0..12),
    ) {
        let (local, remote): (Vec<_>, Vec<_>) = pages.iter().copied().unzip();
        let buffer = Buffer::allocate(12, Access::Local).unwrap();
        let request = Request::paged(Operation::Write, buffer, 100, 3, &local, &remote);

        let bytes_of = |(here, there): (u32, u32)| (0..3).map(move |at| (3 * here + at, 100 + 3 * there + at));
        let pairs_of = |span: Span| (0..span.len).map(move |at| ((span.offset + at) as u32, span.remote as u32 + at as u32));
        prop_assert!(request.spans().flat_map(pairs_of).eq(pages.iter().copied().flat_map(bytes_of)));
        let joints = pages.windows(2).filter(|it| it[1] == (it[0].0 + 1, it[0].1 + 1)).count();
        prop_assert_eq!((request.spans().count(), request.len()), (pages.len() - joints, 3 * pages.len()));
    }

    #[test]
    fn grouped_outcomes_come_back_in_the_order_given(
        destinations in prop::collection::vec(0..4_u8, 0..30),
    ) {
        let requests = (1..).zip(&destinations).map(|(len, &to)| (to, request(Operation::Read, len)));
        let (batches, future) = Batch::grouped(requests);
        for (destination, batch) in batches.into_iter().rev() {
            prop_assert!(!future.is_ready());
            start(batch).fail_rest(Error::Invalid(destination.to_string()));
        }

        let outcomes = future.wait();
        prop_assert_eq!(outcomes.len(), destinations.len());
        for ((len, destination), outcome) in (1..).zip(destinations).zip(outcomes) {
            prop_assert_eq!(outcome.buffer().len(), len);
            prop_assert_eq!(outcome.result().unwrap_err().to_string(), destination.to_string());
        }
    }
}

#[test]
fn the_future_waits_for_the_last_hold_on_the_memory() {
    let (batch, future) = Batch::new(vec![request(Operation::Read, 8)]);
    let in_flight = start(batch);
    in_flight.landed(0, 8);
    let nic = in_flight.clone();
    drop(in_flight);
    assert!(!future.wait_ready(Duration::from_millis(1)));
    drop(nic);
    assert!(future.is_ready());
}

#[test]
fn a_request_that_was_not_fully_accounted_for_fails() {
    let (batch, future) = Batch::new(vec![
        request(Operation::Read, 8),
        request(Operation::Write, 8),
    ]);
    start(batch).landed(0, 7);
    let outcomes = future.wait();
    assert!(matches!(outcomes[0].result(), Err(Error::Closed)));
    assert!(outcomes[1].result().unwrap_err().is_outcome_unknown());
}

#[test]
fn a_returned_batch_repeats_its_failures_but_no_write_that_may_land() {
    let (mut batch, future) = Batch::new((0..3).map(|_| request(Operation::Write, 8)).collect());
    batch.on_return(|mut batch| {
        assert!(batch.retry(|_, _| true));
        let again = start(batch);
        assert_eq!(again.len(), 8);
        again.landed(1, 8);
    });
    let in_flight = start(batch);
    in_flight.landed(0, 8);
    in_flight.fail(1, Error::Closed);
    in_flight.fail(2, Error::Closed);
    in_flight.fail(2, Error::Closed.with_unknown_outcome());
    drop(in_flight);

    let succeeded: Vec<_> = future
        .wait()
        .iter()
        .map(|outcome| outcome.result().is_ok())
        .collect();
    assert_eq!(succeeded, [true, true, false]);
}

#[test]
fn a_paged_request_with_bad_lists_fails_and_gives_its_buffer_back() {
    let paged = |page_len, local: &[u32], remote: &[u32]| {
        let buffer = Buffer::allocate(8, Access::Local).unwrap();
        Request::paged(
            Operation::Read,
            buffer,
            u64::MAX - 16,
            page_len,
            local,
            remote,
        )
    };
    let requests = vec![
        paged(4, &[0, 1], &[0]),
        paged(4, &[], &[0]),
        paged(4, &[2], &[0]),
        paged(usize::MAX, &[1, 2], &[0, 1]),
        paged(4, &[0], &[9]),
    ];
    let (batch, future) = Batch::new(requests);
    drop(batch);
    let outcomes = future.wait();
    assert!(outcomes.iter().all(|it| it.buffer().len() == 8));
    let errors: Vec<_> = outcomes.iter().map(|it| it.result().unwrap_err()).collect();
    use Error::{Invalid, OutOfBounds, OutOfRange};
    assert!(
        matches!(
            errors[..],
            [
                Invalid(_),
                Invalid(_),
                OutOfBounds { .. },
                OutOfBounds { .. },
                OutOfRange { .. }
            ]
        ),
        "{errors:?}"
    );
}
