//! `plugin build`: runs a language's own toolchain over a project from `plugin new`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::{Language, world_name};
use crate::plugin::World;

const RUST_TARGET: &str = "wasm32-unknown-unknown";
const GET_RUST: &str = "install Rust with rustup (https://rustup.rs)";
const GET_CLANG: &str = "on Debian or Ubuntu, run `apt install clang lld wasi-libc libclang-rt-dev-wasm32`";

#[derive(Args)]
pub struct Arguments {
    /// As `plugin new` made it [default: the current directory]
    dir: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let given = arguments.dir.unwrap_or_else(|| ".".into());
    let dir = given.canonicalize().with_context(|| format!("cannot open {}", given.display()))?;
    let (language, world) = detect(&dir)?;
    let mut name = dir.file_name().context("a plugin is named after its directory, and / has no name")?.to_owned();
    name.push(".wasm");
    // Built aside, so that a running agent never reloads half a file.
    let scratch = tempfile::Builder::new().prefix(".build").tempdir_in(&dir);
    let scratch = scratch.with_context(|| format!("cannot write in {}", dir.display()))?;
    let job = Job { dir: &dir, scratch: scratch.path(), out: &scratch.path().join("plugin.wasm"), world };
    match language {
        Language::Rust => job.rust(),
        Language::C => job.c(),
        Language::Python => job.python(),
        Language::Js => job.js(),
    }?;
    let path = given.join(name);
    fs::rename(job.out, &path).with_context(|| format!("cannot write {}", path.display()))?;
    println!("{}", path.display());
    Ok(())
}

/// The source file's name gives both. In Rust a macro chooses the world.
fn detect(dir: &Path) -> Result<(Language, World)> {
    let mut known = vec![("Cargo.toml".to_owned(), Language::Rust, World::Interceptor)];
    for world in [World::Interceptor, World::Bucketer] {
        let endings = [("c", Language::C), ("py", Language::Python), ("js", Language::Js)];
        known.extend(endings.map(|(ending, language)| (format!("{}.{ending}", world_name(world)), language, world)));
    }
    known.retain(|(file, ..)| dir.join(file).is_file());
    match &known[..] {
        [(_, language, world)] => Ok((*language, *world)),
        [] => bail!(
            "{} has no Cargo.toml, and no interceptor or bucketer that ends in .c, .py or .js; start with `edge-agent plugin new`",
            dir.display()
        ),
        [(one, ..), (other, ..), ..] => {
            bail!("{} has both {one} and {other}; give each plugin its own directory", dir.display())
        }
    }
}

struct Job<'a> {
    dir: &'a Path,
    scratch: &'a Path,
    out: &'a Path,
    world: World,
}

impl Job<'_> {
    fn rust(&self) -> Result<()> {
        let cargo = tool("cargo", None, GET_RUST)?;
        let libraries = self.ask_rustc(&["--print", "target-libdir", "--target", RUST_TARGET])?;
        ensure!(
            libraries.is_dir(),
            "Rust's {RUST_TARGET} target is not installed; run `rustup target add {RUST_TARGET}`, or with conda-forge's Rust install rust-std-{RUST_TARGET}"
        );
        let linker = self.component_linker(GET_RUST)?;
        let flags = format!("-Ctarget-feature=+simd128\x1f-Clinker={}\x1f-Clinker-flavor=wasm-ld", linker.display());
        let mut cargo = self.command(&cargo);
        cargo.args(["build", "--release", "--target", RUST_TARGET, "--message-format=json-render-diagnostics"]);
        let messages = finish(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags).stdout(Stdio::piped()))?;
        // Only Cargo knows where its target directory is. The plugin comes after its dependencies.
        let built = messages
            .lines()
            .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
            .flat_map(|message| message["filenames"].as_array().cloned().unwrap_or_default())
            .filter_map(|file| file.as_str().map(str::to_owned))
            .rfind(|file| file.ends_with(".wasm"))
            .context("cargo made no .wasm file; put `crate-type = [\"cdylib\"]` under [lib] in Cargo.toml")?;
        fs::copy(&built, self.out).with_context(|| format!("cannot copy {built}"))?;
        Ok(())
    }

    fn c(&self) -> Result<()> {
        let program = tool("clang", None, GET_CLANG)?;
        let clang = || {
            let mut command = self.command(&program);
            command.args(["--target=wasm32-wasi", "-mexec-model=reactor"]);
            command
        };
        // Otherwise a missing libc or linker would look like a mistake in the plugin.
        let probe = self.scratch.join("probe.c");
        fs::write(&probe, "#include <stdlib.h>\n")?;
        finish(clang().arg(&probe).arg("-o").arg(self.out))
            .with_context(|| format!("clang cannot build for WASI; {GET_CLANG}"))?;
        let linker = self.component_linker(&format!("it comes with Rust and with the WASI SDK, so {GET_RUST}"))?;

        // The linker takes a package with one world.
        let (wit, world) = (self.scratch.join("wit"), world_name(self.world));
        fs::create_dir_all(wit.join("deps"))?;
        fs::copy(self.wit()?, wit.join("deps/plugin.wit"))?;
        let only = format!("package local:plugin;\nworld plugin {{ include edge-agent:plugin/{world}@0.1.0; }}\n");
        fs::write(wit.join("world.wit"), only)?;

        let mut sources = Vec::new();
        for folder in [".", "edge-agent"] {
            let entries = self.dir.join(folder).read_dir().with_context(|| format!("cannot read {folder}"))?;
            let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
            let wanted = names.filter(|name| name.ends_with(".c") && !name.starts_with("test_"));
            sources.extend(wanted.map(|name| format!("{folder}/{name}")));
        }
        sources.sort();
        let mut link = clang();
        // Linking is a step of its own, without -O, or clang would hand the component to any wasm-opt it finds.
        for (index, source) in sources.iter().enumerate() {
            let (mut compile, object) = (self.command(&program), self.scratch.join(format!("{index}.o")));
            compile.args(["--target=wasm32-wasi", "-O2", "-Wall", "-msimd128", "-mbulk-memory", "-c", source]);
            finish(compile.arg(format!("-DEA_{}", world.to_uppercase())).arg("-o").arg(&object))?;
            link.arg(object);
        }
        // With the stack first, an overflow traps instead of overwriting data.
        link.arg("-Wl,--strip-all,--stack-first,-z,stack-size=262144").arg(format!("-fuse-ld={}", linker.display()));
        link.args(["-Xlinker", "--component-type", "-Xlinker"]).arg(wit);
        finish(link.arg("-o").arg(self.out)).map(drop)
    }

    fn python(&self) -> Result<()> {
        let how = "run `pip install componentize-py==0.25.1` in a virtual environment, or the same with pipx";
        let mut command = self.command(&tool("componentize-py", Some(self.dir.join(".venv/bin")), how)?);
        let world = match self.world {
            World::Interceptor => "latin1-interceptor",
            World::Bucketer => "bucketer",
        };
        command.arg("--quiet").arg("-d").arg(self.wit()?).args(["-w", world]);
        finish(command.args(["componentize", "edge_agent.component", "-o"]).arg(self.out)).map(drop)
    }

    fn js(&self) -> Result<()> {
        tool("node", None, "install Node.js 20.19 or later (https://nodejs.org)")?;
        let how = format!("run `npm install` in {}", self.dir.display());
        let mut command = self.command(&tool("jco", Some(self.dir.join("node_modules/.bin")), &how)?);
        let world = world_name(self.world);
        let (function, export) = match self.world {
            World::Interceptor => ("intercept", "process"),
            World::Bucketer => ("assign", "assign"),
        };
        let entry = self.scratch.join("entry.js");
        let source = format!(
            "import {{ log, count }} from 'edge-agent:plugin/host@0.1.0';
             import * as plugin from '../{world}.js';
             import {{ bind }} from '../edge-agent/component.js';
             const bound = bind(plugin, '{function}', {{ log, count }});
             export const configure = bound.configure, {export} = bound.{export};"
        );
        fs::write(&entry, source)?;
        // Without it the bundler warns that it cannot find the agent's module.
        let bundling = self.scratch.join("bundle.mjs");
        fs::write(&bundling, "export default { external: [/^edge-agent:/] };")?;
        command.arg("componentize").arg(entry).args(["--bundle", "--bundle-config"]).arg(bundling);
        command.arg("--wit").arg(self.wit()?).args(["--world-name", world, "--out"]).arg(self.out);
        finish(command.args(["--disable", "http", "fetch-event"])).map(drop)
    }

    fn wit(&self) -> Result<PathBuf> {
        let path = self.dir.join("wit/plugin.wit");
        ensure!(path.is_file(), "{} is missing; copy it from a fresh `edge-agent plugin new`", path.display());
        Ok(path)
    }

    /// Rust ships it, beside the libraries for the host.
    fn component_linker(&self, how: &str) -> Result<PathBuf> {
        let libraries = self.ask_rustc(&["--print", "target-libdir"]).ok();
        tool("wasm-component-ld", libraries.map(|dir| dir.with_file_name("bin")), how)
    }

    fn ask_rustc(&self, arguments: &[&str]) -> Result<PathBuf> {
        let rustc = match env::var_os("RUSTC") {
            Some(named) => named.into(),
            None => tool("rustc", None, GET_RUST)?,
        };
        Ok(finish(self.command(&rustc).args(arguments).stdout(Stdio::piped()))?.trim_end().into())
    }

    /// Our own standard output is only the result's path.
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir).stdin(Stdio::null()).stdout(io::stderr()).stderr(Stdio::inherit());
        command
    }
}

/// Looks in `first`, then on PATH.
fn tool(name: &str, first: Option<PathBuf>, how_to_get: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let runs = |file: &PathBuf| file.metadata().is_ok_and(|is| is.is_file() && is.permissions().mode() & 0o111 != 0);
    let found = first.into_iter().chain(env::split_paths(&path)).map(|dir| dir.join(name)).find(runs);
    Ok(std::path::absolute(found.with_context(|| format!("{name} is not installed; {how_to_get}"))?)?)
}

/// Runs it to its end, and returns its standard output if that is piped.
fn finish(command: &mut Command) -> Result<String> {
    let program = PathBuf::from(command.get_program());
    let ended = command.output().with_context(|| format!("cannot run {}", program.display()))?;
    let name = program.file_name().unwrap_or_default().display();
    ensure!(ended.status.success(), "{name} failed ({}); its messages are above", ended.status);
    Ok(String::from_utf8_lossy(&ended.stdout).into_owned())
}
