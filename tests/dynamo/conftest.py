import pytest
import torch

import vkcore
from vkcore.runtime.model import Model


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that the backend compiles."""
    made, compile = [], vkcore.compile
    monkeypatch.setattr(vkcore, "compile", lambda *args, **kwargs: made.append(compile(*args, **kwargs)) or made[-1])
    torch._dynamo.reset()
    return made


@pytest.fixture
def uploads(monkeypatch):
    """The shape of each cache that the backend sends to the device to keep there."""
    shapes, to_device = [], Model.to_device
    monkeypatch.setattr(Model, "to_device", lambda model, x: shapes.append(x.shape) or to_device(model, x))
    return shapes
