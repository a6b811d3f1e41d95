import pytest
from rig import Rig


@pytest.fixture
def rig(tmp_path):
    """A directory with a CA, and the processes that a test starts in it."""
    rig = Rig(tmp_path)
    yield rig
    rig.close()
