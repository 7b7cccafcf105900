use te_metrics::render;
use te_metrics::store::{BlockCounts, TenantFigures, record_tenants};

use crate::value;

#[test]
fn a_tenant_has_its_series_under_its_exact_name_until_it_is_gone() {
    let tenant = |name, requested_quota_bytes| TenantFigures {
        name,
        keys: 1,
        charged_bytes: 2,
        requested_quota_bytes,
        effective_quota_bytes: 4,
        refused_keys: 5,
        quota_evicted_bytes: 6,
        blocks: BlockCounts {
            served: 7,
            missed: vec![("lost", 8)],
        },
    };
    record_tenants(&[tenant(r#"a\"} 1"#, Some(3)), tenant("free", None)]);
    let page = render().unwrap();
    let label = r#"tenant_id="a\\\"} 1""#;
    let names = [
        "master_tenant_key_count",
        "mooncake_tenant_quota_charged_bytes",
        "mooncake_tenant_quota_requested_bytes",
        "mooncake_tenant_quota_effective_bytes",
        "mooncake_tenant_quota_reject_total",
        "mooncake_tenant_evict_bytes_total",
        "master_tenant_blocks_served_total",
    ];
    for (name, expected) in names.into_iter().zip(1..) {
        let found = value(&page, &format!("{name}{{{label}}}"));
        assert_eq!(found, Some(expected.into()), "{name}");
    }
    let lost = format!(r#"master_tenant_blocks_missed_total{{{label},cause="lost"}}"#);
    assert_eq!(value(&page, &lost), Some(8.0));
    assert!(page.contains("# TYPE mooncake_tenant_quota_reject_total counter"));
    assert!(!page.contains(r#"effective_bytes{tenant_id="free"}"#));

    // Spelt out, a name with a mark of direction must not become another tenant's.
    record_tenants(&[tenant("\u{202e}", None), tenant(r"\xe2\x80\xae", None)]);
    let page = render().unwrap();
    for label in [r"\\xe2\\x80\\xae", r"\\\\xe2\\\\x80\\\\xae"] {
        let series = format!("master_tenant_key_count{{tenant_id=\"{label}\"}}");
        assert_eq!(value(&page, &series), Some(1.0), "{page}");
    }

    record_tenants(&[]);
    assert!(!render().unwrap().contains("tenant"));
}
