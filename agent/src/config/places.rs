//! Where things are when nothing says. The two tiers have separate places, so they can share a host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use directories::ProjectDirs;

use crate::settings::Origin;
use crate::update::installation::Installation;

pub const SYSTEM_CONFIG: &str = "/etc/edge-agent";
pub const SYSTEM_DATA: &str = "/var/lib/edge-agent";

pub fn tier(central: bool) -> &'static str {
    if central { "central" } else { "agent" }
}

pub fn unit(central: bool) -> &'static str {
    if central { "edge-agent-central.service" } else { "edge-agent.service" }
}

/// Where `service install` writes a unit.
pub fn own_unit(name: &str) -> PathBuf {
    Path::new("/etc/systemd/system").join(name)
}

pub fn system_config(central: bool) -> PathBuf {
    Path::new(SYSTEM_CONFIG).join(format!("{}.toml", tier(central)))
}

pub fn system_data(central: bool) -> PathBuf {
    Path::new(SYSTEM_DATA).join(tier(central))
}

pub fn installation(central: bool) -> Installation {
    Installation { dir: Path::new(SYSTEM_DATA).join("updates").join(tier(central)) }
}

fn user_dirs() -> Result<ProjectDirs> {
    ProjectDirs::from("", "", "edge-agent")
        .context("this user has no home directory; set `data_dir`, or give --data-dir")
}

pub fn user_config_dir() -> Result<PathBuf> {
    Ok(user_dirs()?.config_dir().to_owned())
}

/// For commands that have no data directory.
pub fn plugin_cache() -> Option<PathBuf> {
    Some(user_dirs().ok()?.cache_dir().join("plugins"))
}

/// The user's file, then the service's.
pub fn config_candidates(central: bool) -> Vec<PathBuf> {
    let dirs = user_config_dir().ok().into_iter().chain([SYSTEM_CONFIG.into()]);
    dirs.map(|dir| dir.join(format!("{}.toml", tier(central)))).collect()
}

pub fn find_config(central: bool) -> Option<PathBuf> {
    config_candidates(central).into_iter().find(|path| path.exists())
}

pub fn data_dir(named: Option<&Path>, origin: &Origin, central: bool) -> Result<PathBuf> {
    Ok(match named {
        Some(dir) => origin.resolve(dir),
        // Set by systemd, wherever the service's configuration is.
        None if let Some(dir) =
            std::env::var_os("STATE_DIRECTORY").filter(|dir| Path::new(dir).starts_with(SYSTEM_DATA)) =>
        {
            dir.into()
        }
        None if origin.dir().starts_with(SYSTEM_CONFIG) && !origin.file.as_os_str().is_empty() => system_data(central),
        None => user_dirs()?.data_local_dir().join(tier(central)),
    })
}
