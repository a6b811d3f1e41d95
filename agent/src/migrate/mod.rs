//! Turns a configuration of Scribe, Flume or Kids into one of edge-agent.
//!
//! Each system's file is read into [`Keys`], from which a translation takes what it understands.
//! Whatever is left is reported, so no key can be dropped in silence.

mod draft;
mod flume;
mod keys;
mod kids;
mod scribe;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, ensure};

use draft::Draft;
use keys::Keys;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum System {
    Scribe,
    Flume,
    Kids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    NotNeeded,
    /// Translated, with something to know.
    Note,
    Unsupported,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remark {
    pub line: usize,
    pub verdict: Verdict,
    pub subject: String,
    pub reason: String,
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verdict = ["not needed", "note", "unsupported"][self.verdict as usize];
        f.write_str(&crate::observe::inert(&format!("{verdict}: {}: {}", self.subject, self.reason)))
    }
}

#[derive(Default)]
struct Remarks(RefCell<BTreeSet<Remark>>);

impl Remarks {
    fn add(&self, verdict: Verdict, line: usize, subject: &str, reason: impl fmt::Display) {
        self.0.borrow_mut().insert(Remark { line, verdict, subject: subject.into(), reason: reason.to_string() });
    }
}

pub struct Translation {
    pub toml: String,
    /// In the order of the file.
    pub remarks: Vec<Remark>,
}

const SECONDARY: &str = "the spool takes its place, up to `max_size` in [spool] (1 GiB); drain the old one first";
/// Of stores within stores.
const MAX_DEPTH: usize = 32;

pub fn translate(system: System, text: &str, agent: Option<&str>) -> Result<Translation> {
    ensure!(agent.is_none() || system == System::Flume, "--agent is for Flume, whose files can hold several");
    let (text, remarks) = (text.trim_start_matches('\u{feff}'), Remarks::default());
    ensure!(!text.contains('\0'), "it is not text; save it as UTF-8");
    let draft = match system {
        System::Scribe => scribe::translate(text, &remarks)?,
        System::Flume => flume::translate(text, agent, &remarks)?,
        System::Kids => kids::translate(text, &remarks)?,
    };
    let remarks = Vec::from_iter(remarks.0.take());
    let unsupported = remarks.iter().filter(|remark| remark.verdict == Verdict::Unsupported);
    let mut toml = format!("# Translated from {system:?} by `edge-agent migrate`.\n");
    toml.extend(unsupported.map(|remark| format!("# TODO {remark}\n")));
    // Flume reads the environment as edge-agent does, and the others do not at all.
    toml += &if system == System::Flume { draft.render() } else { draft.render().replace("${", "$${") };
    Ok(Translation { toml, remarks })
}
