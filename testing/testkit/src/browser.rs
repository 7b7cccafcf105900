//! A real headless Chromium, driven through its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::spawn::spawn_tethered;
use crate::{TIMEOUT, eventually};

/// Chromium takes commands on descriptor 3 and answers on 4.
const LAUNCH: &str = r#"exec chromium "$@" 3<&0 4<&0 </dev/null"#;
const FLAGS: [&str; 10] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];
const GONE: &str =
    "chromium does not answer; install that Debian package, or run `cargo xtask setup`";

/// One tab of a browser that reaches nothing but 127.0.0.1.
#[derive(Debug)]
pub struct Browser {
    child: Child,
    channel: BufReader<UnixStream>,
    last_id: u64,
    /// The tab's session, once there is one.
    session: Option<Value>,
    _profile: TempDir,
}

impl Browser {
    /// Starts a browser with an empty profile, and loads `url`.
    pub fn open(url: &str) -> Self {
        let profile = tempfile::tempdir().expect("a folder for the browser's profile");
        let (ours, theirs) = UnixStream::pair().expect("a pair of sockets");
        ours.set_read_timeout(Some(TIMEOUT))
            .expect("the timeout is not zero");
        let mut command = Command::new("sh");
        command.args(["-c", LAUNCH, "sh"]).args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // Chromium refuses to run as root with its sandbox.
        command.args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        command
            .env("TMPDIR", profile.path())
            .stdin(OwnedFd::from(theirs));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut browser = Self {
            child: spawn_tethered(command).expect("there is a shell"),
            channel: BufReader::new(ours),
            last_id: 0,
            session: None,
            _profile: profile,
        };
        let tab = browser.call("Target.createTarget", json!({"url": url}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.wait_for_page_after("about:blank");
        browser
    }

    /// The value of a JavaScript expression in the page, or null if it has none.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true});
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }

    /// Types `text` over the field that `selector` finds, presses Enter, and waits for the next page.
    pub fn submit(&mut self, selector: &str, text: &str) {
        let field = format!("document.querySelector({})", json!(selector));
        let url = self.evaluate(&format!("{field}.focus(), {field}.select(), location.href"));
        self.call("Input.insertText", json!({"text": text}));
        let enter = json!({"type": "keyDown", "key": "Enter", "text": "\r"});
        self.call("Input.dispatchKeyEvent", enter);
        self.wait_for_page_after(url.as_str().expect("the page has that field"));
    }

    fn wait_for_page_after(&mut self, url: &str) {
        let has_loaded = format!(
            "location.href != {} && document.readyState == 'complete'",
            json!(url)
        );
        eventually(TIMEOUT, || self.evaluate(&has_loaded) == true);
    }

    /// The result of a command, or null if it failed, as it may between two pages.
    fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({"id": self.last_id, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        let command = format!("{command}\0");
        self.channel
            .get_mut()
            .write_all(command.as_bytes())
            .expect(GONE);
        loop {
            let mut message = Vec::new();
            self.channel.read_until(0, &mut message).expect(GONE);
            message.pop().expect(GONE);
            let mut message: Value = serde_json::from_slice(&message).expect("messages are JSON");
            if message["id"] == self.last_id {
                return message["result"].take();
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Its helper processes end with it.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
