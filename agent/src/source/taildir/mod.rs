//! `taildir`: follows files through rotation, restarts and crashes, reading each line once.
//!
//! A *stream* is one log under its live name, such as `app.log`; its *trails* are the files that
//! have had that name, oldest first. Notifications only say when to look. A scan compares the
//! disk with the trails and decides everything, so a missed notification heals at the next one.

mod claim;
mod flume;
mod glob;
mod listing;
mod locate;
mod past;
mod reconcile;
mod report;
mod rotation;
mod run;
mod stream;
mod tailer;
#[cfg(test)]
mod tests;
mod trail;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::lines::{Charset, Container, Joiner, Multiline, Splitter};
use super::{Prepared, Site, StartAt};
use crate::settings::{List, Period, Size};
pub use glob::Globs;
pub use report::FileState;
use tailer::Rules;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Globs, with `*`, `?`, `[a-z]`, `{a,b}`, and `**` for any depth.
    pub paths: List<String>,
    /// Globs to leave out. One without a slash is compared with the file's name.
    #[serde(default)]
    pub exclude: List<String>,
    /// Where to begin in the files that exist at the very first start.
    #[serde(default)]
    pub start_at: StartAt,
    /// Skips what a file holds if it was last written longer ago than this when first seen.
    pub ignore_older: Option<Period>,
    /// Flume's position file, read at the very first start.
    pub import_positions: Option<PathBuf>,
    /// The files' encoding, which is turned into UTF-8. Without it, bytes pass as they are.
    pub encoding: Option<Charset>,
    /// Joins lines: `{ start = REGEX }`, or `"java"`, `"python"` or `"go"`.
    pub multiline: Option<Multiline>,
    /// Unwraps a container runtime's lines.
    pub format: Option<Container>,
    /// Also looks at the files this often. It is 1s on network file systems, which send no notifications.
    pub poll_interval: Option<Period>,
    /// How much of deleted files is held open to be finished; 10 GiB by default.
    pub max_pinned: Option<Size>,
}

impl Settings {
    fn rules(&self, site: &Site) -> Result<Rules> {
        ensure!(!self.paths.is_empty(), "`paths` is empty; list at least one file or glob");
        Ok(Rules {
            globs: Globs::new(&self.paths, &self.exclude, &site.origin.dir())?.into(),
            splitter: Splitter::new(site.max_event_size, self.encoding),
            joiner: Joiner::new(self.format, self.multiline.clone(), site.max_event_size),
            start_at: self.start_at,
            ignore_older: self.ignore_older,
            max_pinned: self.max_pinned.map_or(10 << 30, |size| size.0),
        })
    }

    pub fn prepare(&self, site: &Site) -> Result<Prepared> {
        let mut rules = self.rules(site)?;
        if self.format.is_some() {
            // The wrapper must be seen whole; the limit applies to what is inside it.
            rules.splitter = Splitter::new(site.max_event_size.max(1 << 20), self.encoding);
        }
        let import = self.import_positions.as_ref().map(|path| site.origin.resolve(path));
        let poll = self.poll_interval.map(|period| period.0);
        let globs = Some(rules.globs.clone());
        let prepared = Prepared::new(move |post| {
            // Until it has looked, nothing is known to be read.
            post.intake.set_behind(Some(0));
            run::start(rules, import, poll, post);
            Ok(())
        });
        Ok(Prepared { globs, ..prepared })
    }
}
