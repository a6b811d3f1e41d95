//! One run of `edge-agent update`. It may be killed at any step: what changes the service is
//! written down first, and the next run undoes whatever it finds written down.

mod service;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use crate::config::{Outline, places};
use crate::disk;
use crate::update::command::version_of;
use crate::update::fetch::{Server, binary_of};
use crate::update::installation::{self, BINARY, Installation, Intent, State};
use crate::update::manifest::{Manifest, Release};
use service::{PROBATION, Service};

/// Left free, so that an update cannot stop the spool.
const RESERVE: u64 = 128 << 20;
const BAD_REMEMBERED: usize = 50;

pub struct Updater {
    outline: Outline,
    installation: Installation,
    service: Service,
    state: State,
}

impl Updater {
    pub fn new(outline: Outline) -> Result<Updater> {
        let installation = places::installation(outline.central);
        let service = Service { unit: places::unit(outline.central), data_dir: outline.service_data_dir() };
        Ok(Updater { state: installation.state(), outline, installation, service })
    }

    fn server(&self) -> Result<Server> {
        Server::new(&self.outline.update()?, &self.outline.origin)
    }

    /// The release to be on, and what keeps this host from the newest if that is another.
    fn choose(&self, manifest: &Manifest) -> Result<(Option<Release>, Option<String>)> {
        let (pin, running) = (self.outline.update()?.pin, self.state.running.as_ref().map(|release| release.id));
        // Clones often share one of the two, and seldom both.
        let host = format!("{} {}", self.outline.host, crate::process::machine_id().unwrap_or_default());
        let chosen = manifest.choose(&host, running, pin.as_deref());
        let newest =
            manifest.releases.last().filter(|newest| Some(newest.id) != chosen.map(|release| release.id).or(running));
        let remark = newest.map(|newest| match pin {
            Some(pin) => format!("pinned to {pin}"),
            None if manifest.paused => format!("{newest} is pending: the rollout is paused"),
            None => format!("{newest} is pending: this host is not in the first {}%", manifest.percent),
        });
        Ok((chosen.cloned(), remark))
    }

    /// Fetches and verifies what a run would install, and changes nothing.
    pub fn check(&self) -> Result<String> {
        let server = self.server()?;
        let (chosen, remark) = self.choose(&server.manifest(self.state.sequence)?)?;
        Ok(match chosen.filter(|release| Some(release) != self.state.running.as_ref()) {
            Some(release) if let Some(cause) = self.state.bad.get(&release.id) => {
                format!("Nothing to install: {release} failed here before: {cause}")
            }
            Some(release) => {
                if !self.installation.has(&release) {
                    server.contents(&release)?;
                }
                format!("Would install {release}, which is verified.")
            }
            None => nothing_to_do(remark),
        })
    }

    pub fn run(&mut self) -> Result<String> {
        // The keys are read first, so that their lack is named even on a host that is not set up.
        if self.installation.linked("current").is_err() {
            self.server()?.manifest(0)?;
            return self.installation.linked("current");
        }
        ensure!(rustix::process::geteuid().is_root(), "this takes root; --check does not");
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let _lock = disk::lock_dir(&self.installation.dir)?;
        self.state = self.installation.state();
        let outcome = self.recover_and_update();
        if let Err(error) = &outcome {
            (self.state.remark, self.state.failed) = (Some(format!("{error:#}")), true);
        }
        let tidied = self
            .installation
            .save(&self.state)
            .and_then(|()| if self.state.intent.is_none() { self.installation.prune(&self.state) } else { Ok(()) });
        outcome.and_then(|said| tidied.map(|()| said))
    }

    fn recover_and_update(&mut self) -> Result<String> {
        let config = std::path::absolute(&self.outline.origin.file)?;
        [&config, &self.installation.dir]
            .into_iter()
            .try_for_each(|path| installation::check_only_root_writes(path))?;
        if self.state.intent.is_some() {
            tracing::info!("undoing an update that was interrupted");
            self.undo()?;
            self.outline = Outline::read(&config, self.outline.central)?;
        }
        self.installation.link("good", &self.installation.linked("current")?)?;
        let settings = self.outline.update()?;
        settings
            .public_keys
            .iter()
            .try_for_each(|key| installation::check_only_root_writes(&self.outline.origin.resolve(key)))?;

        let server = self.server()?;
        let manifest = server.manifest(self.state.sequence)?;
        let (chosen, remark) = self.choose(&manifest)?;
        (self.state.sequence, self.state.remark, self.state.failed) = (manifest.sequence, remark.clone(), false);
        let Some(release) = chosen else { return Ok(nothing_to_do(remark)) };
        if self.installation.holds(&self.installation.linked("current")?, &release)? {
            self.state.running = Some(release);
            return Ok(nothing_to_do(remark));
        }
        if let Some(cause) = self.state.bad.get(&release.id) {
            (self.state.remark, self.state.failed) = (Some(format!("{release} failed: {cause}")), true);
            return Ok(format!("Nothing to install: {release} failed here before, and is not tried again."));
        }
        if self.service.is_stopped()? {
            return Ok(format!("Nothing is installed while {} is stopped.", self.service.unit));
        }
        self.install(&server, &release).map(|()| format!("Updated to {release}."))
    }

    fn install(&mut self, server: &Server, release: &Release) -> Result<()> {
        let lengths = binary_of(release)?.into_iter().chain(&release.files).map(|artifact| artifact.length);
        self.check_space(lengths.sum())?;
        let contents = server.contents(release)?;
        self.check_space(contents.size)?;
        tracing::info!("{release} is downloaded and verified");
        let name = self
            .installation
            .stage(release, &contents)
            .with_context(|| format!("cannot write in {}", self.installation.dir.display()))?;
        drop(contents);

        let from = self.installation.linked("current")?;
        let changes = self.installation.changes(&from, &name)?;
        changes
            .keys()
            .try_for_each(|path| installation::check_only_root_writes(&self.outline.origin.dir().join(path)))?;
        let view = self.installation.version(&name).join("preview");
        installation::preview(&view, &self.outline.origin.dir(), &changes)?;
        let live = std::path::absolute(&self.outline.origin.file)?;
        let config = if changes.is_empty() { live.clone() } else { view.join(live.file_name().unwrap_or_default()) };
        let version = match self.rehearse(release, &name, &config) {
            Ok(version) => version,
            Err(error) => {
                let own_fault = self.ask(&from, &["validate"], &live);
                own_fault.with_context(|| format!("{release} waits, since this host's own configuration is wrong"))?;
                return self.condemn(release, &error);
            }
        };
        // An outage of the server looks the same, so this is no verdict.
        let reachable = self.ask(&name, &["update", "--check"], &config);
        reachable.with_context(|| format!("{release} waits, since this host could not be updated after it"))?;
        std::fs::remove_dir_all(view)?;
        tracing::info!("{release} accepts the configuration");

        let paths = changes.keys().cloned().collect();
        self.installation.back_up(&from, &paths, &self.outline.origin.dir())?;
        self.state.intent = Some(Intent { release: release.id, from: from.clone(), paths });
        self.installation.save(&self.state)?;
        tracing::info!("switching to {release}");
        let old = self.service.main_pid()?;
        let switched = self.switch(&name, changes).and_then(|()| self.service.restart(false));
        if let Err(error) = switched {
            return self.undo().and(Err(error));
        }
        tracing::info!("restarted; watching {release} for {PROBATION:?}");
        if let Err(error) = self.service.await_health(old, &version, PROBATION) {
            let verdict = self.condemn(release, &error);
            // If the verdict cannot be saved, the service still has to come back.
            return self.undo().and(verdict);
        }
        (self.state.running, self.state.previous, self.state.intent) = (Some(release.clone()), Some(from), None);
        self.installation.save(&self.state)?;
        self.installation.link("good", &name)
    }

    fn check_space(&self, needed: u64) -> Result<()> {
        let (free, dir) =
            (disk::space(&self.installation.dir).map_or(u64::MAX, |space| space.free), self.installation.dir.display());
        ensure!(
            free >= needed.saturating_add(RESERVE),
            "the disk under {dir} has {} free, and the update needs {}; free some space",
            ByteSize(free),
            ByteSize(needed.saturating_add(RESERVE))
        );
        Ok(())
    }

    /// Has the new binary, as the service's user, say its version and check what it will be run
    /// with. That also compiles its plugins, which keeps the restart short.
    fn rehearse(&self, release: &Release, name: &str, config: &Path) -> Result<String> {
        let binary = self.installation.version(name).join(BINARY);
        let version = version_of(&binary, Some(self.service.user()?)).context("its binary does not run")?;
        ensure!(
            release.version.as_ref().is_none_or(|promised| *promised == version),
            "its binary is version {version}"
        );
        self.ask(name, &["validate"], config).context("it does not accept the configuration")?;
        let next = Outline::read(config, self.outline.central)?;
        ensure!(
            next.central == self.outline.central && next.named_data_dir == self.outline.named_data_dir,
            "its configuration changes the tier or `data_dir`"
        );
        next.update().context("its configuration would end this host's updates")?;
        Ok(version)
    }

    /// Runs a command of a version. An error names a preview's files by where they will be.
    fn ask(&self, name: &str, words: &[&str], config: &Path) -> Result<String> {
        let mut command = Command::new(self.installation.version(name).join(BINARY));
        command.args(words).arg("--config").arg(config).args(self.outline.central.then_some("--central"));
        command.env("STATE_DIRECTORY", places::system_data(self.outline.central));
        let (view, dir) = (self.installation.version(name).join("preview"), self.outline.origin.dir());
        let in_place = |text: String| text.replace(&*view.to_string_lossy(), &dir.to_string_lossy());
        self.service.run_as_user(&mut command).map_err(|error| anyhow::anyhow!(in_place(format!("{error:#}"))))
    }

    /// The link goes first, since it takes no space and so works on a full disk.
    fn switch(&self, name: &str, files: impl IntoIterator<Item = (PathBuf, Option<PathBuf>)>) -> Result<()> {
        self.installation.link("current", name)?;
        let dir = self.outline.origin.dir();
        files.into_iter().try_for_each(|(path, source)| installation::place(&dir.join(path), source.as_deref()))
    }

    fn condemn(&mut self, release: &Release, error: &anyhow::Error) -> Result<()> {
        self.state.bad.insert(release.id, format!("{error:#}"));
        while self.state.bad.len() > BAD_REMEMBERED {
            self.state.bad.pop_first();
        }
        self.installation.save(&self.state)?;
        bail!("{release} failed: {error:#}")
    }

    /// Puts back the binary and the files together.
    fn undo(&mut self) -> Result<()> {
        let Some(Intent { from, paths, .. }) = self.state.intent.clone() else { return Ok(()) };
        let backup =
            |path: &PathBuf| Some(self.installation.dir.join("backup").join(path)).filter(|saved| saved.exists());
        let switched = self.switch(&from, paths.iter().map(|path| (path.clone(), backup(path))));
        let old = self.service.main_pid()?;
        self.service.restart(true)?;
        switched?;
        self.state.intent = None;
        self.installation.save(&self.state)?;
        let version = version_of(&self.installation.version(&from).join(BINARY), None)?;
        self.service
            .await_health(old, &version, Duration::ZERO)
            .context("the old version is back in place, and does not come up")?;
        tracing::info!("back on version {version}");
        Ok(())
    }
}

fn nothing_to_do(remark: Option<String>) -> String {
    remark.map_or("Up to date.".into(), |remark| format!("Nothing to install: {remark}."))
}
