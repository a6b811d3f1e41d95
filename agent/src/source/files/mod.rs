//! Reading files and knowing them again, for `taildir` and `spooldir`.

mod content;
mod fingerprint;
mod problems;
mod watch;

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use crate::event::{Nanos, SECOND};
pub use content::{Content, is_foreign_archive, strip_packing};
pub use fingerprint::{Fingerprint, WINDOW};
pub use problems::Problems;
pub use watch::Watch;

/// A hint at which file this is. Numbers are reused and remounts change them, so content decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
    /// Zero where the file system does not say.
    pub born: Nanos,
}

/// Changes whenever the contents may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub modified: Nanos,
}

impl From<&Metadata> for Inode {
    fn from(found: &Metadata) -> Inode {
        let born = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Inode { device: found.dev(), number: found.ino(), born: born.map_or(0, |since| since.as_nanos() as Nanos) }
    }
}

impl From<&Metadata> for Stamp {
    fn from(found: &Metadata) -> Stamp {
        Stamp { size: found.len(), modified: found.mtime().saturating_mul(SECOND).saturating_add(found.mtime_nsec()) }
    }
}

/// Says what to do about a path that cannot be read.
pub fn unreadable(path: &std::path::Path, error: &std::io::Error) -> String {
    let advice = match error.kind() {
        std::io::ErrorKind::PermissionDenied => "; grant the agent's user read access",
        _ => "",
    };
    format!("cannot read {}: {error}{advice}", path.display())
}
