//! The settings that a file must keep from its first byte to its final name.

use serde::{Deserialize, Serialize};

use super::settings::{Compression, Format, Newline, SequenceValue, Settings};
use crate::settings::Size;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    affixes: (String, String),
    format: Format,
    compression: Compression,
    newline: Newline,
    sequence_value: SequenceValue,
    chunk_size: Option<u64>,
    write_category: bool,
    write_meta: bool,
}

impl Layout {
    pub fn of(settings: &Settings) -> Layout {
        let Settings { format, compression, newline, sequence_value, write_category, write_meta, .. } = *settings;
        let affixes = (settings.in_progress_prefix.clone(), settings.in_progress_suffix.clone());
        let chunk_size = settings.chunk_size.map(|size| size.0);
        Layout { affixes, format, compression, newline, sequence_value, chunk_size, write_category, write_meta }
    }

    pub fn applied_to(self, settings: Settings) -> Settings {
        let Layout { format, compression, newline, sequence_value, write_category, write_meta, .. } = self;
        let ((in_progress_prefix, in_progress_suffix), chunk_size) = (self.affixes, self.chunk_size.map(Size));
        Settings {
            in_progress_prefix,
            in_progress_suffix,
            format,
            compression,
            newline,
            sequence_value,
            chunk_size,
            write_category,
            write_meta,
            ..settings
        }
    }
}
