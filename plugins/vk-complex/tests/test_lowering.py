import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import vkcore
from vkcore.testing import assert_does_not_fire, assert_fires, assert_matches_eager, module_of


def randz(*shape):
    return torch.randn(shape, dtype=torch.complex64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_arithmetic_with_every_kind_of_operand():
    def function(z, w, x, n):
        pairs = [(z, w), (z, x), (x, w), (w, n), (z, 2), (1.5, z), (z, 1 - 2j), (3j, z), (x, 2j), (z, x.half())]
        results = [(a + b, a - b, a * b, a / b) for a, b in pairs]
        return results, torch.add(z, w, alpha=2j), torch.sub(x, z, alpha=3), z == z[0], z != 1j, z == x

    args = randz(3, 5), randz(5), torch.randn(3, 1), torch.arange(1, 11).view(2, 1, 5)
    assert assert_matches_eager(function, args, elementwise=True).report.partitions == 1


def test_functions_in_every_quadrant_and_on_the_axes():
    def function(z):
        names = "abs angle exp log log2 log10 sqrt rsqrt sin cos reciprocal sgn neg square conj_physical isnan isinf"
        powers = [z**exponent for exponent in (0, 1, 3, 10, -2, 0.5, 1.7, 1 + 1j)]
        return [getattr(z, name)() for name in names.split()], powers, z.isfinite(), z.bool(), z.conj().imag + 0

    axes = torch.tensor([1, -1, 2j, -2j, complex(-4, -0.0), 1e-3 + 5j])
    assert_matches_eager(function, (torch.cat([randz(50), axes]),), elementwise=True)


def test_zeros_and_sizes_whose_squares_leave_float32():
    z = torch.tensor([0, 3e30 + 4e30j, 3e-30 - 4e-30j])
    function = lambda z: (z.abs(), z.sqrt(), z.sgn(), z[1:] / z[1:].conj(), torch.view_as_real((z + 1) / z[0]))  # noqa: E731
    assert_matches_eager(function, (z,), elementwise=True, atol=0)


def test_moving_filling_and_summing():
    def function(z, x, index):
        written = z.clone()
        written[1], written[:, ::2] = 1j, x[:, ::2]
        return (
            (z.t(), z.mH + 0, z.flip(0), z.roll(1, 1), z[index], z.split(2, 1), z.repeat(2, 1), z.diagonal(), z[:0]),
            (torch.cat([z, x]), torch.where(x > 0, z, x), F.pad(z, (1, 2)), z.tril(), written, z[0, 0]),
            (torch.full_like(z, 2 - 1j), torch.ones_like(z, dtype=torch.int32), x.to(z.dtype), z.real, z.imag),
            (z.sum(), z.mean(0), z.cumsum(1), z.index_add(0, index, z[:2]), torch.linalg.vector_norm(z, dim=1)),
            (torch.complex(x[:1], x), torch.polar(x.abs(), x[0]), torch.polar(torch.ones_like(x), x[0])),
        )

    assert_matches_eager(function, (randz(5, 3).t(), torch.randn(3, 5), torch.tensor([2, 2])))


def test_products():
    def function(a, b, bias):
        return a @ b, a[None] @ b[None], F.linear(a, b.t(), bias), torch.addmm(bias, a, b, beta=1j, alpha=2)

    assert_matches_eager(function, (randz(3, 7), randz(7, 5), randz(5)))


def test_dynamic_sizes():
    assert_matches_eager(
        lambda z, x: (z + x, z * z.shape[0], torch.zeros(z.shape[0], dtype=z.dtype)),
        (randz(4, 1), torch.randn(3)),
        more_args=[(randz(1, 1), torch.randn(9)), (randz(0, 1), torch.randn(2))],
        dynamic_shapes=({0: Dim("rows")}, {0: Dim("columns")}),
    )


class Oscillator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", randz(4))
        self.rate = torch.nn.Parameter(randz(4))

    def forward(self, z):
        self.state.mul_(self.rate).add_(z)
        z.mul_(1j)
        return self.state.abs()


def test_complex_weights_state_and_written_inputs():
    assert_matches_eager(Oscillator(), (randz(4),), more_args=[(randz(4),)] * 2)


def test_a_region_with_an_unknown_op_stays_in_pytorch_alone():
    def function(z, w):
        return torch.linalg.inv(z * 2).abs(), (w * w).real

    report = assert_fires("vk-complex", function, (randz(3, 3), randz(3)), times=1).report
    assert {"aten.mul.Tensor": 1, "aten.abs.default": 1}.items() <= report.cpu_ops.items()
    assert any("aten.linalg_inv_ex.default" in note for note in report.notes)


def test_complex128_and_a_missing_vk_aten_leave_the_work_to_pytorch():
    assert_does_not_fire("vk-complex", lambda z: torch.view_as_real(z * z.to(torch.complex128)), (randz(3),))
    assert_does_not_fire("vk-complex", lambda z: torch.view_as_real(z * z), (randz(3),), plugins=["vk-complex"])


def test_a_program_with_complex_inputs_and_results_needs_no_torch(tmp_path):
    vkcore.compile(module_of(lambda z: z * 1j), (randz(2),)).save(tmp_path / "turn.vkp")
    code = (
        "import sys, numpy, vkcore; z = vkcore.load(sys.argv[1])(numpy.array([1 + 2j, 3], 'complex64'));"
        "assert z.tolist() == [-2 + 1j, 3j] and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "turn.vkp"], check=True)


def test_pairs_turned_by_constant_angles():
    angles = torch.rand(5, 8)

    def rotate(x):
        return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(angles), angles))

    assert_matches_eager(rotate, (torch.randn(3, 5, 8, 2),))


@pytest.mark.parametrize(("dtype", "is_swapped"), [(torch.float32, False), (torch.bfloat16, True)])
def test_rotary_embeddings_fuse(dtype, is_swapped):
    def rotate(x, positions, rates):
        angles = positions[:, None].float() * rates
        turns = (torch.polar(torch.ones_like(angles), angles) * 1.25)[:, None]
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(turns * pairs if is_swapped else pairs * turns).flatten(3).type_as(x)

    short, long = ((torch.randn(2, n, 3, 8).to(dtype), torch.arange(n) + 900, torch.rand(4)) for n in (5, 11))
    shapes = {1: Dim("n")}, {0: Dim("n")}, None
    ops = assert_matches_eager(rotate, short, more_args=[long], dynamic_shapes=shapes).report.ops
    assert ops["vk.rope"] == 1 and "aten.cat.default" not in ops


def test_a_rotary_embedding_of_pairs_that_are_never_flattened_fuses():
    def rotate(x, angles):
        return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones_like(angles), angles))

    ops = assert_matches_eager(rotate, (torch.randn(3, 5, 8, 2), torch.rand(5, 8))).report.ops
    assert ops["vk.rope"] == 1 and "aten.cat.default" not in ops
