//! Mooncake's ten methods that transfer. Each takes `target_hostname`, one range or lists of many,
//! the arguments of its row, and `transport_hint`. It calls a method of `State`, `or` gives a code.

/// Adds those methods to the others of `TransferEngine`, since a class has only one `#[pymethods]`.
macro_rules! with_transfer_methods {
    (impl TransferEngine { $($others:tt)* }) => {
        with_transfer_methods! {
            one {
                /// Writes to a peer. Returns 0 once the bytes are in its memory, or -1.
                transfer_sync_write() -> i32 = transfer(Write, None) or -1;
                /// Reads from a peer. Returns 0 or -1.
                transfer_sync_read() -> i32 = transfer(Read, None) or -1;
                /// Reads or writes, and then sends `notify`. Returns 0 if both worked, or -1.
                transfer_sync(opcode: TransferOpcode, notify: Option<TransferNotify> = None) -> i32
                    = transfer(opcode.into(), notify) or -1;
                /// Starts a write. Returns a batch id, or 0.
                transfer_submit_write() -> u64 = submit(Write) or 0;
            }
            many {
                /// `transfer_sync_write` for many ranges, in no particular order.
                batch_transfer_sync_write() -> i32 = transfer(Write, None) or -1;
                /// `transfer_sync_read` for many ranges, in no particular order.
                batch_transfer_sync_read() -> i32 = transfer(Read, None) or -1;
                /// `transfer_sync` for many ranges, in no particular order.
                batch_transfer_sync(opcode: TransferOpcode, notify: Option<TransferNotify> = None)
                    -> i32 = transfer(opcode.into(), notify) or -1;
                /// Starts writes. Returns a batch id, or 0.
                batch_transfer_async_write() -> u64 = submit(Write) or 0;
                /// Starts reads. Returns a batch id, or 0.
                batch_transfer_async_read() -> u64 = submit(Read) or 0;
                /// Starts reads or writes. Returns a batch id, or 0.
                batch_transfer_async(opcode: TransferOpcode) -> u64 = submit(opcode.into()) or 0;
            }
            $($others)*
        }
    };
    (
        one {$(
            #[$doc1:meta] $name1:ident($($arg1:ident: $type1:ty $(= $default1:tt)?),*) -> $code1:ty
                = $call1:ident($($with1:expr),*) or $failed1:literal;
        )*}
        many {$(
            #[$doc:meta] $name:ident($($arg:ident: $type:ty $(= $default:tt)?),*) -> $code:ty
                = $call:ident($($with:expr),*) or $failed:literal;
        )*}
        $($others:tt)*
    ) => {
        // `transport_hint` has no meaning in Mooncake's engine either.
        #[allow(clippy::too_many_arguments, unused_variables)]
        #[pymethods]
        impl TransferEngine {
            $($others)*
            $(
                #[$doc1]
                #[pyo3(signature = (
                    target_hostname, buffer, peer_buffer_address, length,
                    $($arg1 $(= $default1)?,)* transport_hint=""
                ))]
                fn $name1(
                    &self, py: Python<'_>, target_hostname: &str,
                    buffer: u64, peer_buffer_address: u64, length: usize,
                    $($arg1: $type1,)* transport_hint: &str,
                ) -> PyResult<$code1> {
                    let ranges = Ranges(target_hostname, &[buffer], &[peer_buffer_address], &[length]);
                    let work = |state: &State| state.$call1(py, ranges, $($with1),*);
                    self.call(py, stringify!($name1), |_| $failed1, work)
                }
            )*
            $(
                #[$doc]
                #[pyo3(signature = (
                    target_hostname, buffers, peer_buffer_addresses, lengths,
                    $($arg $(= $default)?,)* transport_hint=""
                ))]
                fn $name(
                    &self, py: Python<'_>, target_hostname: &str,
                    buffers: Vec<u64>, peer_buffer_addresses: Vec<u64>, lengths: Vec<usize>,
                    $($arg: $type,)* transport_hint: &str,
                ) -> PyResult<$code> {
                    let ranges = Ranges(target_hostname, &buffers, &peer_buffer_addresses, &lengths);
                    let work = |state: &State| state.$call(py, ranges, $($with),*);
                    self.call(py, stringify!($name), |_| $failed, work)
                }
            )*
        }
    };
}

pub(super) use with_transfer_methods;
