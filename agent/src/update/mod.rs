//! Signed releases: how they are published, fetched and kept on a host.

mod archive;
pub mod command;
pub mod fetch;
pub mod installation;
pub mod manifest;
pub mod publish;

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::List;

/// Lets `edge-agent update` install signed releases. Run `service install` after adding it.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "update")]
pub struct Settings {
    /// A published directory, on any web server or under `/releases/` on a collector.
    pub url: String,
    /// Files that `release keygen` made. A manifest must be signed by one of them.
    #[serde(default)]
    pub public_keys: List<PathBuf>,
    /// Takes only releases of this version.
    pub pin: Option<String>,
    /// The CA of an HTTPS server that has no public one.
    pub ca: Option<PathBuf>,
}

/// What a binary runs on, as releases name it.
fn own_target() -> String {
    format!("{}-linux", std::env::consts::ARCH)
}

/// From an executable's header. `None` for anything else, such as a script.
fn target_of(binary: &[u8]) -> Option<String> {
    let machine = binary.strip_prefix(b"\x7fELF")?.get(14..16)?;
    Some(match u16::from_le_bytes([machine[0], machine[1]]) {
        62 => "x86_64-linux".into(),
        183 => "aarch64-linux".into(),
        243 => "riscv64-linux".into(),
        other => format!("machine{other}-linux"),
    })
}
