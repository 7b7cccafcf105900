//! The behaviour that every transport must have, as a test suite.
//!
//! Give [`conformance_tests!`](crate::conformance_tests) an async function that starts the
//! transport, and any attributes to put on each test:
//!
//! ```
//! # use std::sync::Arc;
//! # use transport_core::{Identity, Transport, conformance::Side};
//! async fn start(identity: Identity, side: Side) -> Arc<dyn Transport> {
//!     // …
//! #   unreachable!()
//! }
//!
//! transport_core::conformance_tests!(start);
//! ```
//!
//! If the transport needs a [`Handshake`](crate::Handshake), the function returns a [`Started`].
//! Buffers are in host memory, unless a second argument, a `fn(Side, usize) -> Memory`, makes them.

mod access;
mod crashes;
mod data;
mod fallback;
mod lifetime;
mod pair;

pub use fallback::Fallback;
pub use pair::{Side, Started};

/// Defines one test for each case of the [suite](crate::conformance).
#[macro_export]
macro_rules! conformance_tests {
    ($(#[$attribute:meta])* $start:path) => {
        $crate::conformance_tests!($(#[$attribute])* $start, $crate::conformance::cases::on_host);
    };
    ($(#[$attribute:meta])* $start:path, $allocate:expr) => {
        $crate::conformance_tests! { @each [$(#[$attribute])*] $start, $allocate;
            what_is_written_has_landed_and_reads_back
            spans_scatter_and_gather
            the_buffers_of_an_object_are_one_request
            outcomes_keep_the_order_of_requests
            empty_work_succeeds
            threads_share_a_link_and_wait_without_a_runtime
            a_bad_range_fails_alone
            peers_get_only_the_access_that_was_registered
            registration_is_all_or_nothing
            nothing_lands_after_unregistering
            nothing_lands_after_a_fence
            another_incarnation_of_the_peer_takes_no_write
            a_cancelled_batch_lets_go_of_its_buffers
            a_dropped_future_disturbs_no_other
            a_batch_outlives_its_link
            shutdown_fails_requests
            a_frozen_writer_is_fenced
            a_writer_that_has_gone_is_fenced
            a_frozen_target_lands_no_wrong_byte_when_it_wakes
            nothing_lands_in_a_target_that_has_stopped
        }
    };
    (@each $attributes:tt $start:path, $allocate:expr; $($case:ident)*) => {
        $($crate::conformance_tests!(@one $attributes $start, $allocate, $case);)*
    };
    (@one [$($attribute:tt)*] $start:path, $allocate:expr, $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            use $crate::conformance::cases;
            cases::run($start, $allocate, cases::$case);
        }
    };
}

/// What the macro expands to. Not part of the API.
#[doc(hidden)]
pub mod cases {
    pub use super::{
        access::*,
        crashes::*,
        data::*,
        lifetime::*,
        pair::{on_host, run},
    };
}
