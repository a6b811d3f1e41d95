use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::Size;

/// The queue on disk.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "spool")]
pub struct Settings {
    /// The most that the spool holds: 1 GiB on an app host, a quarter of the disk on a collector.
    pub max_size: Option<Size>,
    /// What happens at `max_size`, or when the disk is nearly full.
    pub when_full: WhenFull,
    /// The most that dead letters hold, 256 MiB by default. Past it, a source that makes more waits.
    pub max_dead_letters: Option<Size>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, serde::Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WhenFull {
    #[default]
    Pause,
    DropOldest,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub max_size: u64,
    pub when_full: WhenFull,
}

impl Limits {
    /// Space comes back a segment at a time, so a spool holds several.
    pub(super) fn segment_size(&self) -> u64 {
        (self.max_size / 8).clamp(1, 64 << 20)
    }
}

impl Settings {
    pub fn limits(&self, dir: &Path, central: bool) -> Limits {
        let share = crate::disk::space(dir).filter(|_| central).map(|space| space.total / 4);
        let max_size = self.max_size.map(|size| size.0).or(share).unwrap_or(1 << 30);
        Limits { max_size, when_full: self.when_full }
    }

    pub fn dead_letter_limits(&self) -> Limits {
        let max_size = self.max_dead_letters.map_or(256 << 20, |size| size.0);
        Limits { max_size, when_full: WhenFull::Pause }
    }
}
