"""Files of every released format version keep running. Never rebuild those under files/: add new ones."""

from pathlib import Path

import numpy as np
import pytest
from torch.utils import _pytree as pytree

import vkcore
from vkcore.program import file_format

FILES = Path(__file__).parent / "files"


@pytest.mark.parametrize("path", sorted(FILES.glob("*.vkp")), ids=lambda path: path.stem)
def test_it_gives_what_eager_gave(path):
    """The .npz beside each file holds the inputs of two calls, and eager PyTorch's outputs."""
    with np.load(path.with_suffix(".npz")) as arrays, vkcore.load(path) as model:
        for call in range(2):
            inputs, expected = (
                [arrays[name] for name in sorted(arrays) if name.startswith(f"call{call}_{kind}")]
                for kind in ("input", "output")
            )
            outputs = [leaf for leaf in pytree.tree_leaves(model(*inputs)) if leaf is not None]
            for ours, theirs in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5, strict=True)


def test_methods_metadata_and_the_sizes_of_buffers():
    with (
        np.load(FILES / "v2_methods.npz") as arrays,
        vkcore.load(FILES / "v2_methods.vkp", sizes={"size": 11}) as model,
    ):
        assert model.metadata == {"title": "Résumé"}
        np.testing.assert_allclose(model.methods["store"](arrays["row"], np.array([10])), arrays["stored"], atol=1e-5)
        np.testing.assert_allclose(model(arrays["row"]), arrays["after"], atol=1e-5)


def test_there_is_a_file_of_every_version():
    versions = {file_format.HEADER.unpack_from(path.read_bytes())[1] for path in FILES.glob("*.vkp")}
    assert versions == set(range(1, file_format.VERSION + 1))


def test_a_program_without_cpu_ops_runs_without_importing_torch(python):
    script = """
        result = vkcore.load(sys.argv[1])(IDS, np.array(3))
        print(result["weights"].shape, result["rest"][1:], {"torch", "ml_dtypes"} & set(sys.modules))
    """
    assert python(script, FILES / "v1_gpu.vkp") == "(2, 8) (5, None) set()\n"


def test_a_program_with_cpu_ops_says_that_it_needs_torch(python):
    script = """
        sys.modules["torch"] = None
        try:
            vkcore.load(sys.argv[1])
        except vkcore.VkcoreError as error:
            print(error)
    """
    assert "PyTorch, which is not installed" in python(script, FILES / "v1_mixed.vkp")
