//! What is wrong with a source's paths, each reported once for as long as it lasts.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::observe::Problem;

const MOST: usize = 100;

pub struct Problems {
    subject: String,
    by_path: HashMap<PathBuf, Problem>,
}

impl Problems {
    pub fn new(subject: String) -> Problems {
        Problems { subject, by_path: HashMap::new() }
    }

    pub fn raise(&mut self, path: PathBuf, cause: &str) {
        if self.by_path.len() < MOST || self.by_path.contains_key(&path) {
            self.by_path.entry(path).or_insert_with(|| Problem::new(&self.subject)).raise(cause);
        }
    }

    /// Raises these, and clears all others.
    pub fn replace(&mut self, causes: HashMap<PathBuf, String>) {
        self.by_path.extract_if(|path, _| !causes.contains_key(path)).for_each(|(_, problem)| problem.clear());
        causes.into_iter().for_each(|(path, cause)| self.raise(path, &cause));
    }
}
