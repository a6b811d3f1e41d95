//! `cert init` and `cert issue`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use super::say;
use crate::config::places;
use crate::settings::Origin;
use crate::wire::certificates::{self, Request};
use crate::wire::tls::Files;

#[derive(Subcommand)]
pub enum Command {
    /// Make a CA: ca.pem, and ca.key, which must stay secret
    Init { dir: PathBuf },
    /// Write ca.pem, cert.pem and key.pem for one machine
    Issue {
        /// The machine's name, which collectors stamp on its events
        name: String,
        /// The CA's directory [default: that of this machine's collector]
        #[arg(long, value_name = "DIR")]
        ca: Option<PathBuf>,
        /// Where to write the three files
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Let it accept agents too
        #[arg(long)]
        collector: bool,
        /// Another name or address by which agents reach it; may be repeated
        #[arg(long, value_name = "HOST_OR_IP")]
        san: Vec<String>,
        /// How long it is valid
        #[arg(long, value_name = "N", default_value_t = certificates::DEFAULT_DAYS)]
        days: u32,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Init { dir } => {
            certificates::init(&dir)?;
            say!(
                "Made a CA in {0}. Keep ca.key secret, and issue with: edge-agent cert issue NAME --ca {0} --out DIR",
                dir.display()
            )?;
        }
        Command::Issue { name, ca, out, collector, san, days } => {
            let ca = ca.map_or_else(own_ca, Ok)?;
            certificates::issue(&Request { name, collector, other_names: san, days }, &ca, &out)?;
            let identity = Files::in_dir(&out).identity()?;
            say!(
                "Wrote ca.pem, cert.pem and key.pem for {} in {} (serial {}, valid for {days} days)",
                identity.name,
                out.display(),
                identity.serial
            )?;
        }
    }
    Ok(())
}

fn own_ca() -> Result<PathBuf> {
    let user = places::data_dir(None, &Origin::default(), true)?.join("ca");
    let system = PathBuf::from(places::SYSTEM_CONFIG).join("ca");
    Ok(if !certificates::exists(&user) && certificates::exists(&system) { system } else { user })
}
