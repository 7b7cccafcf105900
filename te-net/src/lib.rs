//! How every port of kvferry listens, accepts, dials, limits its callers and decides who enters.
//! Not meant for use outside the project.
//!
//! A port is a [`Listener`] with an [`Admission`]. A caller [connects](connect) and
//! [introduces](auth::introduce) itself; the port [admits](Caller::admit) it, and tells any
//! [`Denial`] in its own protocol, which Mooncake's nodes may be speaking.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use te_net::{Admission, Listener, PortSpec, auth::Secret};
//! use tokio::io::AsyncWriteExt;
//!
//! let secret = Some(Secret::new("correct horse battery staple")?);
//! let admission = Admission { secret: secret.clone(), ..Admission::default() };
//! let spec = PortSpec { name: "the demo's port", max_connections: 16 };
//! let listener = Listener::bind(spec, "127.0.0.1:0", admission).await?;
//!
//! let mut outgoing = te_net::connect(listener.local_addr()?).await?;
//! let (mut incoming, caller) = listener.accept().await;
//! let call = async {
//!     te_net::auth::introduce(&mut outgoing, secret.as_ref(), "demo").await?;
//!     Ok(outgoing.write_all(b"hello...").await?)
//! };
//! let ((), opening) = tokio::try_join!(call, caller.admit(&mut incoming, "demo"))?;
//! assert_eq!((&opening.bytes, opening.denial), (b"hello...", None));
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod admission;
pub mod auth;
mod denial;
mod dial;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
#[cfg(feature = "http")]
pub mod http;
mod listener;
mod networks;
mod open_files;
mod socket_table;
pub mod text;
pub mod unix;
mod user;

pub use admission::Admission;
pub use denial::{Denial, Error};
pub use dial::{connect, wait_for};
pub use listener::{Caller, Listener, Opening, PortSpec, Socket, close_gently, listen};
pub use networks::{InvalidNetwork, TrustedNetworks};
pub use socket_table::listeners;
