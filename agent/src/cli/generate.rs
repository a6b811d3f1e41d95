//! `generate`: the files that are made from the code.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Subcommand};
use clap_complete::Shell;

use super::{Cli, say};
use crate::config::reference;

#[derive(Subcommand)]
pub enum Command {
    /// Print the configuration's JSON schema
    Schema,
    /// Print the configuration's reference, as Markdown
    Reference,
    /// Print the list of metrics, as Markdown
    Metrics,
    /// Write manual pages and shell completions under a directory such as /usr/share
    Share { dir: PathBuf },
}

pub fn run(command: Command) -> Result<()> {
    let text = match command {
        Command::Schema => reference::schema(),
        Command::Reference => reference::page(),
        Command::Metrics => reference::metrics_page(),
        Command::Share { dir } => {
            let made = |under| fs::create_dir_all(dir.join(under)).map(|()| dir.join(under));
            clap_mangen::generate_to(Cli::command(), made("man/man1")?)?;
            let shells = [
                (Shell::Bash, "bash-completion/completions"),
                (Shell::Zsh, "zsh/vendor-completions"),
                (Shell::Fish, "fish/vendor_completions.d"),
            ];
            for (shell, under) in shells {
                clap_complete::generate_to(shell, &mut Cli::command(), "edge-agent", made(under)?)?;
            }
            return Ok(());
        }
    };
    Ok(say!("{}", text.trim_end())?)
}
