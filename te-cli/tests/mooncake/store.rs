//! The two stores do not mix, and kvferry says so at whichever end it is.

use std::net::TcpStream;

use te_testkit::{Port, Process, TIMEOUT, eventually};

use crate::kvferry::{command, serve};
use crate::wheel;

const REFUSAL: &str = "the other end belongs to Mooncake's store";

const THEIR_CLIENT: &str = "
import sys
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
print('setup gave', store.setup('127.0.0.1', 'P2PHANDSHAKE', 0, 1 << 20, 'tcp', '', sys.argv[1]))
";

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn our_master_names_mooncake_when_it_turns_their_client_away() {
    let (mut master, address) = serve("master --rpc_address=127.0.0.1 --rpc_port=0");
    let mut python = wheel::python();
    python.args(["-u", "-c", THEIR_CLIENT, &address]);
    let _client = Process::spawn(python);
    master.wait_for_line(REFUSAL);
}

#[test]
#[ignore = "needs Mooncake; `cargo xtask test mooncake` runs it"]
fn our_donor_names_mooncake_when_it_meets_their_master() {
    let (rpc, metrics) = (Port::reserve(), Port::reserve());
    let mut master = wheel::program("mooncake_master");
    master.args(["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"]);
    master.arg(format!("--rpc_port={}", rpc.number()));
    master.arg(format!("--metrics_port={}", metrics.number()));
    let _master = Process::spawn(master);
    eventually(TIMEOUT, || TcpStream::connect(rpc.address()).is_ok());

    let donor = format!(
        "node --protocol=tcp --capacity=1MiB --master={}",
        rpc.address()
    );
    Process::spawn(command(&donor)).wait_for_line(REFUSAL);
}
