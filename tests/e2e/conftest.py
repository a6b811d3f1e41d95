import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from rig import BINARY, ROOT, Rig


@pytest.fixture
def rig(tmp_path):
    """A directory with a CA, and the processes that a test starts in it."""
    rig = Rig(tmp_path)
    yield rig
    rig.close()


@pytest.fixture(scope="session")
def built():
    """Builds one of the plugins beside this file with the real toolchain, and gives its path."""

    @functools.cache
    def build(name):
        source = Path(__file__).parent / name
        with open(ROOT / "target/plugin-builds.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            env = {
                **os.environ,
                "CARGO_TARGET_DIR": str(ROOT / "target/test-plugins"),
                "RUSTC": os.environ.get("GUEST_RUSTC", "rustc"),
            }
            subprocess.run([BINARY, "plugin", "build", source], env=env, check=True)
            return Path(shutil.move(source / f"{name}.wasm", ROOT / f"target/{name}-{os.getpid()}.wasm"))

    return build
