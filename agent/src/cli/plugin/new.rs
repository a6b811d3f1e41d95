//! `plugin new`: one of the SDK's examples, with the SDK and the WIT beside it.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::{Language, world_name};
use crate::plugin::World;

#[derive(Args)]
pub struct Arguments {
    /// Of the plugin, and of its directory
    name: String,
    /// The language to write it in
    #[arg(long)]
    lang: Language,
    /// Choose a bucket for each event, instead of filtering
    #[arg(long)]
    bucketer: bool,
}

/// Files of `sdk/`, each with its path in the project.
macro_rules! files {
    ($from:expr => $to:literal: $($path:literal),*) => {
        vec![$((concat!($to, $path), include_str!(concat!("../../../../sdk/", $from, $path)).to_owned())),*]
    };
}

fn files(name: &str, language: Language, world: World) -> Vec<(&'static str, String)> {
    use {Language::*, World::*};
    let mut example = match (language, world) {
        (Rust, Interceptor) => files!("rust/examples/interceptor/" => "": "Cargo.toml", "src/lib.rs"),
        (Rust, Bucketer) => files!("rust/examples/bucketer/" => "": "Cargo.toml", "src/lib.rs"),
        (C, Interceptor) => files!("c/examples/" => "": "interceptor.c", "test_interceptor.c"),
        (C, Bucketer) => files!("c/examples/" => "": "bucketer.c", "test_bucketer.c"),
        (Python, Interceptor) => files!("python/examples/" => "": "interceptor.py", "test_interceptor.py"),
        (Python, Bucketer) => files!("python/examples/" => "": "bucketer.py", "test_bucketer.py"),
        (Js, Interceptor) => files!("js/examples/" => "": "interceptor.js", "interceptor.test.js"),
        (Js, Bucketer) => files!("js/examples/" => "": "bucketer.js", "bucketer.test.js"),
    };
    if let Some((_, manifest)) = example.iter_mut().find(|(path, _)| *path == "Cargo.toml") {
        // The suffix keeps the package clear of its dependencies' names, and of Rust's keywords.
        let package = |name| format!("\"{name}-plugin\"");
        *manifest = manifest.replace(&package(world_name(world)), &package(name)).replace("../..", "edge-agent-sdk");
    }
    let (sdk, wit, ignored) = match language {
        Rust => (
            files!("rust/" => "edge-agent-sdk/":
                "Cargo.toml", "src/event.rs", "src/glue.rs", "src/lib.rs", "src/output.rs", "src/testing.rs"),
            "edge-agent-sdk/wit/plugin.wit",
            "/target",
        ),
        C => (
            files!("c/edge-agent/" => "edge-agent/":
                "batch.c", "batch.h", "component.c", "config.c", "plugin.h", "testing.c", "testing.h"),
            "wit/plugin.wit",
            "/test",
        ),
        Python => (
            files!("python/edge_agent/" => "edge_agent/":
                "__init__.py", "batch.py", "component.py", "host.py", "testing.py"),
            "wit/plugin.wit",
            "__pycache__",
        ),
        Js => (
            files!("js/" => "": "package.json", "edge-agent/batch.js", "edge-agent/component.js",
                "edge-agent/host.js", "edge-agent/index.js", "edge-agent/testing.js"),
            "wit/plugin.wit",
            "/node_modules",
        ),
    };
    let rest =
        vec![(wit, include_str!("../../../../wit/plugin.wit").into()), (".gitignore", format!("/*.wasm\n{ignored}\n"))];
    [example, sdk, rest].concat()
}

pub fn run(Arguments { name, lang, bucketer }: Arguments) -> Result<()> {
    ensure!(
        name.len() <= 64
            && name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|each| each.is_ascii_alphanumeric() || "-_".contains(each)),
        "{name:?} cannot name a plugin; use up to 64 letters, digits, - and _, beginning with a letter"
    );
    match fs::create_dir(&name) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} exists already; choose another name, or remove it")
        }
        made => made.with_context(|| format!("cannot make the directory {name}"))?,
    }
    let world = if bucketer { World::Bucketer } else { World::Interceptor };
    for (path, text) in files(&name, lang, world) {
        let path = Path::new(&name).join(path);
        let written = fs::create_dir_all(path.parent().expect("it was joined")).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }

    let stem = world_name(world);
    let (source, test) = match lang {
        Language::Rust => ("src/lib.rs".into(), "cargo test"),
        Language::C => (format!("{stem}.c"), "cc -o test *.c edge-agent/*.c && ./test"),
        Language::Python => (format!("{stem}.py"), "python3 -m unittest"),
        Language::Js => (format!("{stem}.js"), "node --test"),
    };
    let install = if matches!(lang, Language::Js) { "  npm install\n" } else { "" };
    let lines = if bucketer { r"alice in\nbob in\nalice out\n" } else { r"DEBUG noise\nERROR trouble\n" };
    println!(
        "The plugin is {name}/{source}. Test it, build it and try it:\n\n  cd {name}\n  {test}\n{install}  \
         edge-agent plugin build\n  printf '{lines}' | edge-agent plugin run ./{name}.wasm"
    );
    Ok(())
}
