//! The keys of the `file` store, most of which `hdfs` and `s3` have too.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::{Period, Size};
use crate::store::Site;
use crate::template::Template;

/// Declares a store's settings: `path`, the shared keys, and its own.
macro_rules! settings {
    (remote, $(#[$about:meta])* path, $($own:tt)*) => {
        $crate::store::file::settings! {
            $(#[$about])* path,
            /// Unfinished files wait in the data directory. Past this size in all, they are finished early; 4 GiB by default.
            pub max_staged: Option<$crate::settings::Size>,
            $($own)*
        }

        impl Settings {
            pub(in $crate::store) fn files(&self) -> $crate::store::file::Settings {
                let Settings { path, timezone, round, round_offset, path_time, rotate_size, rotate_events, rotate_every,
                    rotate_offset, close_idle, in_progress_prefix, in_progress_suffix, format,
                    newline, sequence_value, compression, chunk_size, write_category, .. } = self.clone();
                $crate::store::file::Settings { path, timezone, round, round_offset, path_time, rotate_size,
                    rotate_events, rotate_every, rotate_offset, close_idle, in_progress_prefix, in_progress_suffix,
                    format, newline, sequence_value, compression, chunk_size, write_category,
                    symlink: None, write_meta: false, write_stats: false, keep_for: None, keep_size: None, min_free: None }
            }
        }
    };
    ($(#[$about:meta])* path, $($own:tt)*) => {
        #[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct Settings {
            $(#[$about])*
            pub path: $crate::template::Template,
            /// The zone of the times in `path` and of `rotate_every`; UTC by default.
            #[serde(default)]
            pub timezone: $crate::settings::Zone,
            /// Floors the time in `path` to a multiple of this.
            pub round: Option<$crate::settings::Period>,
            /// Moves those multiples later: with `"1d"` and `"1h"`, a day's name lasts from 01:00 to 01:00.
            pub round_offset: Option<$crate::settings::Span>,
            /// Whose time is in `path`: the event's, or its arrival on this machine.
            #[serde(default)]
            pub path_time: $crate::store::file::PathTime,
            /// Finishes a file before it grows past this, counted before compression.
            pub rotate_size: Option<$crate::settings::Size>,
            /// Finishes a file once it has this many events.
            pub rotate_events: Option<std::num::NonZeroU64>,
            /// Finishes files on the clock: `"1h"` at each full hour, `"1d"` at midnight, `"1w"` on Monday.
            pub rotate_every: Option<$crate::settings::Period>,
            /// Moves those moments later: `"1h 15m"` with `"1d"` is 01:15.
            pub rotate_offset: Option<$crate::settings::Span>,
            /// Finishes a file that got nothing for this long; 1h by default.
            pub close_idle: Option<$crate::settings::Period>,
            /// Put before a file's name until it is finished.
            #[serde(default)]
            pub in_progress_prefix: String,
            /// Put after a file's name until it is finished.
            #[serde(default)]
            pub in_progress_suffix: String,
            /// How events are written.
            #[serde(default)]
            pub format: $crate::store::file::Format,
            /// For `text`: whether a newline follows each body, none, or those that do not end with one.
            #[serde(default)]
            pub newline: $crate::store::file::Newline,
            /// For `sequence`: the class of the values.
            #[serde(default)]
            pub sequence_value: $crate::store::file::SequenceValue,
            /// It is not added to the name: end `path` with `.gz` or `.zst`.
            #[serde(default)]
            pub compression: $crate::store::file::Compression,
            /// For `text` and `thrift`: pads with NULs so that no event crosses a multiple of this. 16 MiB for `thrift`.
            pub chunk_size: Option<$crate::settings::Size>,
            /// For `text`: writes the category on a line before each event, as Scribe can.
            #[serde(default)]
            pub write_category: bool,
            $($own)*
        }
    };
}
pub(in crate::store) use settings;

settings! {
    /// Where each event goes.
    path,
    /// A link that points at the current file.
    pub symlink: Option<Template>,
    /// For `text`: ends a finished file with `scribe_meta<new_logfile>: ` and the next one's path.
    #[serde(default)]
    pub write_meta: bool,
    /// Adds a line for each finished file to `scribe_stats` beside it.
    #[serde(default)]
    pub write_stats: bool,
    /// Deletes the files that this store finished longer ago than this.
    pub keep_for: Option<Period>,
    /// Deletes this store's oldest finished files while its files together are larger than this.
    pub keep_size: Option<Size>,
    /// Writing waits while the disk has less free; 256 MiB by default, or a tenth of a small disk. `0` never waits.
    pub min_free: Option<FreeSpace>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PathTime {
    #[default]
    Event,
    Arrival,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Text,
    Json,
    Thrift,
    Sequence,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Newline {
    #[default]
    Always,
    Never,
    IfMissing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SequenceValue {
    #[default]
    Bytes,
    Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
}

/// A size that may be zero.
#[derive(Clone, Copy, Debug)]
pub struct FreeSpace(pub u64);
crate::settings::text_setting!(FreeSpace, "size", "a size such as \"1GiB\"", numeric: true);

impl std::str::FromStr for FreeSpace {
    type Err = anyhow::Error;
    fn from_str(text: &str) -> Result<FreeSpace> {
        let zero = text.trim().parse() == Ok(bytesize::ByteSize(0));
        Ok(FreeSpace(if zero { 0 } else { text.parse::<Size>()?.0 }))
    }
}

impl Settings {
    pub(in crate::store) fn check(&self, site: &Site) -> Result<()> {
        ensure!(site.bucket.is_some() || !self.path.has_bucket(), "{{bucket}} has a value only below a bucket store");
        ensure!(self.round_offset.is_none() || self.round.is_some(), "`round_offset` needs `round`");
        let path = self.path.text();
        let (dirs, name) = path.rsplit_once('/').unwrap_or(("", path));
        ensure!(
            !matches!(name, "" | "." | ".."),
            "`path` names a directory; end it with a file name such as {{category}}_{{seq}}.log"
        );
        ensure!(
            !dirs.contains("{seq") && self.path.seq_widths().count() <= 1,
            "{{seq}} can stand only once, in the file's own name"
        );
        ensure!(
            self.symlink.as_ref().is_none_or(|link| link.seq_widths().count() == 0 && *link != self.path),
            "`symlink` needs a name of its own, without {{seq}}"
        );
        let affixes = format!("{}{}", self.in_progress_prefix, self.in_progress_suffix);
        ensure!(
            !affixes.contains(['/', '\0']) && affixes.len() <= 24,
            "an in-progress prefix and suffix are at most 24 bytes together, without slashes"
        );
        ensure!(self.rotate_offset.is_none() || self.rotate_every.is_some(), "`rotate_offset` needs `rotate_every`");
        let text_only = self.write_meta || self.write_category || self.newline != Newline::Always;
        ensure!(
            self.format == Format::Text || !text_only,
            "`newline`, `write_category` and `write_meta` need format = \"text\""
        );
        ensure!(
            self.chunk_size.is_none() || matches!(self.format, Format::Text | Format::Thrift),
            "`chunk_size` needs format = \"text\" or \"thrift\""
        );
        ensure!(self.chunk_size.is_none_or(|size| size.0 <= 256 << 20), "`chunk_size` is 256 MiB at most");
        Ok(())
    }

    pub(super) fn has_working_name(&self) -> bool {
        !self.in_progress_prefix.is_empty() || !self.in_progress_suffix.is_empty()
    }

    pub(super) fn has_retention(&self) -> bool {
        self.keep_for.is_some() || self.keep_size.is_some()
    }

    /// Whether files are lines that a reader can pick up at any newline.
    pub(super) fn is_plain(&self) -> bool {
        matches!(self.format, Format::Text | Format::Json) && self.compression == Compression::None
    }

    /// With no `{seq}` and nothing that finishes files, a path means whatever file has that name,
    /// as with `>>`, which is what logrotate expects.
    pub(super) fn appends_by_name(&self) -> bool {
        let rotates = self.rotate_size.is_some() || self.rotate_events.is_some() || self.rotate_every.is_some();
        let finishes = rotates
            || self.close_idle.is_some()
            || self.has_working_name()
            || self.has_retention()
            || self.write_meta
            || self.write_stats;
        self.path.seq_widths().count() == 0 && !finishes && self.is_plain()
    }
}
