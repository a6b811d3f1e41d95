//! File names. A key is a rendered path with a mark where the sequence number goes.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::settings::Settings;
use crate::disk;
use crate::event::{MILLISECOND, now};
use crate::template::SEQ_MARK;

pub type Key = std::sync::Arc<[u8]>;

/// The digits of a number that the template did not ask for.
const IMPLIED_WIDTH: usize = 6;

/// A staged file's number is the milliseconds since 1970, then one of so many tags, drawn at each
/// start. So names sort by time, and two collectors need not look at each other's.
const TAGS: u64 = 1_000_000;

pub struct Names {
    /// `None` if the template has no `{seq}`: then the first file has no number.
    width: Option<usize>,
    prefix: Vec<u8>,
    suffix: Vec<u8>,
    /// By the hash of a file's path without its number: one more than the highest in use.
    next_seq: HashMap<u64, u64>,
    /// The directories whose files are in `next_seq`.
    listed: HashSet<u64>,
    /// The last number given, where the directory does not show which are in use.
    stamp: Option<u64>,
}

fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(memchr::memrchr(b'/', path).map_or(0, |slash| slash + 1))
}

pub fn to_path(bytes: impl Into<Vec<u8>>) -> PathBuf {
    OsString::from_vec(bytes.into()).into()
}

impl Names {
    pub fn new(settings: &Settings, staged: bool) -> Names {
        let [prefix, suffix] =
            [&settings.in_progress_prefix, &settings.in_progress_suffix].map(|text| text.clone().into_bytes());
        Names {
            width: settings.path.seq_widths().next(),
            prefix,
            suffix,
            next_seq: HashMap::new(),
            listed: HashSet::new(),
            stamp: staged.then(|| crate::process::random() % TAGS),
        }
    }

    /// What stands before and after the number. With no `{seq}`, it goes before the extension.
    fn around_number<'a>(&self, key: &'a [u8]) -> (Vec<u8>, &'a [u8]) {
        if let Some(mark) = memchr::memchr(SEQ_MARK, key) {
            return (key[..mark].to_vec(), &key[mark + 1..]);
        }
        let (dir, name) = split_name(key);
        let bare = name.strip_suffix(b".gz").or(name.strip_suffix(b".zst")).unwrap_or(name);
        let (stem, extension) =
            key.split_at(dir.len() + memchr::memrchr(b'.', bare).filter(|dot| *dot > 0).unwrap_or(bare.len()));
        ([stem, b"_"].concat(), extension)
    }

    pub fn finished(&self, key: &[u8], seq: u64) -> PathBuf {
        if self.width.is_none() && seq == 0 {
            return to_path(key);
        }
        let ((before, after), width) = (self.around_number(key), self.width.unwrap_or(IMPLIED_WIDTH));
        to_path([&before, format!("{seq:0width$}").as_bytes(), after].concat())
    }

    pub fn working(&self, key: &[u8], seq: u64) -> PathBuf {
        let finished = self.finished(key, seq);
        if self.prefix.is_empty() && self.suffix.is_empty() {
            return finished;
        }
        let (dir, name) = split_name(finished.as_os_str().as_bytes());
        to_path([dir, &self.prefix, name, &self.suffix].concat())
    }

    /// A number above all that this key's files have, finished or not, ours or not.
    pub fn claim(&mut self, key: &[u8], at_least: u64) -> io::Result<u64> {
        if let Some(last) = &mut self.stamp {
            let millis = (now().max(0) / MILLISECOND) as u64;
            *last = millis.max(*last / TAGS + 1).max(at_least.div_ceil(TAGS)) * TAGS + *last % TAGS;
            return Ok(*last);
        }
        let dir = split_name(key).0;
        if !self.listed.contains(&xxh3_64(dir)) {
            self.list(dir)?;
        }
        let (before, after) = self.around_number(key);
        let family = family(&before, after);
        let mut seq = self.next_seq.get(&family).map_or(0, |next| *next).max(at_least);
        let taken = |path: &Path| disk::existing(path.symlink_metadata()).map(|found| found.is_some());
        let renames = !self.prefix.is_empty() || !self.suffix.is_empty();
        while taken(&self.working(key, seq))? || (renames && taken(&self.finished(key, seq))?) {
            seq += 1;
        }
        self.next_seq.insert(family, seq + 1);
        Ok(seq)
    }

    /// Takes back a number that no file came of.
    pub fn unclaim(&mut self, key: &[u8], seq: u64) {
        let (before, after) = self.around_number(key);
        self.next_seq.entry(family(&before, after)).and_modify(|next| *next = seq.min(*next));
    }

    fn list(&mut self, dir: &[u8]) -> io::Result<()> {
        let width = self.width.unwrap_or(IMPLIED_WIDTH).max(1);
        let Some(entries) = disk::existing(to_path(dir).read_dir())? else { return Ok(()) };
        for entry in entries {
            let name = entry?.file_name().into_vec();
            let bare = name.strip_prefix(&self.prefix[..]).and_then(|name| name.strip_suffix(&self.suffix[..]));
            let (path, mut end) = ([dir, bare.unwrap_or(&name)].concat(), dir.len());
            // Which digits are the number is not known here, so each run counts as a candidate.
            for run in path[dir.len()..].chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
                end += run.len();
                for digits in [run.len(), width].into_iter().filter(|digits| (width..=run.len()).contains(digits)) {
                    if let Some(seq) =
                        str::from_utf8(&path[end - digits..end]).ok().and_then(|text| text.parse::<u64>().ok())
                        && seq < u64::from(u32::MAX / 2)
                    {
                        let next = self.next_seq.entry(family(&path[..end - digits], &path[end..])).or_default();
                        *next = (seq + 1).max(*next);
                    }
                }
            }
        }
        self.listed.insert(xxh3_64(dir));
        Ok(())
    }

    /// The directories can be listed again, so this is only a cache.
    pub fn forget_above(&mut self, limit: usize) {
        if self.next_seq.len() + self.listed.len() > limit {
            (self.next_seq, self.listed) = Default::default();
        }
    }
}

fn family(before: &[u8], after: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(after, xxh3_64(before))
}

/// Whether something that is not ours stands in this one key's way, as `lost+found` does for a
/// category of that name. What is wrong with the root is wrong for all keys, and does not count.
pub fn is_blocked(key: &[u8], root: &Path) -> bool {
    use rustix::fs::{Access, access};
    let path = to_path(key);
    let below_root = path
        .ancestors()
        .skip(usize::from(key.contains(&SEQ_MARK)))
        .take_while(|part| part.as_os_str().len() > root.as_os_str().len());
    let Some((part, _)) = below_root.filter_map(|part| Some((part, part.symlink_metadata().ok()?))).next() else {
        return false;
    };
    let is_usable = |found: std::fs::Metadata| if part == path { found.is_file() } else { found.is_dir() };
    !(part.metadata().is_ok_and(is_usable) && access(part, Access::WRITE_OK).is_ok())
}

/// The same key under `%blocked`, which no value can name, so that it holds up no other.
pub fn divert(key: &[u8], root: &Path) -> Vec<u8> {
    let (root, rest) = key.split_at(root.as_os_str().len());
    let shown = String::from_utf8_lossy(key).replace('\0', "{seq}");
    crate::observe::warn_rarely(
        "blocked",
        format_args!("something is in the way of {shown}, so its events are stored under %blocked beside it"),
    );
    [root, b"%blocked/", rest].concat()
}
