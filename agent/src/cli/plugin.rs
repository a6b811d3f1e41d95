//! The `plugin` commands.

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Compile standard input to standard output; the agent runs this for itself
    #[command(hide = true)]
    Compile,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Compile => crate::plugin::compile_stdin(),
    }
}
