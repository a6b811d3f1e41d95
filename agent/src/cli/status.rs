//! `status`, in plain words.

use std::collections::BTreeMap;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use indicatif::HumanCount;

use super::remote::fetch_status;
use super::{Which, count, say};
use crate::observe::inert;
use crate::pipeline::status::{Balance, Status};
use crate::source::central::hosts::Host;
use crate::wire::native::Report;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    which: Which,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// List each followed file, with its offset, its lag and why it waits
    #[arg(long)]
    files: bool,
    /// On a collector: list each agent, the silent ones first
    #[arg(long)]
    hosts: bool,
}

pub fn run(Arguments { mut which, json, files, hosts }: Arguments) -> Result<()> {
    which.central |= hosts && which.config.is_none();
    let status = fetch_status(&which, files, hosts)?;
    if json {
        return Ok(say!("{}", serde_json::to_string_pretty(&status)?)?);
    }
    anyhow::ensure!(status.central || !hosts, "this is an agent; ask a collector for --hosts");
    let mut text = verdict(&status);
    text.extend(status.problems.iter().map(|problem| {
        let since = problem.since.map_or(String::new(), |since| format!(" (for {})", span(status.now - since)));
        format!("\n  - {}: {}{since}", inert(&problem.subject), inert(&problem.cause))
    }));
    text += &overview(&status);
    if let Some(files) = &status.files {
        let rows = files.iter().map(|file| {
            vec![file.path.clone(), file.offset.to_string(), ByteSize(file.lag).to_string(), file.state.clone()]
        });
        text += &table(&["FILE", "OFFSET", "LAG", "STATE"], rows);
    }
    if let Some(hosts) = &status.hosts {
        text += &fleet(hosts, status.now);
    }
    Ok(say!("{text}")?)
}

pub fn verdict(status: &Status) -> String {
    match (status.healthy, status.delivering) {
        (true, true) => "All is well.".into(),
        (_, true) => format!("Delivering, with {}:", count(status.problems.len() as u64, "problem")),
        (_, false) => format!("Not delivering; {} safe in the spool:", count(status.events.queued, "event")),
    }
}

fn overview(status: &Status) -> String {
    let Balance { read, added, delivered, filtered, queued, dead, lost } = status.events;
    let fates = [
        ("read", read),
        ("added", added),
        ("delivered", delivered),
        ("filtered", filtered),
        ("queued", queued),
        ("dead", dead),
        ("lost", lost),
    ];
    let fates = Vec::from_iter(
        fates
            .iter()
            .filter(|(fate, events)| *fate != "added" || *events > 0)
            .map(|(fate, events)| format!("{} {fate}", HumanCount(*events))),
    );
    let (role, config) =
        (if status.central { "Collector" } else { "Agent" }, format!("{} {}", status.config, status.config_hash));
    let mut text = format!(
        "\n\n{role} {} on {}, up {}, configuration {}",
        status.version,
        status.host,
        span(status.now - status.started),
        config.trim()
    );
    text += &format!(
        "\nEvents: {}\nSpool: {} of {}",
        fates.join(", "),
        ByteSize(status.spool_bytes),
        ByteSize(status.spool_limit_bytes)
    );
    text.extend(status.rollout.release.map(|release| format!("\nRelease: {release}")));
    let pending = status.rollout.update.iter().filter(|_| !status.rollout.update_failed);
    text.extend(pending.map(|remark| format!("\nUpdate: {}", inert(remark))));
    text.extend(status.dashboard.iter().map(|link| format!("\nDashboard: {link}")));
    let sources = status.sources.iter().map(|source| {
        let state = source.paused.as_ref().map_or("running".into(), |reason| format!("paused: {reason}"));
        vec![source.name.clone(), HumanCount(source.events).to_string(), HumanCount(source.filtered).to_string(), state]
    });
    let stores = status.stores.iter().map(|store| {
        let waiting = HumanCount(store.queued + store.buffered).to_string();
        vec![
            store.name.clone(),
            HumanCount(store.delivered).to_string(),
            waiting,
            if store.up { "up" } else { "down" }.into(),
        ]
    });
    text + &table(&["SOURCE", "READ", "FILTERED", "STATE"], sources)
        + &table(&["STORE", "DELIVERED", "WAITING", "STATE"], stores)
}

fn fleet(hosts: &[Host], now: i64) -> String {
    let mut hosts = Vec::from_iter(hosts);
    hosts.sort_by_key(|host| (host.connected, host.report.problems.is_empty() && !host.report.rollout.update_failed));
    let time = |seconds: Option<i64>, format| {
        seconds
            .and_then(|seconds| jiff::Timestamp::from_second(seconds).ok())
            .map_or("-".into(), |time| time.strftime(format).to_string())
    };
    let name =
        |host: &Host| if host.name == host.host { host.name.clone() } else { format!("{} ({})", host.name, host.host) };
    let rows = hosts.iter().map(|host| {
        let state = if host.refused.is_some() {
            "refused"
        } else if host.connected {
            "connected"
        } else {
            "silent"
        };
        let (contact, report) = (format!("{} ago", span(now - host.last_contact)), &host.report);
        let (complete, expires) = (time(report.complete_until, "%F %TZ"), time(host.certificate_expires, "%F"));
        vec![
            name(host),
            state.into(),
            contact,
            complete,
            HumanCount(report.backlog_events).to_string(),
            version(report),
            report.config_hash.clone(),
            expires,
        ]
    });
    let mut text =
        table(&["HOST", "STATE", "LAST CONTACT", "COMPLETE UNTIL", "BACKLOG", "VERSION", "CONFIG", "CERT ENDS"], rows)
            + "\n"
            + &rollout(&hosts);
    for host in hosts {
        let expired = host
            .certificate_expires
            .is_some_and(|expires| expires < now)
            .then(|| "its certificate has expired".to_owned());
        let silent = (!host.connected && host.refused.is_none())
            .then(|| "it is stopped or cut off; run `edge-agent status --files` there".to_owned());
        let causes = expired.or(silent).into_iter().chain(host.refused.clone()).chain(host.report.problems.clone());
        let causes = causes.chain(host.report.rollout.update.clone().filter(|_| host.report.rollout.update_failed));
        text.extend(causes.map(|cause| format!("\n{}: {}", inert(&name(host)), inert(&cause))));
    }
    text.trim_end().to_owned()
}

fn version(report: &Report) -> String {
    report.version.clone() + &report.rollout.release.map_or(String::new(), |release| format!(", release {release}"))
}

/// How many hosts run each version, and how many wait for each reason.
fn rollout(hosts: &[&Host]) -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    for Host { report, .. } in hosts.iter().filter(|host| !host.report.version.is_empty()) {
        let update = report
            .rollout
            .update
            .as_deref()
            .map(|text| if report.rollout.update_failed { "the update failed" } else { text });
        *counts.entry((version(report), update)).or_default() += 1;
    }
    String::from_iter(counts.into_iter().map(|((version, update), hosts)| {
        let update = update.map_or(String::new(), |text| format!("; {}", inert(text)));
        format!("\n{} on {}{update}", count(hosts, "host"), inert(&version))
    }))
}

fn span(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

fn table(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let titles = Vec::from_iter(titles.iter().map(|title| title.to_string()));
    let rows = Vec::from_iter(
        std::iter::once(titles).chain(rows).map(|row| Vec::from_iter(row.iter().map(|cell| inert(cell)))),
    );
    let widths = Vec::from_iter(
        (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(100)),
    );
    let lines = rows
        .iter()
        .map(|row| String::from_iter(row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "))));
    "\n".to_owned() + &String::from_iter(lines.map(|line| format!("\n{}", line.trim_end())))
}
