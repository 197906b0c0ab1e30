import os
import tempfile

import pytest

# Every test runs in the checking mode unless it asks otherwise, and none touches the user's cache.
os.environ.setdefault("VKCORE_CHECK", "1")
os.environ.setdefault("VKCORE_CACHE", tempfile.mkdtemp(prefix="vkcore-tests-"))


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
