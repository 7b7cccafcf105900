//! The private parsers, for the targets in `testing/fuzz`.

use tokio::net::TcpStream;

use crate::greeting::{self, Answer, Greeting};
pub use crate::{initiator::fuzzing::exchange, target::fuzzing::serve};

/// Reads one message as a greeting, and the next as its answer.
pub async fn receive_greeting_and_answer(mut stream: TcpStream) {
    let _ = Greeting::receive(&mut stream).await;
    let _ = greeting::receive::<Answer>(&mut stream).await;
}
