//! Globs, one name at a time, so that a scan opens only directories that can lead to a match.

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path};

use anyhow::{Context, Result};
use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

pub enum Step {
    Name(OsString),
    Wild(GlobMatcher),
    /// `**`
    AnyDepth,
}

impl Step {
    /// As in a shell, a leading dot has to be asked for.
    pub fn matches(&self, name: &OsStr) -> bool {
        let hidden = name.as_encoded_bytes().starts_with(b".");
        match self {
            Step::Name(own) => own == name,
            Step::Wild(matcher) => matcher.is_match(name) && (!hidden || matcher.glob().glob().starts_with('.')),
            Step::AnyDepth => !hidden,
        }
    }
}

pub struct Glob {
    pub text: String,
    /// From the root.
    pub steps: Vec<Step>,
}

impl Glob {
    fn new(text: &str, base: &Path) -> Result<Glob> {
        let names = |path: &Path| -> Vec<OsString> {
            path.components()
                .filter(|part| !matches!(part, Component::RootDir | Component::CurDir))
                .map(|part| part.as_os_str().into())
                .collect()
        };
        let mut steps = Vec::from_iter(names(base).into_iter().filter(|_| !text.starts_with('/')).map(Step::Name));
        for name in names(Path::new(text)) {
            steps.push(match name.to_string_lossy().as_ref() {
                "**" => Step::AnyDepth,
                wild if wild.contains(['*', '?', '[', '{', '\\']) => {
                    let glob = GlobBuilder::new(wild).build();
                    Step::Wild(
                        glob.with_context(|| {
                            format!(
                                "{text:?} is not a glob; put \\ before a plain [ or {{, and no slash between braces"
                            )
                        })?
                        .compile_matcher(),
                    )
                }
                _ => Step::Name(name),
            });
        }
        if matches!(steps.last(), Some(Step::AnyDepth)) {
            steps.extend(Glob::new("*", Path::new("/"))?.steps);
        }
        Ok(Glob { text: text.to_owned(), steps })
    }

    fn matches(&self, path: &Path) -> bool {
        fn walk(steps: &[Step], names: &[&OsStr]) -> bool {
            match (steps, names) {
                ([Step::AnyDepth, later @ ..], _) => {
                    walk(later, names) || (!names.is_empty() && walk(steps, &names[1..]))
                }
                ([step, later @ ..], [name, rest @ ..]) => step.matches(name) && walk(later, rest),
                _ => steps.is_empty() && names.is_empty(),
            }
        }
        walk(&self.steps, &Vec::from_iter(path.iter().skip(1)))
    }
}

/// What some [`Globs`] were made from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Patterns {
    pub paths: Vec<String>,
    pub exclude: Vec<String>,
    pub base: OsString,
}

pub struct Globs {
    pub patterns: Patterns,
    pub included: Vec<Glob>,
    excluded: Vec<Glob>,
}

impl Globs {
    pub fn new(paths: &[String], exclude: &[String], base: &Path) -> Result<Globs> {
        let anywhere = |text: &String| match text.contains('/') && !text.starts_with("**") {
            true => Glob::new(text, base),
            false => Glob::new(&format!("/**/{text}"), base),
        };
        Ok(Globs {
            patterns: Patterns { paths: paths.into(), exclude: exclude.into(), base: base.into() },
            included: paths.iter().map(|text| Glob::new(text, base)).collect::<Result<_>>()?,
            excluded: exclude.iter().map(anywhere).collect::<Result<_>>()?,
        })
    }

    pub fn excludes(&self, path: &Path) -> bool {
        self.excluded.iter().any(|glob| glob.matches(path))
    }

    pub fn covers(&self, path: &Path) -> bool {
        self.included.iter().any(|glob| glob.matches(path)) && !self.excludes(path)
    }
}

#[test]
fn globs_and_exclusions() {
    let globs =
        Globs::new(&["logs/**/*.{log,out}".into()], &["debug*".into(), "logs/old/**".into()], Path::new("/a[1]"))
            .unwrap();
    for (path, covered) in [
        ("x.log", true),
        ("b/c/x.out", true),
        ("x.txt", false),
        (".x.log", false),
        ("b/debug.log", false),
        ("old/b/x.log", false),
    ] {
        assert_eq!(globs.covers(&Path::new("/a[1]/logs").join(path)), covered, "{path}");
    }
}
