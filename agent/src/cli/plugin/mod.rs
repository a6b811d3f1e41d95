//! The `plugin` commands.

mod build;
mod new;
mod run;

use anyhow::Result;
use clap::{Subcommand, ValueEnum};

use crate::plugin::World;

#[derive(Subcommand)]
pub enum Command {
    /// Start a plugin, in a new directory
    New(new::Arguments),
    /// Turn a plugin's directory into a .wasm file
    Build(build::Arguments),
    /// Pass lines through a plugin, and print the result
    Run(run::Arguments),
    /// Compile standard input to standard output; the agent runs this for itself
    #[command(hide = true)]
    Compile,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::New(arguments) => new::run(arguments),
        Command::Build(arguments) => build::run(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Compile => crate::plugin::compile_stdin(),
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    C,
    #[value(alias = "py")]
    Python,
    #[value(alias = "javascript")]
    Js,
}

/// In the WIT, and of the source file that implements it.
fn world_name(world: World) -> &'static str {
    match world {
        World::Interceptor => "interceptor",
        World::Bucketer => "bucketer",
    }
}
