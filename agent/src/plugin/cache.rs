//! Compiled plugins on disk. A child process compiles, so the agent stays small.
//!
//! A file's name is a hash of the plugin and the target, then a hash of that and its contents.
//! Machine code that does not match its name is never run.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use edge_agent_wasm_host::Plugin;
use xxhash_rust::xxh3::Xxh3;

/// Older files go, so that years of plugin updates do not fill the disk.
const MOST_KEPT: usize = 32;

pub fn load(wasm: &[u8], dir: &Path) -> Result<Plugin> {
    let mut target = Xxh3::new();
    edge_agent_wasm_host::hash_target(&mut target);
    let key = format!("{}-{:016x}-", &crate::process::sha256_hex(wasm)[..32], target.digest());
    crate::disk::make_private_dir(dir)?;
    let path = match find(&key, dir)? {
        Some(path) => path,
        None => compile(wasm, &key, dir)?,
    };
    // SAFETY: only this user can write the file, its hash shows that it is what `compile` made
    // of this plugin, and it is replaced only by renaming.
    unsafe { Plugin::load(&path) }
}

fn name_for(key: &str, path: &Path) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    hasher.update(key.as_bytes());
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 64 << 10]);
    while let size @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..size]);
    }
    Ok(format!("{key}{:032x}.compiled", hasher.digest128()))
}

fn find(key: &str, dir: &Path) -> Result<Option<PathBuf>> {
    for entry in dir.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(key)) {
        let private = entry.metadata().is_ok_and(|found| {
            found.is_file() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0
        });
        if private && name_for(key, &entry.path()).is_ok_and(|name| entry.file_name() == name.as_str()) {
            return Ok(Some(entry.path()));
        }
        tracing::warn!("{} is damaged or not this agent's; compiling the plugin again", entry.path().display());
        let _ = fs::remove_file(entry.path());
    }
    Ok(None)
}

fn compile(wasm: &[u8], key: &str, dir: &Path) -> Result<PathBuf> {
    /// Smaller ones take a moment.
    const SLOW: usize = 4 << 20;
    if wasm.len() > SLOW {
        tracing::info!("compiling a large plugin, which takes a while the first time");
    }
    let staged = tempfile::NamedTempFile::new_in(dir).with_context(|| format!("cannot write in {}", dir.display()))?;
    // By this name it is still the running version after an upgrade has replaced the file.
    let mut compiler = Command::new("/proc/self/exe");
    compiler.args(["plugin", "compile"]).stdin(Stdio::piped()).stdout(staged.reopen()?).stderr(Stdio::piped());
    let mut child = compiler.spawn().context("cannot start the compiler")?;
    let sent = child.stdin.take().expect("piped").write_all(wasm);
    let ended = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    ensure!(complaint.is_empty() || ended.status.success(), "{}", complaint.trim().trim_start_matches("error: "));
    ensure!(
        ended.status.success() && sent.is_ok(),
        "the compiler ended with {}; it may be short of memory",
        ended.status
    );
    let path = dir.join(name_for(key, staged.path())?);
    staged.as_file().sync_data()?;
    // Most of an interpreter never runs, and need not stay in memory.
    crate::disk::uncache(staged.as_file(), 0..u32::MAX.into());
    staged.persist(&path)?;

    let mut kept = Vec::from_iter(
        dir.read_dir()?.flatten().map(|entry| (entry.metadata().and_then(|found| found.modified()).ok(), entry.path())),
    );
    kept.sort();
    kept.iter().rev().skip(MOST_KEPT).filter(|(_, old)| *old != path).for_each(|(_, old)| _ = fs::remove_file(old));
    Ok(path)
}

/// The child's side.
pub fn compile_stdin() -> Result<()> {
    let mut wasm = Vec::new();
    io::stdin().read_to_end(&mut wasm)?;
    let mut stdout = io::stdout();
    stdout.write_all(&edge_agent_wasm_host::compile(&wasm)?)?;
    Ok(stdout.flush()?)
}
