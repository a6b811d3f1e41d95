"""Releases: refused when anything is wrong, and under a real systemd installed, watched and taken back."""

import functools
import http.server
import json
import os
import shutil
import threading
import time
import urllib.error
import urllib.request

import pytest
from container import Container, needs_container
from rig import BINARY, free_port, wait_for

NEXT_BINARY = os.environ.get("NEXT_EDGE_AGENT")
needs_next = pytest.mark.skipif(not NEXT_BINARY, reason="tests/run builds a second version")


class Publisher:
    """A directory on a plain web server, and an agent that trusts its key."""

    def __init__(self, rig):
        self.rig, self.dir = rig, rig.dir / "releases"
        rig.run("release", "keygen", "--out", "keys")
        (rig.dir / "files").mkdir()
        (rig.dir / "files/note").write_text("one")
        self.sign("publish", "--files", "files")
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=self.dir)
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        rig.closers.append(self)
        self.update = {"url": f"http://127.0.0.1:{self.server.server_port}", "public_keys": ["../keys/release.pub"]}
        self.agent = rig.agent(update=self.update)

    def sign(self, *words):
        return self.rig.run("release", *words, "--key", "keys/release.key", "--dir", "releases").stdout

    def check(self):
        result = self.rig.run("update", "--check", "--config", self.agent.config, check=False)
        return result.returncode, result.stdout + result.stderr

    def newest_file(self):
        release = json.loads((self.dir / "manifest.json").read_text())["manifest"]["releases"][-1]
        return self.dir / release["files"]["sha256"]

    def close(self):
        self.server.shutdown()
        self.server.server_close()


def test_a_rollout_is_staged_paused_and_pinned(rig):
    publisher = Publisher(rig)
    assert publisher.check() == (0, "Would install release 1, which is verified.\n")
    publisher.sign("publish", "--binary", BINARY, "--percent", "0")
    assert "release 1," in publisher.check()[1]
    publisher.sign("rollout", "--percent", "100")
    assert "Would install release 2 (" in publisher.check()[1]
    publisher.sign("rollout", "--pause")
    assert "the rollout is paused" in publisher.check()[1]
    publisher.sign("rollout", "--percent", "100")
    publisher.agent.configure(update=publisher.update | {"pin": "0.0.1"})
    assert publisher.check() == (0, "Nothing to install: pinned to 0.0.1.\n")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("no keys", "no `public_keys`"),
        ("wrong key", "not signed by a trusted key"),
        ("manifest", "the manifest was altered"),
        ("file", "was altered: its hash"),
        ("cut off", "cut off"),
        ("too long", "cannot get the archive"),
        ("expired", "the manifest expired"),
        ("target", "has binaries for machine8-linux"),
    ],
)
def test_what_is_wrong_is_refused(rig, harm, message):
    publisher = Publisher(rig)
    file, manifest = publisher.newest_file(), publisher.dir / "manifest.json"
    if harm in ("no keys", "wrong key"):
        rig.run("release", "keygen", "--out", "other")
        keys = [] if harm == "no keys" else ["../other/release.pub"]
        publisher.agent.configure(update=publisher.update | {"public_keys": keys})
    elif harm == "manifest":
        manifest.write_text(manifest.read_text().replace('"percent": 100', '"percent": 99'))
    elif harm == "expired":
        publisher.sign("rollout", "--percent", "100", "--days", "0")
    elif harm == "target":
        (rig.dir / "foreign").write_bytes(b"\x7fELF" + bytes(14) + b"\x08\x00" + bytes(100))
        publisher.sign("publish", "--binary", "foreign", "--version", "9")
    else:
        whole = file.read_bytes()
        file.write_bytes({"file": whole[::-1], "cut off": whole[:-1], "too long": whole + bytes(1 << 20)}[harm])
    code, said = publisher.check()
    assert code == 1 and message in said, said


def test_only_a_manifest_that_was_signed_is_signed_again(rig):
    publisher = Publisher(rig)
    rig.run("release", "keygen", "--out", "new")
    rotate = ["release", "rollout", "--percent=100", "--key=new/release.key", "--dir=releases"]
    assert "--trust" in rig.fails(*rotate)
    rig.run(*rotate, "--trust=keys/release.pub")
    publisher.agent.configure(update=publisher.update | {"public_keys": ["../keys/release.pub", "../new/release.pub"]})
    assert publisher.check()[0] == 0
    manifest = publisher.dir / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"id": 1', '"id": 7'))
    assert "was altered" in rig.fails(*rotate)


def test_a_revert_finds_the_last_release_that_reached_all_or_the_one_named(rig):
    publisher = Publisher(rig)
    first = publisher.newest_file()
    publisher.sign("rollout", "--pause")
    (rig.dir / "files/note").write_text("two")
    publisher.sign("publish", "--files", "files")
    second = publisher.newest_file()
    publisher.sign("rollout", "--revert")
    assert publisher.newest_file() == first != second
    publisher.sign("rollout", "--revert", "--to", "3")
    assert publisher.newest_file() == second


def test_a_private_key_is_never_published(rig):
    publisher = Publisher(rig)
    shutil.copy(rig.dir / "keys/release.key", rig.dir / "files")
    assert "private key" in rig.fails(
        "release", "publish", "--files", "files", "--key=keys/release.key", "--dir=releases"
    )
    assert "release 1," in publisher.check()[1]


def test_a_collector_serves_releases_and_nothing_beside_them(rig):

    publisher, port = Publisher(rig), free_port()
    (publisher.dir / "other").write_text("private")
    rig.collector(http={"listen": port, "releases": str(publisher.dir)}).start()
    publisher.agent.configure(update=publisher.update | {"url": f"http://127.0.0.1:{port}/releases/"})
    assert publisher.check()[0] == 0
    for name in ["other", "../keys/release.key", ""]:
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/releases/{name}"
            )


AGENT = """
[update]
url = "http://127.0.0.1:4546/releases/"
public_keys = ["release.pub"]

[[source]]
type = "taildir"
paths = ["/var/log/app.log"]
category = "app"
interceptors = [{ type = "wasm", plugin = "redact" }]

[[store]]
type = "network"
address = "localhost:4545"
"""
CENTRAL = '[http]\nreleases = "/srv/releases"\n[[store]]\ntype = "file"\npath = "/data/{category}.log"\n'
UPDATES = "/var/lib/edge-agent/updates/agent"
UPDATE = f"{UPDATES}/good/edge-agent update"


class Host:
    """Both tiers as services, with logs flowing. The collector serves the releases."""

    def __init__(self, rig):
        self.box = Container(rig)
        self.sh, self.path = self.box.sh, self.box.path
        shutil.copy(BINARY, self.path("/usr/local/bin/edge-agent"))
        shutil.copy(NEXT_BINARY, self.path("/usr/local/bin/next"))
        self.path("/etc/edge-agent").mkdir()
        self.path("/etc/edge-agent/agent.toml").write_text(AGENT)
        self.path("/etc/edge-agent/central.toml").write_text(CENTRAL)
        self.sh("""
            edge-agent cert init /etc/edge-agent/ca
            edge-agent cert issue localhost --collector --out /etc/edge-agent/tls
            edge-agent release keygen --out /root/keys
            cp /root/keys/release.pub /etc/edge-agent
            touch /var/log/app.log
            edge-agent service install --central
            edge-agent service install
            systemctl is-active edge-agent-update.timer
            systemctl stop edge-agent-update.timer
        """)
        self.stored, self.first = self.path("/data/app.log"), self.status()["version"]
        self.writer = rig.writer(self.path("/var/log/app.log"), rate=1000)
        wait_for(self.stored.exists, what=self.box.journal)

    def sign(self, words):
        self.sh(f"edge-agent release {words} --key /root/keys/release.key --dir /srv/releases")

    def publish_files(self, more="", **files):
        self.sh("rm -rf /root/files; mkdir /root/files")
        for name, text in files.items():
            self.path(f"/root/files/{name.replace('_', '.')}").write_text(text)
        self.sign(f"publish --files /root/files {more}")

    def status(self):
        wait_for(lambda: '"pid"' in self.sh("edge-agent status --json", check=False), what=self.box.journal)
        return json.loads(self.sh("edge-agent status --json -c /etc/edge-agent/agent.toml"))

    def assert_untouched(self):
        assert self.status()["version"] == self.first
        assert self.path("/etc/edge-agent/agent.toml").read_text() == AGENT

    def assert_all_stored_once(self):
        written = self.writer.close()
        wait_for(lambda: self.stored.read_bytes() == written, what=self.box.journal)


@pytest.fixture
def host(rig):
    return Host(rig)


def longest_pause(path, work):
    worker, longest, (size, since) = threading.Thread(target=work), 0, (0, time.monotonic())
    worker.start()
    while worker.is_alive():
        if path.stat().st_size != size:
            size, since = path.stat().st_size, time.monotonic()
        longest = max(longest, time.monotonic() - since)
        time.sleep(0.01)
    return longest


@needs_container
@needs_next
def test_a_good_release_is_installed_and_reverted(host):
    host.sh("""
        mkdir /run/systemd/system/edge-agent.service.d
        printf '[Service]\\nEnvironment=SECRET=app\\n' > /run/systemd/system/edge-agent.service.d/secret.conf
        systemctl daemon-reload; systemctl restart edge-agent
    """)
    config = AGENT.replace('"app"', '"${SECRET}"') + "# new\n"
    host.publish_files("--binary /usr/local/bin/next", agent_toml=config, extra_txt="extra")
    old_manifest = host.path("/srv/releases/manifest.json").read_bytes()
    pause = longest_pause(host.stored, lambda: host.sh("systemctl start edge-agent-update"))
    print(f"the longest pause in storing was {pause:.2f} s")
    status = host.status()
    assert status["version"] != host.first and status["release"] == 1 and status["healthy"], host.box.journal()
    assert host.path("/etc/edge-agent/agent.toml").read_text().endswith("# new\n")
    assert host.sh(UPDATE) == "Up to date."
    wait_for(lambda: f"1 host on {status['version']}, release 1" in host.sh("edge-agent status --hosts"))
    assert host.sh(f"find {UPDATES} /etc/edge-agent ! -type l \\( ! -user root -o -perm /022 \\)") == ""

    host.sign("rollout --revert")
    host.sh(UPDATE)
    host.assert_untouched()
    assert not host.path("/etc/edge-agent/extra.txt").exists()
    host.path("/srv/releases/manifest.json").write_bytes(old_manifest)
    assert "an old one is being served" in host.sh(UPDATE, check=False)
    host.assert_all_stored_once()
    host.sh("edge-agent service uninstall")
    assert not list(host.path("/etc/systemd/system").glob("edge-agent*"))


@needs_container
@needs_next
def test_bad_releases_end_on_the_old_version_and_are_not_tried_again(host):
    def fails(cause):
        said = host.sh(f"timeout 60 {UPDATE}", check=False)
        assert "failed: " in said and cause in said, said
        host.assert_untouched()
        pid = host.status()["pid"]
        assert "is not tried again" in host.sh(UPDATE) and host.status()["pid"] == pid

    host.publish_files(agent_toml=AGENT.replace("taildir", "tailder"))
    fails("did you mean `taildir`")
    host.publish_files(agent_toml=AGENT.replace('"redact"', '"./mine.wasm"'), mine_wasm="broken")
    fails("not WebAssembly")
    host.publish_files(agent_toml=AGENT.replace("4546/releases", "4546/typo"))
    assert "could not be updated after it" in host.sh(UPDATE, check=False)
    host.assert_untouched()
    # Each passes the checks as the real next version does, and misbehaves as the service.
    for service, cause in [
        ("echo error: no good >&2; exit 3", "no good"),
        ("exec sleep 600", "did not come up"),
        ('(sleep 4; kill -SEGV $$; kill -KILL $$) & exec next "$@"', "it ended"),
    ]:
        host.path("/root/bad").write_text(f'#!/bin/sh\n[ "$1" = --config ] || exec next "$@"\n{service}\n')
        host.sh("chmod +x /root/bad")
        host.publish_files("--binary /root/bad", agent_toml=AGENT + "# new\n")
        fails(cause)
    wait_for(lambda: "failed: it ended" in host.sh("edge-agent status --hosts"))
    host.assert_all_stored_once()


@needs_container
@needs_next
def test_a_full_disk_a_killed_updater_and_a_collectors_outage(host):
    host.publish_files("--binary /usr/local/bin/next", agent_toml=AGENT + "# new\n")
    small = (
        f"cp -a {UPDATES} /root/kept; mount -t tmpfs -o size=8m,mode=755 small {UPDATES}; cp -a /root/kept/. {UPDATES}"
    )
    assert "free some space" in host.sh(f"unshare -m sh -ec '{small}; {UPDATE}'", check=False)
    host.assert_untouched()

    def run_until(words, then):
        return host.sh(f"""
            rm -f /root/said; mkfifo /root/said
            {UPDATE} > /root/said 2>&1 &
            while read -r line; do echo "$line"; case $line in *"{words}"*) {then};; esac; done < /root/said
        """)

    for step in ["downloaded", "accepts", "switching", "restarted"]:
        assert step in run_until(step, "kill -9 $!; break")
        size = host.stored.stat().st_size
        wait_for(lambda size=size: host.stored.stat().st_size > size, what=host.box.journal)
    said = run_until("restarted", "systemctl stop edge-agent-central")
    assert "undoing" in said and "Updated to release 1" in said, said
    assert host.status()["version"] != host.first
    assert len(list(host.path(f"{UPDATES}/versions").iterdir())) == 2
    host.sh("systemctl start edge-agent-central")
    host.assert_all_stored_once()
