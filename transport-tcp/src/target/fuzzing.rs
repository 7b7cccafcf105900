use tokio::net::TcpStream;
use transport_core::{Identity, Region};

use super::{Session, Target};

/// Serves the frames of `stream` from `regions`.
pub async fn serve(stream: TcpStream, regions: &[Region]) {
    let target = Target::new(Identity::new("target").incarnation, &Default::default());
    target.shared.offers.add(regions).unwrap();
    let _ = Session::new(stream, &target.shared, None, &[]).run().await;
}
