//! `top`: rates by source, category and store, once a second.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Row, Table};

use super::Which;
use super::remote::fetch_status;
use crate::observe::inert;
use crate::pipeline::status::Status;

const INTERVAL: Duration = Duration::from_secs(1);
const KINDS: [&str; 3] = ["SOURCE", "CATEGORY", "STORE"];

/// For each of [`KINDS`]: the names, each with its total and a remark.
fn totals(status: &Status) -> [Vec<(String, u64, String)>; 3] {
    let sources = status.sources.iter().map(|source| {
        (
            source.name.clone(),
            source.events,
            source.paused.as_ref().map_or(String::new(), |reason| format!("paused: {reason}")),
        )
    });
    let categories = status.categories.iter().map(|(name, events)| (name.clone(), *events, String::new()));
    let stores = status.stores.iter().map(|store| {
        (
            store.name.clone(),
            store.delivered,
            format!("{}{} waiting", if store.up { "" } else { "DOWN, " }, HumanCount(store.queued + store.buffered)),
        )
    });
    [sources.collect(), categories.collect(), stores.collect()]
}

pub fn run(which: &Which) -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal; `edge-agent status --json` gives the same counts");
    let mut last = (fetch_status(which, false, false)?, Instant::now());
    ratatui::run(|terminal| {
        loop {
            let now = (fetch_status(which, false, false)?, Instant::now());
            terminal.draw(|screen| draw(screen, &last.0, &now.0, now.1 - last.1))?;
            last = now;
            if event::poll(INTERVAL)?
                && let Event::Key(key) = event::read()?
                && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                    || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL))
            {
                return Ok(());
            }
        }
    })
}

fn draw(screen: &mut ratatui::Frame, before: &Status, now: &Status, elapsed: Duration) {
    let colour = if now.healthy {
        Color::Green
    } else if now.delivering {
        Color::Yellow
    } else {
        Color::Red
    };
    let mut head = Text::from(Line::from(vec![
        format!("edge-agent on {} (q quits)  ", inert(&now.host)).into(),
        super::status::verdict(now).fg(colour).bold(),
    ]));
    head.extend(
        now.problems
            .iter()
            .take(5)
            .map(|problem| Line::from(inert(&format!("  {}: {}", problem.subject, problem.cause)))),
    );
    let tables = totals(now);
    let heights = tables.iter().map(|rows| Constraint::Max(rows.len() as u16 + 2));
    let areas = Layout::vertical([Constraint::Length(head.height() as u16 + 1)].into_iter().chain(heights))
        .split(screen.area());
    screen.render_widget(head, areas[0]);
    for (((kind, rows), earlier), area) in KINDS.into_iter().zip(tables).zip(totals(before)).zip(&areas[1..]) {
        let earlier = HashMap::<_, _>::from_iter(earlier.into_iter().map(|(name, total, _)| (name, total)));
        let rate = |name: &String, total: u64| {
            (total.saturating_sub(earlier.get(name).map_or(0, |total| *total)) as f64 / elapsed.as_secs_f64()) as u64
        };
        let mut rows =
            Vec::from_iter(rows.into_iter().map(|(name, total, remark)| (rate(&name, total), total, name, remark)));
        rows.sort_by_key(|(rate, total, ..)| std::cmp::Reverse((*rate, *total)));
        let figure = |text: String| Line::from(text).right_aligned();
        let rows = rows.into_iter().map(|(rate, total, name, remark)| {
            Row::new([
                inert(&name).into(),
                figure(HumanCount(rate).to_string()),
                figure(HumanCount(total).to_string()),
                remark.into(),
            ])
        });
        let header = Row::new([kind.into(), figure("EVENTS/S".into()), figure("TOTAL".into()), Line::default()]).bold();
        let widths = [Constraint::Fill(3), Constraint::Length(11), Constraint::Length(15), Constraint::Fill(2)];
        screen.render_widget(Table::new(rows, widths).header(header).column_spacing(2), *area);
    }
}
