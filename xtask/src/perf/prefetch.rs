//! What gets gain by being in flight together, with the master near and a millisecond away.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Deserialize;

use super::Plan;
use super::figures::{Comparison, Figure, KIB, MIB, Plot, Section, size};
use super::service::{Service, report_of};

const DELAY: Duration = Duration::from_millis(1);

/// The pages in one get, their size, whether the master's answers are delayed, and the goal.
const GETS: [(u32, u64, bool, Option<f64>); 4] = [
    (8, 4 * KIB, true, Some(6.0)),
    (32, 64 * KIB, true, None),
    (8, 4 * KIB, false, None),
    (8, MIB, false, None),
];

#[derive(Deserialize)]
struct Prefetch {
    /// By the gets in flight, for each round.
    gets_per_second: BTreeMap<u32, Vec<f64>>,
}

pub(super) fn measure(plan: &Plan) -> Result<Section> {
    let (_master, near) = Service::master(plan)?;
    let _donors = [Service::donor(plan, &near)?, Service::donor(plan, &near)?];
    let far = delayed(&near)?;

    let method = format!(
        "AsyncGetContext with eight gets in flight, from two donor processes. \
         A delay holds each answer of the master for {DELAY:?}, and no transfer."
    );
    let mut section = Section::new("Gets in flight", method);
    let mut plot = Plot::new("Gain by concurrency", "gets in flight", "gain over one", []);
    for (pages, page, is_delayed, goal) in GETS {
        let mut prefetch = Command::new(&plan.programs.prefetch);
        prefetch.args([pages.to_string(), page.to_string()]);
        prefetch.args([if is_delayed { &far } else { &near }, &plan.protocol]);
        let rates = report_of::<Prefetch>(&mut prefetch)?.gets_per_second;
        plot.ticks = rates.keys().map(u32::to_string).collect();

        let figures: Vec<_> = rates.into_values().map(Figure::from_iter).collect();
        let (one, most) = (&figures[0], &figures[figures.len() - 1]);
        let work = format!(
            "{pages} x {}{}",
            size(page),
            if is_delayed { ", delayed" } else { "" }
        );
        section.comparisons.push(Comparison::new(
            (&work, "gets/s"),
            most,
            ("one at a time", one),
            goal,
        ));
        plot.add(work, figures.iter().map(|it| it.median() / one.median()));
    }
    section.plots.push(plot);
    Ok(section)
}

/// The address of a relay to `server`, which lasts as long as the process.
fn delayed(server: &str) -> Result<String> {
    let (listener, server) = (TcpListener::bind("127.0.0.1:0")?, server.to_owned());
    let address = listener.local_addr()?.to_string();
    thread::spawn(move || {
        listener
            .incoming()
            .try_for_each(|it| relay(it?, TcpStream::connect(&server)?))
    });
    Ok(address)
}

fn relay(mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut calls, mut to_server) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut calls, &mut to_server));

    let (arrivals, due) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(len @ 1..) = server.read(&mut bytes)
            && arrivals
                .send((Instant::now() + DELAY, bytes[..len].to_vec()))
                .is_ok()
        {}
    });
    thread::spawn(move || {
        due.into_iter().try_for_each(|(at, bytes)| {
            thread::sleep(at.saturating_duration_since(Instant::now()));
            client.write_all(&bytes)
        })
    });
    Ok(())
}
