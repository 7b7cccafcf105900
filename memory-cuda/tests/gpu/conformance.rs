//! The transports' own suite over TCP, with the buffers of either end or both on a GPU.

#![allow(unreachable_pub)]

#[path = "../../../transport-core/src/conformance/access.rs"]
mod access;
#[path = "../../../transport-core/src/conformance/data.rs"]
mod data;
#[path = "../../../transport-core/src/conformance/lifetime.rs"]
mod lifetime;

#[allow(dead_code)]
mod on_host {
    include!("../../../transport-core/src/conformance/pair.rs");

    impl Pair {
        pub(super) fn share(&self) -> Self {
            Self {
                initiator: self.initiator.clone(),
                target: self.target.clone(),
                identity: self.identity.clone(),
            }
        }
    }
}

/// What the cases take for their pair: the suite's, with another way to allocate.
mod pair {
    use super::on_host;
    pub(super) use super::on_host::{assert_holds, noise};
    use crate::{Access, Buffer, Place, Transport};

    pub struct Pair(pub(super) on_host::Pair, pub(super) [Place; 2]);

    impl Pair {
        pub(super) async fn local(&self, bytes: &[u8]) -> Buffer {
            holding(
                &*self.initiator,
                self.1[0].allocate(bytes.len(), Access::Local),
                bytes,
            )
            .await
        }

        pub(super) async fn offered(&self, bytes: &[u8], access: Access) -> Buffer {
            holding(
                &*self.target,
                self.1[1].allocate(bytes.len(), access),
                bytes,
            )
            .await
        }
    }

    impl std::ops::Deref for Pair {
        type Target = on_host::Pair;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    async fn holding(transport: &dyn Transport, mut buffer: Buffer, bytes: &[u8]) -> Buffer {
        buffer.copy_in(0, bytes).unwrap();
        let regions = [buffer.region().clone()];
        transport.register(&regions).await.unwrap();
        buffer
    }
}

use std::sync::Arc;

use transport_tcp::{TcpConfig, TcpTransport};

use self::{access::*, data::*, lifetime::*};
use crate::{
    Identity,
    Place::{Gpu, Host},
    Transport,
};

async fn start(identity: Identity, _: on_host::Side) -> Arc<dyn Transport> {
    let transport = TcpTransport::bind(&identity, TcpConfig::default());
    Arc::new(transport.await.unwrap())
}

fn check(case: impl AsyncFn(&pair::Pair)) {
    for places in [[Gpu(0), Host], [Host, Gpu(1)], [Gpu(2), Gpu(3)]] {
        println!("initiator and target in {places:?}");
        on_host::run(start, async |it| {
            case(&pair::Pair(it.share(), places)).await
        });
    }
}

macro_rules! cases {
    ($($case:ident)*) => {
        mod tcp {
            $(#[test]
            fn $case() {
                super::check(super::$case);
            })*
        }
    };
}

// A case that is missing here is reported as dead code.
cases! {
    what_is_written_has_landed_and_reads_back
    spans_scatter_and_gather
    outcomes_keep_the_order_of_requests
    empty_work_succeeds
    threads_share_a_link_and_wait_without_a_runtime
    a_bad_range_fails_alone
    peers_get_only_the_access_that_was_registered
    registration_is_all_or_nothing
    nothing_lands_after_unregistering
    nothing_lands_after_a_fence
    another_life_of_the_peer_takes_no_write
    a_cancelled_batch_lets_go_of_its_buffers
    a_dropped_future_disturbs_no_other
    a_batch_outlives_its_link
    shutdown_fails_requests
}
