//! One look at the disk: the files that match, and the directories around them.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, FileType};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::glob::{Globs, Step};
use super::rotation;
use crate::source::files::{Content, Inode, Stamp, is_foreign_archive, strip_packing, unreadable};

/// More matches than this mean a glob that has run away.
const MAX_MATCHES: usize = 1_000_000;

/// A regular file.
#[derive(Clone, Debug)]
pub struct Found {
    /// The path by which a glob reached it, else the same as `location`.
    pub name: Arc<Path>,
    /// Its path with no links in it.
    pub location: Arc<Path>,
    pub inode: Inode,
    pub stamp: Stamp,
}

impl Found {
    pub fn at(location: &Path) -> Option<Found> {
        let found = location.symlink_metadata().ok().filter(|found| found.is_file())?;
        let location = Arc::<Path>::from(location);
        Some(Found { name: location.clone(), location, inode: (&found).into(), stamp: (&found).into() })
    }

    pub fn file_name(&self) -> &[u8] {
        file_name(&self.location)
    }

    pub fn is_packed(&self) -> bool {
        strip_packing(self.file_name()).is_some()
    }

    /// "Not found" also if another file has taken the name since.
    pub fn open(&self) -> io::Result<Content> {
        let content = Content::open(&self.location)?;
        if Inode::from(&content.file.metadata()?) == self.inode { Ok(content) } else { Err(ErrorKind::NotFound.into()) }
    }
}

pub fn file_name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// An entry that looks rotated from some name, and whether convincingly.
type Rotated = (usize, bool);

#[derive(Default)]
struct Dir {
    /// Sorted by name, each with its inode's number.
    entries: Vec<(OsString, FileType, u64)>,
    subdirs: OnceCell<Vec<OsString>>,
    /// By live name.
    rotated: OnceCell<HashMap<Vec<u8>, Vec<Rotated>>>,
}

impl Dir {
    fn read(path: &Path) -> io::Result<Dir> {
        let entries = fs::read_dir(path)?
            .flatten()
            .filter_map(|entry| Some((entry.file_name(), entry.file_type().ok()?, entry.ino())));
        let mut entries = Vec::from_iter(entries);
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        Ok(Dir { entries, ..Dir::default() })
    }

    fn subdirs(&self) -> &[OsString] {
        self.subdirs.get_or_init(|| {
            self.entries.iter().filter(|(_, kind, _)| kind.is_dir()).map(|(name, ..)| name.clone()).collect()
        })
    }

    fn rotated_from(&self, live: &[u8]) -> &[Rotated] {
        let index = || {
            let mut rotated = HashMap::<_, Vec<_>>::default();
            for (index, (name, ..)) in self.entries.iter().enumerate() {
                rotation::bases(name.as_bytes())
                    .into_iter()
                    .for_each(|base| rotated.entry(base.name).or_default().push((index, base.convincing)));
            }
            rotated
        };
        self.rotated.get_or_init(index).get(live).map_or(&[], Vec::as_slice)
    }
}

#[derive(Default)]
pub struct Listing {
    pub matched: Vec<Found>,
    /// Where a change could matter.
    pub watched: HashSet<PathBuf>,
    /// Unreadable paths, each with what to tell the operator.
    pub errors: HashMap<PathBuf, String>,
    /// An error may pass, or a doubt about a file end, with no notification.
    pub worth_retrying: bool,
    /// The globs that match nothing, with the cause.
    pub idle_globs: Vec<(String, String)>,
    /// One of the matches that are in a format that cannot be read.
    pub skipped_archive: Option<PathBuf>,
    dirs: HashMap<PathBuf, Rc<Dir>>,
    /// Directories that `**` has been through, so that a loop of links ends.
    visited: HashSet<(PathBuf, usize)>,
    /// The deepest thing that the current glob needed and did not find.
    lacking: Option<String>,
}

pub fn may_pass(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EIO | libc::ESTALE))
}

impl Listing {
    pub fn of(globs: &Globs) -> Listing {
        let mut listing = Listing::default();
        for glob in &globs.included {
            let before = listing.matched.len();
            listing.walk(globs, &glob.steps, Path::new("/"), Path::new("/"));
            let lacking = listing.lacking.take().unwrap_or_else(|| "no file has such a name".into());
            listing.idle_globs.extend((listing.matched.len() == before).then(|| (glob.text.clone(), lacking)));
            listing.visited.clear();
        }
        listing
    }

    fn walk(&mut self, globs: &Globs, steps: &[Step], shown: &Path, real: &Path) {
        let Some((step, later)) = steps.split_first() else { return };
        if let Step::Name(name) = step {
            if name == ".." {
                return self.walk(globs, later, &shown.join(name), parent(real));
            }
            let kind = self.check(&shown.join(name), real.join(name).symlink_metadata()).map(|found| found.file_type());
            if later.is_empty() || kind.is_none_or(|kind| !kind.is_dir()) {
                self.watched.insert(real.to_owned());
            }
            return kind.into_iter().for_each(|kind| self.enter(globs, later, shown, real, name, kind));
        }
        let deep = matches!(step, Step::AnyDepth);
        if deep && !self.visited.insert((real.to_owned(), steps.len())) {
            return;
        }
        if deep {
            self.walk(globs, later, shown, real);
        }
        for (name, kind, _) in
            self.dir(real).entries.iter().filter(|(name, kind, _)| !(deep && kind.is_file()) && step.matches(name))
        {
            self.enter(globs, if deep { steps } else { later }, shown, real, name, *kind);
        }
    }

    fn enter(&mut self, globs: &Globs, steps: &[Step], shown: &Path, real: &Path, name: &OsStr, kind: FileType) {
        let (shown, mut real) = (shown.join(name), real.join(name));
        if kind.is_symlink() {
            let Some(target) = self.check(&shown, real.canonicalize()) else {
                // Its target may be between a rename and a create.
                let awaited = real.read_link().and_then(|target| parent(&parent(&real).join(target)).canonicalize());
                return self.watched.extend(awaited);
            };
            real = target;
        }
        if !steps.is_empty() {
            if kind.is_dir() || (kind.is_symlink() && real.is_dir()) {
                self.walk(globs, steps, &shown, &real);
            }
        } else if !globs.excludes(&shown)
            && let Some(found) = self.check(&shown, real.metadata())
        {
            if !found.is_file() {
                self.lacking = Some(format!("{} is not a regular file; for a directory, add /*.log", shown.display()));
            } else if is_foreign_archive(file_name(&shown)) {
                self.skipped_archive.get_or_insert(shown);
            } else if self.matched.len() >= MAX_MATCHES {
                self.errors.insert(
                    PathBuf::new(),
                    format!("over {MAX_MATCHES} files match, and the rest are not read; narrow `paths`"),
                );
            } else {
                self.watched.extend(kind.is_symlink().then(|| parent(&real).to_owned()));
                let name = Arc::<Path>::from(shown);
                let location = if *name == *real { name.clone() } else { real.into() };
                self.matched.push(Found { name, location, inode: (&found).into(), stamp: (&found).into() });
            }
        }
    }

    fn check<T>(&mut self, path: &Path, result: io::Result<T>) -> Option<T> {
        match &result {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                self.lacking = Some(format!("{} does not exist", path.display()));
            }
            Err(error) => self.fail(path, error),
            Ok(_) => {}
        }
        result.ok()
    }

    pub fn fail(&mut self, path: &Path, error: &io::Error) {
        self.worth_retrying |= may_pass(error);
        self.errors.insert(path.to_owned(), unreadable(path, error));
    }

    fn dir(&mut self, path: &Path) -> Rc<Dir> {
        if let Some(dir) = self.dirs.get(path) {
            return dir.clone();
        }
        crate::observe::still_moving();
        let dir = self.check(path, Dir::read(path)).inspect(|_| _ = self.watched.insert(path.to_owned()));
        self.dirs.entry(path.to_owned()).insert_entry(Rc::new(dir.unwrap_or_default())).get().clone()
    }

    /// Whether some directory on the way to `path` could not be read.
    pub fn hides(&self, path: &Path) -> bool {
        !self.errors.is_empty() && path.ancestors().any(|dir| self.errors.contains_key(dir))
    }

    /// Every regular file in the directory of `location`, whatever its name.
    pub fn siblings(&mut self, location: &Path) -> Vec<Found> {
        let dir = parent(location);
        self.dir(dir).entries.iter().filter_map(|(name, ..)| Found::at(&dir.join(name))).collect()
    }

    /// The directory of `live`, and those just below it that have no live file of that name, where
    /// logrotate's `olddir` is.
    fn homes(&mut self, live: &Path) -> Vec<(PathBuf, Rc<Dir>)> {
        const MOST_SEARCHED: usize = 32;
        let own = self.dir(parent(live));
        let below = own.subdirs().iter().take(MOST_SEARCHED).map(|name| parent(live).join(name));
        let readable = below.filter(|dir| rustix::fs::access(dir, rustix::fs::Access::READ_OK).is_ok());
        let archives = readable.filter(|dir| !dir.join(live.file_name().unwrap_or_default()).exists());
        let mut homes = Vec::from_iter(archives.map(|path| (path.clone(), self.dir(&path))));
        homes.push((parent(live).to_owned(), own));
        homes
    }

    /// The files whose names say that they were rotated from `live`, each with whether that is convincing.
    pub fn rotated_from(&mut self, live: &Path) -> Vec<(Found, bool)> {
        let mut rotated = Vec::new();
        for (path, dir) in self.homes(live) {
            let found =
                |(index, convincing): &Rotated| Some((Found::at(&path.join(&dir.entries[*index].0))?, *convincing));
            rotated.extend(dir.rotated_from(file_name(live)).iter().filter_map(found));
        }
        rotated
    }

    /// The names and inodes of `live` and the files rotated from it. If two listings agree on
    /// them, no rotation ran in between.
    pub fn family(&mut self, live: &Path) -> Vec<(OsString, u64)> {
        let mut family = Vec::new();
        for (_, dir) in self.homes(live) {
            let own = dir.entries.binary_search_by(|(name, ..)| name.as_bytes().cmp(file_name(live))).ok();
            let members = own.into_iter().chain(dir.rotated_from(file_name(live)).iter().map(|(index, _)| *index));
            family.extend(members.map(|index| (dir.entries[index].0.clone(), dir.entries[index].2)));
        }
        family
    }
}
