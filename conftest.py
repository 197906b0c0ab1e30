import contextlib
import os
import tempfile

import pytest

# Every test runs in the checking mode unless it asks otherwise, and none touches the user's cache.
os.environ.setdefault("VKCORE_CHECK", "1")
os.environ.setdefault("VKCORE_CACHE", tempfile.mkdtemp(prefix="vkcore-tests-"))


def _listen_to_validation_layer():
    """A pipe that the Khronos layer writes to, from any process; each process would empty a file on opening it."""
    if "validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""):
        return None
    import fcntl

    os.mkfifo(path := os.path.join(tempfile.mkdtemp(prefix="vkcore-validation-"), "messages"))
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    settings = {"LOG_FILENAME": path, "DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG", "REPORT_FLAGS": "error,warn"}
    os.environ.update({f"VK_KHRONOS_VALIDATION_{name}": value for name, value in settings.items()})
    return pipe


_VALIDATION_PIPE = _listen_to_validation_layer()


@pytest.fixture
def validation_messages():
    """A function that returns what the layer has said since it was last asked."""

    def read():
        with contextlib.suppress(BlockingIOError):
            return os.read(_VALIDATION_PIPE, 1 << 20).decode(errors="replace") if _VALIDATION_PIPE else ""
        return ""

    return read


@pytest.fixture(autouse=True)
def no_validation_message(validation_messages):
    yield
    if messages := validation_messages():
        pytest.fail(f"The validation layer says:\n{messages}", pytrace=False)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
