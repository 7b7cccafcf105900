//! Runs every example that `build.rs` found. `cargo xtask test examples` provides the network
//! namespace, for the fixed addresses of the docs, and a Python that has the package.

use std::process::Command;
use std::{env, fs};

use te_testkit::{Process, Redis, StateHome, TIMEOUT, gpu};

const HINT: &str = "run this test with `cargo xtask test examples`";

/// This example is a test.
#[allow(clippy::all)]
mod testing {
    include!(concat!(env!("OUT_DIR"), "/docs/testing-1.rs"));
}

#[test]
#[ignore = "needs a network namespace; `cargo xtask test examples` runs it"]
fn the_released_examples_work() {
    let links = output(Command::new("ip").args(["-brief", "link", "show", "up"]));
    assert!(links.lines().all(|it| it.starts_with("lo ")), "{HINT}");
    output(Command::new("ip").args(["address", "add", "10.0.0.2/32", "dev", "lo"]));

    for name in include_str!(concat!(env!("OUT_DIR"), "/names")).lines() {
        println!("--- {name}");
        check(&Example {
            name,
            state: StateHome::create(),
        });
    }
}

fn check(example: &Example) {
    match example.name {
        "docs/engine-1.rs"
        | "docs/gpu-1.rs"
        | "docs/metrics-1.rs"
        | "docs/store-2.rs"
        | "transport-local/examples/local_read.rs" => example.rust(&[], ""),
        "docs/store-1.rs" => example.rust(&[], "4096 bytes"),
        "memory-cuda/examples/gpu_write.rs" => example.rust(&[], "wrote from GPU 0"),
        "metadata/examples/discover.rs" => {
            example.rust(&[], "a second claim is refused");
            example.rust(&[&Redis::start().url()], "a second claim is refused");
        }
        "store-client/examples/prefetch.rs" => example.rust(&[], "gets_per_second"),
        "store-master/examples/embedded.rs" => example.rust(&[], "listening on"),
        "te-metrics/examples/serve.rs" => example.rust(&[], "memcpy"),
        "transfer-engine/examples/push_pages.rs" => example.rust(&[], "request-1 is done"),
        "transport-rdma/examples/registration.rs" => example.rust(&["simulated"], "unregister"),
        "transport-tcp/examples/tcp_read.rs" => example.rust(&[], "KV cache"),

        "docs/python-1.py" => example.python("", ""),
        "docs/python-store-1.py" => {
            let _master = example.master();
            example.python("", "keys and values");
        }
        "docs/same-host-1.py" => {
            let _servers = (example.master(), example.node());
            example.python("from kvferry.store import MooncakeDistributedStore", "");
        }
        "te-python/examples/prefetch.py" => {
            let _master = example.master();
            example.python("", "prefetched 512 of 512 pages");
        }

        // It needs an RDMA device, so it is only compiled.
        "transport-rdma/examples/rdma_loopback.rs" => {}
        // It runs as the module `testing`.
        "docs/testing-1.rs" => {}
        unknown => panic!("say here how to run {unknown}"),
    }
}

struct Example {
    name: &'static str,
    state: StateHome,
}

impl Example {
    fn rust(&self, args: &[&str], prints: &str) {
        let mut command = self.with_timeout(env!("CARGO_BIN_EXE_released-examples"));
        gpu::provide(command.env("EXAMPLE", self.name).args(args));
        assert!(output(&mut command).contains(prints), "no {prints:?}");
    }

    fn python(&self, preamble: &str, prints: &str) {
        let source = fs::read_to_string(format!("{}/{}", env!("OUT_DIR"), self.name)).unwrap();
        let mut command = self.with_timeout(&installed("python"));
        command.args(["-c", &format!("{preamble}\n{source}")]);
        assert!(output(&mut command).contains(prints), "no {prints:?}");
    }

    fn master(&self) -> Process {
        self.serve("mooncake_master", &[])
    }

    fn node(&self) -> Process {
        self.serve("mooncake_client", &["--global_segment_size=64MB"])
    }

    fn serve(&self, program: &str, flags: &[&str]) -> Process {
        let mut command = self.state.command(installed(program));
        command.args(flags);
        let mut server = Process::spawn(command);
        server.wait_for_line("listening on");
        server
    }

    fn with_timeout(&self, program: &str) -> Command {
        let mut command = self.state.command("timeout");
        command.arg(TIMEOUT.as_secs().to_string()).arg(program);
        command
    }
}

fn installed(program: &str) -> String {
    format!("{}/bin/{program}", env::var("KVFERRY_VENV").expect(HINT))
}

/// Runs `command` without input to a successful end, and returns its stdout.
fn output(command: &mut Command) -> String {
    let output = command.output().expect("the command starts");
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    print!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "it ended with {}", output.status);
    stdout
}
