//! `demo`: three real processes on loopback, a failover, and a count at the end.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use super::remote::fetch_status;
use super::{Which, count, say};
use crate::wire::certificates::{self, Request};

const COLLECTORS: [&str; 2] = ["collector-1", "collector-2"];
const AGENT: &str = "web-1";

pub fn run(serve: bool) -> Result<()> {
    let dir = tempfile::Builder::new().prefix("edge-agent-demo-").tempdir()?.keep();
    write_configurations(&dir)?;
    say!("Starting two collectors and an agent on loopback, with mutual TLS.")?;
    say!("The agent follows an access log. Its WebAssembly plugin drops status 200 and masks addresses.\n")?;
    let (mut primary, _standby) = (Member::start(&dir, COLLECTORS[0])?, Member::start(&dir, COLLECTORS[1])?);
    let mut log = AccessLog {
        file: File::create(dir.join("access.log"))?,
        written: 0,
        expected: Vec::new(),
        random: fastrand::Rng::new(),
    };
    let _agent = Member::start(&dir, AGENT)?;

    log.flow(&dir, 3)?;
    log.wait_until_stored(&dir)?;
    say!("\nStopping {} while lines keep coming. The agent fails over by itself.\n", COLLECTORS[0])?;
    primary.ask_to_stop();
    log.flow(&dir, 3)?;
    log.wait_until_stored(&dir)?;

    let stored = COLLECTORS.map(|collector| stored(&dir, collector));
    let mut times = BTreeMap::<&str, usize>::new();
    stored.iter().flat_map(|text| text.lines()).for_each(|line| *times.entry(line).or_default() += 1);
    let lost = log.expected.iter().filter(|line| !times.contains_key(line.as_str())).count();
    let extra = times.values().sum::<usize>() - (log.expected.len() - lost);
    say!("\nOne of the stored lines:\n    {}\n", stored[1].lines().next().unwrap_or_default())?;
    say!(
        "Wrote {}; the plugin kept {}. Lost: {lost}. Repeated: {extra}.",
        count(log.written, "line"),
        log.expected.len()
    )?;
    say!("The configurations, the stored logs and each process's own log are in {}", dir.display())?;
    ensure!(lost == 0 && extra == 0, "the totals do not match");
    if serve { keep_serving(&dir, &mut log) } else { Ok(()) }
}

/// Until a signal ends this process, and with it the others.
fn keep_serving(dir: &Path, log: &mut AccessLog) -> Result<()> {
    /// So that a demo left running does not fill the disk.
    const MOST_LINES: u64 = 3_000_000;
    let which = Which { config: Some(config(dir, COLLECTORS[1])), ..Which::default() };
    say!("\nDashboard: {}", fetch_status(&which, false, false)?.dashboard.unwrap_or_default())?;
    say!("Or try: edge-agent status --hosts --config {}\nCtrl-C ends the demo.", config(dir, COLLECTORS[1]).display())?;
    for tick in 0u32.. {
        let wave = 60.0 + 40.0 * (f64::from(tick) / 50.0).sin();
        log.write(if log.written < MOST_LINES { wave as u64 } else { 0 })?;
        log.expected.clear();
        sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn write_configurations(dir: &Path) -> Result<()> {
    let free = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0")).into_iter().collect::<Result<Vec<_>, _>>()?;
    let ports = free.iter().map(|listener| Ok(listener.local_addr()?.port())).collect::<Result<Vec<_>>>()?;
    certificates::init(&dir.join("ca"))?;
    let write = |name: &str, text: String| {
        let request =
            Request { name: name.into(), collector: name != AGENT, other_names: vec!["127.0.0.1".into()], days: 30 };
        certificates::issue(&request, &dir.join("ca"), &dir.join(name).join("tls"))?;
        anyhow::Ok(fs::write(config(dir, name), format!("data_dir = \"state\"\nhost = \"{name}\"\n\n{text}"))?)
    };
    for (name, (port, http)) in COLLECTORS.into_iter().zip([(ports[0], ports[2]), (ports[1], ports[3])]) {
        write(
            name,
            format!(
                "[central]\nlisten = \"127.0.0.1:{port}\"\n\n[http]\nlisten = {http}\n\n[[store]]\nname = \"files\"\ntype = \"file\"\npath = \"logs/{{category}}.log\"\n"
            ),
        )?;
    }
    let (first, second) = (ports[0], ports[1]);
    write(
        AGENT,
        format!(
            r#"[[source]]
type = "taildir"
paths = ["../access.log"]
category = "web"
interceptors = [{{ type = "wasm", plugin = "access-log", config = {{ drop_status = [200], mask_ip = true }} }}]

[[store]]
type = "failover"
stores = [
  {{ type = "network", address = "127.0.0.1:{first}" }},
  {{ type = "network", address = "127.0.0.1:{second}" }},
]
"#
        ),
    )?;
    Ok(())
}

fn config(dir: &Path, name: &str) -> PathBuf {
    dir.join(name).join("config.toml")
}

fn stored(dir: &Path, collector: &str) -> String {
    fs::read_to_string(dir.join(collector).join("logs/web.log")).unwrap_or_default()
}

fn wait_for(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !condition() {
        ensure!(began.elapsed() < Duration::from_secs(30), "gave up waiting for {what}");
        sleep(Duration::from_millis(20));
    }
    Ok(())
}

struct Member(Child);

impl Member {
    fn start(dir: &Path, name: &str) -> Result<Member> {
        let (mut command, log) = (Command::new(std::env::current_exe()?), dir.join(name).join("edge-agent.log"));
        command
            .args((name != AGENT).then_some("--central"))
            .arg("--config")
            .arg(config(dir, name))
            .stderr(File::create(&log)?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let member = Member(command.spawn()?);
        let running = || fs::read_to_string(&log).is_ok_and(|text| text.contains("is running"));
        wait_for(name, running).with_context(|| format!("see {}", log.display()))?;
        Ok(member)
    }

    fn ask_to_stop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.ask_to_stop();
        let _ = self.0.wait();
    }
}

struct AccessLog {
    file: File,
    written: u64,
    /// What the plugin should make of the lines that it keeps.
    expected: Vec<String>,
    random: fastrand::Rng,
}

impl AccessLog {
    fn flow(&mut self, dir: &Path, seconds: u32) -> Result<()> {
        for _ in 0..seconds {
            for _ in 0..20 {
                self.write(500)?;
                sleep(Duration::from_millis(50));
            }
            let [first, second] = COLLECTORS.map(|collector| stored(dir, collector).lines().count());
            say!(
                "  written {:>6}    stored by {} {first:>6}    by {} {second:>6}",
                self.written,
                COLLECTORS[0],
                COLLECTORS[1]
            )?;
        }
        Ok(())
    }

    fn write(&mut self, lines: u64) -> Result<()> {
        let (time, mut text) = (jiff::Timestamp::now().strftime("%d/%b/%Y:%H:%M:%S +0000").to_string(), String::new());
        for number in self.written..self.written + lines {
            let status = [200, 200, 200, 200, 200, 304, 404, 500][self.random.usize(..8)];
            let rest = format!("- - [{time}] \"GET /item/{number} HTTP/1.1\" {status} {}", self.random.u32(100..9000));
            text += &format!("203.0.113.{} {rest}\n", self.random.u8(1..255));
            self.expected.extend((status != 200).then(|| format!("203.0.113.0 {rest}")));
        }
        self.written += lines;
        Ok(self.file.write_all(text.as_bytes())?)
    }

    fn wait_until_stored(&self, dir: &Path) -> Result<()> {
        let count = || COLLECTORS.iter().map(|collector| stored(dir, collector).lines().count()).sum::<usize>();
        wait_for("the last lines", || count() >= self.expected.len())
            .with_context(|| format!("see the logs in {}", dir.display()))
    }
}
