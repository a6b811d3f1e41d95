"""Each SDK, from `plugin new` to the running agent, with the language's real toolchain.

`need_sdk_tools` in tests/toolchain.sh installs them. Building and compiling an interpreter takes long, so each
component is built once and every run shares one compile cache. With xdist, use `--dist loadfile`.
"""

import functools
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from rig import BINARY, ROOT, append, file, tail, wait_for

LANGUAGES = ["rust", "c", "python", "js"]
TOOLS = {"rust": "cargo", "c": "clang", "python": "componentize-py", "js": "jco"}
EXERCISES = {
    "rust": ("sdk/rust/exercise/src/lib.rs", "src/lib.rs"),
    "c": ("sdk/c/tests/exercise.c", "interceptor.c"),
    "python": ("sdk/python/tests/exercise.py", "interceptor.py"),
    "js": ("sdk/js/tests/exercise.js", "interceptor.js"),
}
PATIENCE = 600

every_language = pytest.mark.parametrize("language", LANGUAGES)


class Workshop:
    """Projects outside the checkout, made by a copy of the binary."""

    def __init__(self, directory):
        self.dir, self.cache = directory, directory / "cache/edge-agent/plugins"
        self.cache.mkdir(mode=0o700, parents=True)
        (directory / "bin").mkdir()
        shutil.copy(BINARY, directory / "bin/edge-agent")
        self.env = {
            **os.environ,
            "PATH": f"{directory / 'bin'}:{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(directory / "cache"),
            "CARGO_TARGET_DIR": str(ROOT / "target/sdk"),
        }
        self.build = functools.cache(self.build)
        self.new = functools.cache(self.new)

    def shell(self, command, where="", check=True):
        if "plugin build" in command:
            command = f"RUSTC=${{GUEST_RUSTC:-rustc}} {command}"
        options = {"cwd": self.dir / where, "env": self.env, "text": True, "timeout": PATIENCE}
        result = subprocess.run(command, shell=True, capture_output=True, **options)
        assert not check or result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return result

    def new(self, language, kind):
        """The project's name, and the commands that `plugin new` suggests."""
        if not shutil.which(TOOLS[language]):
            pytest.skip(f"{TOOLS[language]} is not on PATH; run need_sdk_tools from tests/toolchain.sh")
        name, flag = f"{language}-{kind}", "--bucketer" if kind == "bucketer" else ""
        printed = self.shell(f"edge-agent plugin new {name} --lang {language} {flag}").stdout
        return name, [line.strip() for line in printed.splitlines() if line.startswith("  ")]

    def build(self, language, kind):
        name, _ = self.new(language, kind)
        if kind == "exercise":
            source, target = EXERCISES[language]
            shutil.copy(ROOT / source, self.dir / name / target)
        elif kind == "prying":
            shutil.copy(ROOT / "tests/e2e/prying.py", self.dir / name / "interceptor.py")
        assert self.shell(f"edge-agent plugin build {name}").stdout == f"{name}/{name}.wasm\n"
        return self.dir / name / f"{name}.wasm"

    def agent(self, rig, **settings):
        node = rig.agent(**settings)
        (node.dir / "state").mkdir(mode=0o700)
        (node.dir / "state/plugins").symlink_to(self.cache)
        return node


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("sdks"))


def wasm(plugin, **config):
    return {"type": "wasm", "plugin": plugin, "config": config}


@every_language
@pytest.mark.parametrize(
    ("kind", "printed"), [("interceptor", "ERROR trouble\n"), ("bucketer", "8\talice in\n5\tbob in\n8\talice out\n")]
)
def test_the_suggested_commands_work(workshop, language, kind, printed):
    name, (enter, native_test, *_, build, attempt) = workshop.new(language, kind)
    assert (enter, build) == (f"cd {name}", "edge-agent plugin build")
    tested = workshop.shell(native_test, name)
    ran = {"rust": "... ok", "c": "ok", "python": "Ran ", "js": "pass "}[language]
    assert ran in tested.stdout + tested.stderr and f"{ran}0" not in tested.stdout + tested.stderr
    workshop.build(language, kind)
    assert workshop.shell(attempt, name).stdout == printed


@every_language
def test_the_interceptor_filters_in_the_agent(rig, workshop, language):
    lines = [b"%d %s \xff" % (number, b"DEBUG" if number % 3 else "é\t".encode()) for number in range(30_000)]
    rig.input.write_bytes(b"\n".join(lines))
    plugin = wasm(workshop.build(language, "interceptor"), word="é\t")
    agent = workshop.agent(rig, source=tail(interceptors=[plugin]))
    agent.once(timeout=PATIENCE)
    agent.expect(b"".join(line + b"\n" for line in lines if b"DEBUG" in line))


@every_language
def test_the_interceptor_refuses_a_wrong_config(rig, workshop, language):
    agent = workshop.agent(rig, source=tail(interceptors=[wasm(workshop.build(language, "interceptor"), word=3)]))
    complaint = rig.fails("--once", "--config", agent.config, timeout=PATIENCE)
    assert "it refuses its config: `word` must be a string that is not empty" in complaint


@every_language
def test_the_bucketer_sorts_in_the_agent(rig, workshop, language):
    rig.input.write_text("alice in\nbob in\nnobody\n\nalice out\n")
    by = {"plugin": workshop.build(language, "bucketer")}
    store = {"type": "bucket", "buckets": 8, "by": by, "store": file("out/{bucket}/{seq}.log")}
    agent = workshop.agent(rig, store=store)
    agent.once(timeout=PATIENCE)
    stored = {int(path.parent.name): path.read_text() for path in agent.files()}
    assert stored == {0: "nobody\n\n", 5: "bob in\n", 8: "alice in\nalice out\n"}


@every_language
def test_every_feature_works_in_the_agent(rig, workshop, language):
    """The plugin runs twice over, so that the second reads what the first set on single events."""
    plugin = wasm(workshop.build(language, "exercise"), seen=100)
    source = tail(category="web", headers={"colour": "red"}, interceptors=[plugin, plugin])
    agent = workshop.agent(rig, source=source, store=file(format="json"))
    rig.input.write_bytes(b"first\ndrop\nfail\nsplit\n\xff\n\ntag\nask\nadd\nlog\ntag\n")
    agent.start()
    agent.wait_for_lines(11)
    append(rig.input, "seen\n")
    agent.wait_for_lines(12)
    events = agent.events()
    first, tagged = events[0], events[5]
    headers = len(first["headers"])
    shown = f"tagged -1000000000000000001 grün {headers - 1}"
    category, nanoseconds, *asked = events[6].pop("body").split()
    bodies = ["first", "one", "two\nlines", None, "", shown, None, "add", "added", "added", shown, "112"]
    assert [event.get("body") for event in events] == bodies
    assert events[3]["body_base64"] == "/w=="
    assert (category, asked) == ("web", ["red", str(headers)])
    assert abs(int(nanoseconds) / 1e9 - rig.input.stat().st_mtime) < PATIENCE
    assert (tagged["category"], tagged["timestamp"]) == ("tagged", "1938-04-24T22:13:19.999999999Z")
    assert tagged["headers"]["colour"] == "grün" and "file" not in tagged["headers"] and "file" in first["headers"]
    assert all(event["headers"] == first["headers"] for event in events[:5])
    assert "hello from the plugin" in agent.log()
    wait_for(lambda: agent.status()["dead_letters"] == 1)
    assert "no good" in agent.run("spool", "dead-letters").stdout


@pytest.mark.parametrize("language", ["c", "python", "js"])
def test_what_a_plugin_prints_is_logged(rig, workshop, language):
    rig.input.write_text("print\nkept\n")
    agent = workshop.agent(rig, source=tail(interceptors=[wasm(workshop.build(language, "exercise"), seen=0)]))
    assert "printed by the plugin" in agent.once(timeout=PATIENCE).stderr
    agent.expect(b"kept\n")


@every_language
def test_counts_are_summed(workshop, language):
    plugin = workshop.build(language, "exercise")
    result = workshop.shell(rf"printf 'drop\nkeep\ndrop\n' | edge-agent plugin run {plugin} --set seen=0")
    assert result.stdout == "keep\n" and "dropped: 4" in result.stderr


@every_language
def test_memory_does_not_grow_with_the_output(workshop, language):
    """More than `max_memory` comes out. A leak would end in a fresh instance, which counts from 0 again."""
    plugin = workshop.build(language, "exercise")
    lines = f"(yes 'drop\n{'x' * 2000}' | head -n 200000; echo seen)"
    assert workshop.shell(f"{lines} | edge-agent plugin run {plugin} --set seen=0 | tail -n 1").stdout == "200001\n"


def test_files_the_network_the_environment_and_sleep_are_out_of_reach(rig, workshop):
    (rig.dir / "secret").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        deeds = [f"read {rig.dir}/secret", f"write {rig.dir}/escaped", f"connect {server.getsockname()[1]}"]
        rig.input.write_text("\n".join(["before", *deeds, "environment PATH", "sleep", "after\n"]))
        agent = workshop.agent(rig, source=tail(interceptors=[wasm(workshop.build("python", "prying"))]))
        assert "dead letters 5" in agent.once(timeout=PATIENCE).stdout
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert agent.stored() == b"before\nafter\n" and not (rig.dir / "escaped").exists()


def test_the_agent_is_small_after_compiling_python(rig, workshop):
    """This agent has its own cache, so that it does compile."""
    agent = rig.agent(source=tail(interceptors=[wasm(workshop.build("python", "interceptor"))]))
    rig.input.write_text(f"DEBUG {'x' * 194}\nERROR {'x' * 194}\n" * 25_000)
    agent.start().wait_for_lines(25_000)
    assert agent.proc("VmRSS") < 40 << 10, {part: agent.proc(part) for part in ["VmRSS", "RssAnon", "RssFile"]}


@pytest.mark.parametrize(
    ("language", "present", "advice"),
    [
        ("rust", [], "cargo is not installed; install Rust"),
        ("rust", ["cargo", "rustc"], "run `rustup target add wasm32-unknown-unknown`"),
        ("c", [], "clang is not installed; on Debian or Ubuntu, run `apt install clang"),
        ("c", ["clang"], "wasm-component-ld is not installed; it comes with Rust"),
        ("python", [], "componentize-py is not installed; run `pip install componentize-py"),
        ("js", [], "node is not installed; install Node.js"),
        ("js", ["node"], "jco is not installed; run `npm install`"),
    ],
)
def test_a_missing_tool_is_named(rig, language, present, advice):
    (rig.dir / "bin").mkdir()
    for name in present:
        (rig.dir / "bin" / name).symlink_to(shutil.which("true"))
    rig.run("plugin", "new", "mine", "--lang", language)
    before = set((rig.dir / "mine").iterdir())
    assert advice in rig.fails("plugin", "build", "mine", env={"PATH": str(rig.dir / "bin")})
    assert set((rig.dir / "mine").iterdir()) == before


def test_a_failed_build_shows_why_and_keeps_the_last_one(workshop):
    name, _ = workshop.new("c", "broken")
    assert workshop.shell("edge-agent plugin build", name).stdout == f"./{name}.wasm\n"
    built = Path(workshop.dir, name, f"{name}.wasm")
    before = built.read_bytes()
    append(built.with_name("interceptor.c"), "nonsense")
    failed = workshop.shell("edge-agent plugin build", name, check=False)
    assert failed.returncode == 1 and "nonsense" in failed.stderr and "clang failed" in failed.stderr
    assert built.read_bytes() == before


def test_new_checks_the_name_and_overwrites_nothing(rig):
    for name in ["", "../up", "a/b", "two words", "1st", "a" * 65]:
        assert "cannot name a plugin" in rig.fails("plugin", "new", name, "--lang", "c")
    before = sorted((rig.dir / "ca").iterdir())
    assert "ca exists already" in rig.fails("plugin", "new", "ca", "--lang", "c")
    assert sorted((rig.dir / "ca").iterdir()) == before


def test_build_wants_exactly_one_plugin(rig):
    assert "start with `edge-agent plugin new`" in rig.fails("plugin", "build")
    (rig.dir / "interceptor.py").touch()
    (rig.dir / "bucketer.js").touch()
    assert "has both interceptor.py and bucketer.js" in rig.fails("plugin", "build")
