//! The status page.

mod charts;
mod plot;

use std::sync::Arc;

use axum::{
    extract::{Query, State},
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY},
    response::{Html, IntoResponse},
};
use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Deserialize;
use te_net::text::escaped;

use super::summary::Summary;
use crate::{Master, Report, Tenant};

/// Nothing runs and nothing is fetched, even if a name got past the escaping.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; \
    base-uri 'none'; frame-ancestors 'none'";

#[derive(Deserialize)]
pub(super) struct Search {
    #[serde(default)]
    key: String,
    #[serde(default)]
    tenant: String,
}

pub(super) async fn show(
    State(master): State<Arc<Master>>,
    Query(search): Query<Search>,
) -> impl IntoResponse {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "kvferry master" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { "kvferry master" }
                @if let Some(report) = master.report() {
                    (store(&master, &report, &search))
                } @else {
                    p { "This master is a standby. " a href="leader" { "/leader" } " names the one to ask." }
                }
                p { a href="metrics" { "Metrics" } }
            }
        }
    };
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, Html(page.into_string()))
}

fn store(master: &Master, report: &Report, search: &Search) -> Markup {
    let listened_on = master.address().to_string();
    let address = master.advertised_address().unwrap_or(&listened_on);
    let Summary { facts, tables } = Summary::new(address, report);
    html! {
        table {
            @for (name, value) in facts { tr { th scope="row" { (name) } td { (value) } } }
        }
        form {
            label { "Key" input #key name="key" value=(search.key) required; }
            label { "Tenant" input #tenant name="tenant" value=(search.tenant) placeholder="default"; }
            button { "Look up" }
        }
        @if !search.key.is_empty() { p #finding { (finding(master, search)) } }
        (charts::all(report))
        @for table in tables {
            div.wide {
                table {
                    tr { @for name in &table.heading { th scope="col" { (name) } } }
                    @for row in &table.rows { tr { @for cell in row { td { (cell) } } } }
                }
            }
        }
    }
}

fn finding(master: &Master, Search { key, tenant }: &Search) -> Markup {
    let tenant = match tenant.parse::<Tenant>() {
        Ok(tenant) => tenant,
        Err(rule) => return html! { "There is no such tenant: " (rule) "." },
    };
    html! {
        code { (escaped(key)) }
        @if !tenant.is_default() { " of " code { (escaped(tenant.name())) } }
        @if let Some(stat) = master.tenant(tenant).stat(key) {
            " has a value of " (ByteSize(stat.len)) " on " (escaped(stat.segments.join(", ")))
        } @else {
            " has no value"
        }
    }
}
