//! Requests that are neighbours in the target, and so share frames.

use transport_core::{
    Access, Buffer, Error, Identity, Operation, Remote, Request, SegmentDescriptor, Transport,
};
use transport_tcp::{TcpConfig, TcpTransport};

/// Enough of them for several frames, at a length that fits no limit evenly.
const PAGES: usize = 700;
const PAGE_LEN: usize = 4099;

fn page_of(nth: usize) -> Vec<u8> {
    (0..PAGE_LEN).map(|at| ((nth + at) % 251) as u8).collect()
}

#[tokio::test]
async fn each_neighbour_gets_its_own_bytes_and_only_one_outside_the_region_fails() {
    let identity = Identity::new("target");
    let bind = |identity| TcpTransport::bind(identity, TcpConfig::default());
    let target = bind(&identity).await.unwrap();
    let offered = Buffer::allocate(PAGES * PAGE_LEN, Access::ReadWrite).unwrap();
    target.register(&[offered.region().clone()]).await.unwrap();
    let mut descriptor = SegmentDescriptor::new(&identity);
    target.describe(&mut descriptor);
    let other = Identity::new("initiator");
    let initiator = bind(&other).await.unwrap();

    for operation in [Operation::Write, Operation::Read] {
        let request = |nth| {
            let mut page = Buffer::allocate(PAGE_LEN, Access::Local).unwrap();
            if operation == Operation::Write {
                page.copy_in(0, &page_of(nth)).unwrap();
            }
            Request::new(operation, page, offered.addr() + (nth * PAGE_LEN) as u64)
        };
        let link = initiator.open(Remote::new(descriptor.clone())).unwrap();
        let mut outcomes = link.transfer((0..=PAGES).map(request).collect()).await;

        let outside = outcomes.pop().unwrap();
        assert!(matches!(outside.result(), Err(Error::OutOfRange { .. })));
        for (nth, outcome) in outcomes.into_iter().enumerate() {
            assert!(outcome.into_result().unwrap().to_vec().unwrap() == page_of(nth));
        }
    }
    assert!(offered.to_vec().unwrap() == Vec::from_iter((0..PAGES).flat_map(page_of)));
}
