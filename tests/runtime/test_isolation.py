"""CPU ops of a file run in another process, so that PyTorch cannot take this one down."""

import pickle
import platform
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vkcore
from vkcore import VkcoreError
from vkcore.program import container
from vkcore.runtime.cpu import isolation
from vkcore.testing import assert_same, module_of

LOWEST = torch.tensor([-(2**63)])


@pytest.fixture
def on_cpu(tmp_path):
    def save(function, *args, **options):
        vkcore.compile(module_of(function), args, plugins=[], **options).save(path := tmp_path / "cpu.vkp")
        return path

    return save


def divide(a, b):
    return a.div(b, rounding_mode="trunc")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there does this division trap")
def test_an_input_that_kills_eager_pytorch(on_cpu):
    two = torch.tensor([2])
    with vkcore.load(on_cpu(divide, LOWEST, two)) as model:
        with pytest.raises(VkcoreError, match=r"aten\.div.*PyTorch crashed \(Floating.point exception"):
            model(LOWEST, torch.tensor([-1]))
        with pytest.raises(VkcoreError, match=r"aten\.div.*ZeroDivisionError"):
            model(LOWEST, torch.tensor([0]))
        assert_same(model(LOWEST, two), divide(LOWEST, two))


def test_wild_indices_in_a_file_that_reaches_a_worker_by_pickle(on_cpu):
    def unpool(x):
        indices = torch.full((1, 1, 2, 2), 2**40)
        return torch.ops.aten.adaptive_max_pool2d_backward(x[..., :2, :2], x, indices)

    program = pickle.loads(pickle.dumps(container.read(on_cpu(unpool, x := torch.ones(1, 1, 4, 4)))))
    with vkcore.load(program) as model, pytest.raises(VkcoreError, match="adaptive_max_pool2d_backward"):
        model(x)


def test_every_kind_of_value_crosses_over(on_cpu):
    def mixed(x, half, flags):
        wide = x[:1].expand(1 << 40, 3)
        return wide[7] + x.t()[0].sum(), half * 2, torch.fft.fft(x), flags.nonzero(), x[:0], x.sum().item()

    args = torch.randn(4, 3).double(), torch.randn(5).bfloat16(), torch.tensor([True, False, True])
    with vkcore.load(on_cpu(mixed, *args)) as model:
        assert_same(model(*args), mixed(*args))


def test_random_ops_follow_this_process_s_generator(on_cpu):
    def noisy(x):
        return x + torch.rand(3) - torch.randn(3)

    with vkcore.load(on_cpu(noisy, x := torch.ones(3))) as model:
        torch.manual_seed(1)
        ours = [model(x), torch.rand(1), model(x)]
        torch.manual_seed(1)
        assert_same(ours, [noisy(x), torch.rand(1), noisy(x)])


def test_two_models_at_once_and_a_worker_that_was_killed(on_cpu):
    path, inputs = on_cpu(torch.sin, torch.ones(3)), list(torch.randn(40, 3))
    with vkcore.load(path) as first, vkcore.load(path) as second, ThreadPoolExecutor(2) as pool:
        isolation._idle[-1].stop()
        results = pool.map(lambda model: [model(x) for x in inputs], (first, second))
        assert_same(list(results), [[x.sin() for x in inputs]] * 2)


def test_ctrl_c_stops_a_long_op(on_cpu):
    def count(x, like):
        return x.expand(like.shape[0] << 20, 1 << 20).sum()

    x, shapes = torch.ones(1), (None, {0: torch.export.Dim("n", min=0)})
    with vkcore.load(on_cpu(count, x, torch.ones(4), dynamic_shapes=shapes)) as model:
        assert model(x, torch.ones(0)) == 0
        busy = isolation._idle[-1]
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        try:
            with pytest.raises(KeyboardInterrupt):
                model(x, torch.ones(1000))
        finally:
            signal.signal(signal.SIGINT, previous)
        assert not busy.is_alive and model(x, torch.ones(0)) == 0


def test_without_an_interpreter_the_error_names_the_cure(on_cpu, monkeypatch):
    path = on_cpu(torch.sin, x := torch.ones(3))
    monkeypatch.setattr(isolation, "_idle", [])
    monkeypatch.setattr(sys, "executable", str(path.with_name("absent")))
    with pytest.raises(VkcoreError, match="isolate=False"):
        vkcore.load(path)
    assert_same(vkcore.load(path, isolate=False)(x), x.sin())
    assert_same(vkcore.load(vkcore.compile(module_of(torch.sin), (x,), plugins=[]))(x), x.sin())


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_has_its_own_worker_and_none_outlives_its_parent(python, on_cpu):
    script = """
        model, x = vkcore.load(sys.argv[1]), np.zeros(3, np.float32)
        from vkcore.runtime.cpu import isolation

        is_child = not os.fork()
        assert all(np.allclose(model(x + n + is_child), np.sin(x + n + is_child)) for n in range(50))
        print(isolation._idle[0]._process.pid, flush=True)
        if not is_child:
            assert os.wait()[1] == 0
        os._exit(0)
    """
    # The workers share the script's stderr, so this returns only once they have ended too.
    assert len(set(python(script, on_cpu(torch.sin, torch.ones(3))).split())) == 2
