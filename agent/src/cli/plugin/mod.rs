//! The `plugin` commands.

mod run;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Pass lines through a plugin, and print the result
    Run(run::Arguments),
    /// Compile standard input to standard output; the agent runs this for itself
    #[command(hide = true)]
    Compile,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Run(arguments) => run::run(arguments),
        Command::Compile => crate::plugin::compile_stdin(),
    }
}
