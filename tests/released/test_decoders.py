"""Language models that a release compiled still generate the same. Never rebuild the files: add new ones."""

from pathlib import Path

import numpy as np
import pytest
from vk_llm.decoder import Decoder

import vkcore


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("decoders/*.vkp")), ids=lambda path: path.stem)
def test_it_generates_what_the_release_did(path):
    """The .npz beside each file holds a prompt of two chunks, the release's greedy tokens, and its last logits."""
    with np.load(path.with_suffix(".npz")) as released, vkcore.load(path) as model:
        decoder = Decoder(model, context=32, chunk=8)
        assert list(decoder.generate(released["prompt"], len(released["tokens"]))) == released["tokens"].tolist()
        # Devices round halves at different places, so the logits agree only to that precision.
        margin = 5e-3 * np.abs(released["logits"]).max()
        np.testing.assert_allclose(decoder.logits(), released["logits"], rtol=0, atol=margin)
