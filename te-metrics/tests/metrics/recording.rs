use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use te_metrics::{Error, QueuePairGuard, record_batch, render};
use te_testkit::{Process, role};

use crate::value;

#[test]
fn racing_threads_lose_no_batch() {
    render().unwrap();
    std::thread::scope(|threads| {
        for operation in ["read", "write", "read", "write"] {
            threads.spawn(move || {
                (0..1000).for_each(|_| record_batch("race", operation, 7, 2, 0, Duration::ZERO));
            });
        }
    });
    let page = render().unwrap();
    for operation in ["read", "write"] {
        let read = |name| {
            value(
                &page,
                &format!(r#"{name}{{transport="race",operation="{operation}"}}"#),
            )
        };
        assert_eq!(read("te_transfer_bytes_total"), Some(14_000.0));
        assert_eq!(read("te_transfer_requests_total"), Some(4000.0));
        assert_eq!(read("te_transfer_errors_total"), Some(0.0));
        assert_eq!(
            read("te_transfer_batch_duration_seconds_count"),
            Some(2000.0)
        );
    }
    assert!(page.contains("# HELP te_transfer_bytes_total Bytes moved"));
    assert!(page.contains("# TYPE te_transfer_batch_duration_seconds histogram"));
}

role!(program_with_its_own_recorder);
fn program_with_its_own_recorder(_: &[String]) {
    let _before = QueuePairGuard::new();
    let own = PrometheusBuilder::new().install_recorder().unwrap();
    te_metrics::republish();
    assert_eq!(value(&own.render(), "te_total_queue_pairs"), Some(1.0));
    let _after = QueuePairGuard::new();
    assert_eq!(value(&own.render(), "te_total_queue_pairs"), Some(2.0));
    assert!(matches!(render(), Err(Error::ForeignRecorder)));
}

#[test]
fn a_program_can_bring_its_own_recorder() {
    let mut program = Process::role(program_with_its_own_recorder, [""]);
    assert!(program.wait().success());
}
