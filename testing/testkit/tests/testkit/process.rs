use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use te_testkit::{Process, TIMEOUT, eventually, role};

const NO_ARGS: [&str; 0] = [];

role!(echo);
fn echo(args: &[String]) {
    eprintln!("ready {args:?}");
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        assert_ne!(line, "panic");
        if line == "return" {
            return;
        }
        println!("heard {line}");
    }
}

role!(sleeper);
fn sleeper(_: &[String]) {
    std::thread::sleep(2 * TIMEOUT);
}

role!(parent);
fn parent(_: &[String]) {
    let child = Process::role(sleeper, NO_ARGS);
    println!("child {}", child.id());
    sleeper(&[]);
}

/// The scheduler's letter for a process, or none once it has been reaped.
fn state(id: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

#[test]
fn a_role_gets_its_arguments_and_its_input() {
    let mut child = Process::role(echo, ["two words", "", "--exact"]);
    assert_eq!(
        child.wait_for_line("ready"),
        r#"ready ["two words", "", "--exact"]"#
    );
    child.send_line("one");
    child.send_line("two");
    assert_eq!(child.wait_for_line("heard"), "heard one");
    assert_eq!(child.wait_for_line("heard"), "heard two");
    child.send_line("return");
    assert!(child.wait().success());
}

#[test]
fn a_role_that_panics_fails() {
    let mut child = Process::role(echo, NO_ARGS);
    child.send_line("panic");
    assert_eq!(child.wait().code(), Some(101));
}

#[test]
fn an_undeclared_role_fails_and_runs_no_test() {
    let mut child = Process::role(|_: &[String]| {}, NO_ARGS);
    assert!(!child.wait().success());
    assert!(child.output().contains("role-not-declared"));
}

#[test]
fn a_frozen_child_answers_once_thawed() {
    let mut child = Process::role(echo, NO_ARGS);
    for round in 0..20 {
        child.freeze();
        assert_eq!(state(child.id()), Some('T'));
        child.send_line(&round.to_string());
        child.thaw();
        child.wait_for_line(&format!("heard {round}"));
    }
    assert_eq!(child.terminate().signal(), Some(libc::SIGTERM));
}

#[test]
fn dropping_ends_even_a_frozen_child() {
    let child = Process::role(sleeper, NO_ARGS);
    let id = child.id();
    child.freeze();
    drop(child);
    assert_eq!(state(id), None);
}

#[test]
fn a_child_dies_with_the_process_that_started_it() {
    let mut parent = Process::role(parent, NO_ARGS);
    let id = parent.wait_for_line("child ")["child ".len()..]
        .parse()
        .unwrap();
    assert!(matches!(state(id), Some('R' | 'S' | 'D')));
    parent.kill();
    eventually(TIMEOUT, || matches!(state(id), None | Some('Z')));
}

#[test]
fn a_child_outlives_the_thread_that_started_it() {
    let mut child = std::thread::spawn(|| Process::role(echo, NO_ARGS))
        .join()
        .unwrap();
    child.send_line("still here");
    assert_eq!(child.wait_for_line("heard"), "heard still here");
}

#[test]
#[should_panic(expected = "did not print \"never\"")]
fn waiting_for_a_line_has_a_deadline() {
    Process::role(sleeper, NO_ARGS).wait_for_line_within(Duration::from_millis(20), "never");
}

#[test]
#[should_panic(expected = "ended without printing \"never\"")]
fn waiting_for_a_line_ends_with_the_child() {
    let mut child = Process::role(echo, NO_ARGS);
    child.send_line("return");
    child.wait_for_line("never");
}
