//! Deletes the store's own oldest files, when asked to.

use std::os::unix::fs::MetadataExt;

use super::ledger::{Change, Ledger};
use super::naming::to_path;
use super::settings::Settings;
use crate::event::Nanos;
use crate::observe;

/// The ledger lists each kept file. Past this many, the oldest are left alone for good.
const MAX_KEPT: usize = 5_000_000;

/// Deletes what is too old or too much, and returns when the next file comes of age.
pub fn enforce(settings: &Settings, ledger: &mut Ledger, now: Nanos) -> Option<Nanos> {
    if ledger.kept.is_empty() || !settings.has_retention() {
        return None;
    }
    let expiry = |finished: Nanos| settings.keep_for.map(|period| finished + period.nanos());
    let mut excess = settings.keep_size.map_or(0, |limit| {
        let sizes = ledger.kept.iter().map(|kept| kept.size).chain(ledger.files.values().map(|file| file.size));
        sizes.sum::<u64>().saturating_sub(limit.0)
    });
    let mut count = 0;
    for kept in &ledger.kept {
        let path = to_path(&kept.path[..]);
        if excess > 0 || expiry(kept.finished).is_some_and(|expiry| expiry <= now) {
            // A file that someone replaced or added to is no longer ours.
            let ours = path.symlink_metadata().is_ok_and(|found| (found.ino(), found.len()) == (kept.inode, kept.size));
            if ours && let Err(error) = std::fs::remove_file(&path) {
                observe::warn_rarely("retention", format_args!("cannot delete {}: {error}", path.display()));
            }
        } else if ledger.kept.len() - count > MAX_KEPT {
            observe::warn_rarely(
                "retention",
                format_args!("over {MAX_KEPT} files are kept, so {} will not be deleted", path.display()),
            );
        } else {
            break;
        }
        (count, excess) = (count + 1, excess.saturating_sub(kept.size));
    }
    if count > 0 {
        ledger.note(vec![Change::Deleted(count)]);
    }
    expiry(ledger.kept.front()?.finished)
}
