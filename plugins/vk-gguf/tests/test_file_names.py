import pytest
from vk_gguf.file_names import choose

from vkcore import VkcoreError

SPLIT = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
NAMES = ["README.md", "M-Q4_K_M.gguf", "M-Q4_K.gguf", "m.iq4_xs.gguf", "M-BF16.gguf", "M-f16.gguf", *SPLIT]
NAMES += ["mmproj-F16.gguf", "M-Q6_K.gguf", "M-Q6_K_L.gguf", "M-UD-Q6_K.gguf", "M-UD-Q2_K_XL.gguf"]
NAMES += ["M-Q4_0.gguf", "M-Q4_0_4_4.gguf", "a_q5_0.gguf", "b_q5_0.gguf"]


@pytest.mark.parametrize(
    "tag, names",
    [
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("q4_k", ["M-Q4_K.gguf"]),
        ("IQ4_XS", ["m.iq4_xs.gguf"]),
        ("F16", ["M-f16.gguf"]),
        ("Q4_0", ["M-Q4_0.gguf"]),
        ("Q6_K", ["M-Q6_K.gguf"]),
        ("UD-Q6_K", ["M-UD-Q6_K.gguf"]),
        ("Q2_K_XL", ["M-UD-Q2_K_XL.gguf"]),
        ("Q8_0", SPLIT),
        ("b_q5_0.gguf", ["b_q5_0.gguf"]),
    ],
)
def test_a_tag_picks_one_model(tag, names):
    assert choose(NAMES, tag, "a/b") == names


@pytest.mark.parametrize("tag, message", [("Q4", "no GGUF file for Q4.*Q4_K_M"), ("Q5_0", "several.*a_q5_0.*b_q5_0")])
def test_a_tag_that_picks_none_or_several(tag, message):
    with pytest.raises(VkcoreError, match=message):
        choose(NAMES, tag, "a/b")
