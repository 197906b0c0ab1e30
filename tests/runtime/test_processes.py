"""Threads, processes, Ctrl-C and leaks."""

import contextlib
import copy
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vkcore
from vkcore import VkcoreError, runtime
from vkcore.testing import assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")


def test_one_model_from_several_threads():
    layer = torch.nn.Sequential(torch.nn.Linear(8, 8)).requires_grad_(False)
    inputs = [torch.randn(1 + number % 37, 8) for number in range(200)]
    program = vkcore.compile(layer, (inputs[4],), dynamic_shapes=({0: torch.export.Dim("n")},), fallback=False)
    with vkcore.load(program, check=False) as model, ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: model(x) if len(x) % 2 else model.submit(x).result(), inputs)
        assert_same(list(results), [layer(x) for x in inputs])


def test_several_models_at_once(program, eager):
    def work(calls):
        reference = copy.deepcopy(eager)
        with vkcore.load(program, check=False) as model:
            for args in calls:
                assert_same(model(*args), reference(*args))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [[eager.inputs(1 + (7 * k + n) % 9) for n in range(20)] for k in range(8)]))


def test_compiling_in_several_threads():
    layers, x = [torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.GELU()) for width in (3, 4, 5)], torch.ones(8)
    with ThreadPoolExecutor(3) as pool:
        programs = list(pool.map(lambda layer: vkcore.compile(layer, (x,), fallback=False), layers))
    assert_same([vkcore.load(program)(x) for program in programs], [layer(x).detach() for layer in layers])


def test_a_program_goes_to_spawned_workers_and_a_model_does_not(python, saved, model):
    script = """
        import multiprocessing
        from vkcore.program import container

        def work(program):
            return vkcore.load(program)(IDS, SCALE).tolist()

        if __name__ == "__main__":
            program = container.read(sys.argv[1])
            expected = work(program)
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                assert pool.map(work, [program] * 2) == [expected] * 2
            print("torch" in sys.modules)
    """
    assert python(script, saved) == "False\n"
    with pytest.raises(VkcoreError, match="cannot be pickled"):
        pickle.dumps(model)


@linux_only
def test_use_after_fork_is_refused(python, saved):
    script = """
        model = vkcore.load(sys.argv[1])
        expected = model(IDS, SCALE)
        if not os.fork():
            for use in (lambda: model(IDS, SCALE), model.reset, lambda: vkcore.load(sys.argv[1])):
                try:
                    use()
                except vkcore.VkcoreError as error:
                    print(error, flush=True)
            model.close()
            del model
            os._exit(0)
        assert os.wait()[1] == 0
        model.reset()
        assert (model(IDS, SCALE) == expected).all()
    """
    assert python(script, saved).count("after fork") == 3


@contextlib.contextmanager
def interrupted_at(step, handler=signal.default_int_handler):
    """Runs a signal handler where Python would: at the runtime's `step`-th call or return."""
    steps, folder = [0], os.path.dirname(runtime.__file__)

    def profiler(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(folder):
            steps[0] += 1
            if steps[0] == step:
                handler(signal.SIGINT, frame)

    sys.setprofile(profiler)
    try:
        yield steps
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("is_recorded", "check", "stride"), [(True, False, 1), (False, False, 17), (True, True, 131)])
def test_ctrl_c_at_any_point_leaves_a_model_right_or_refusing(program, eager, is_recorded, check, stride):
    args, bad = eager.inputs(), (torch.tensor([0, 10, 0]), torch.ones(3, 1))
    unwritten, written = eager(*args), eager(*args)
    model, refusals = vkcore.load(program, check=check), 0
    model(*args)
    for step in range(1, 10**6, stride):
        model = model if is_recorded else vkcore.load(program, check=check)
        model.reset()
        with interrupted_at(step) as steps:
            with contextlib.suppress(VkcoreError):
                model(*bad)
            model(*args)
        try:
            result = model(*args)
        except VkcoreError as error:
            assert "interrupted" in str(error)
            refusals += 1
            model.reset()
            assert_same(model(*args), unwritten)
        else:
            assert any(torch.allclose(result, one, atol=1e-4) for one in (unwritten, written))
        if steps[0] < step:
            break
    assert refusals > 10


@pytest.mark.parametrize("use", ["close", "reset"])
def test_a_signal_handler_that_uses_the_model_spoils_no_call(program, eager, use):
    expected, refusals = eager(*(args := eager.inputs())), set()

    def attempt(function):
        try:
            return function()
        except VkcoreError as error:
            refusals.add(str(error).partition(".")[0])

    for step in range(1, 10**6, 41):
        with vkcore.load(program, check=False) as model:
            with interrupted_at(step, lambda *_: attempt(getattr(model, use))) as steps:
                result = attempt(lambda: model(*args))
            if result is not None:
                assert_same(result, expected)
        if steps[0] < step:
            break
    assert len(refusals) == 1 and ("closed" if use == "close" else "middle of a call") in refusals.pop()


@pytest.fixture
def slow_file(tmp_path):
    def slow(x):
        for _ in range(40):
            x = (x @ x).tanh()
        return x

    size = torch.export.Dim("size")
    program = vkcore.compile(module_of(slow), (torch.eye(8),), dynamic_shapes=({0: size, 1: size},), fallback=False)
    program.save(path := tmp_path / "slow.vkp")
    return path


@linux_only
@pytest.mark.parametrize("size", [8, 1024])
def test_exiting_with_a_call_in_flight(python, slow_file, size):
    script = """
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.usleep, 500_000, None)  # runs after the driver's handlers, and lets it stumble
        model = vkcore.load(sys.argv[1], check=False)
        model.submit(np.eye(int(sys.argv[2]), dtype=np.float32))
        print("unflushed")
        sys.exit(7)
    """
    env = os.environ | {"MESA_SHADER_CACHE_DISABLE": "true"}
    assert python(script, slow_file, str(size), env=env, status=7) == "unflushed\n"


def test_threads_that_outlast_the_main_one(python, saved):
    script = """
        import atexit, threading, time

        atexit.register(time.sleep, 0.2)  # runs after vkcore's handler, while the daemon goes on
        sys.stderr = sys.stdout

        def keep_calling(model):
            while True:
                model(IDS, SCALE)

        def serve():
            threading.main_thread().join()
            model = vkcore.load(sys.argv[1])
            print(model(IDS, SCALE).shape)
            threading.Thread(target=keep_calling, args=(model,), daemon=True).start()

        threading.Thread(target=serve).start()
    """
    assert python(script, saved) == "(2, 8)\n"


@linux_only
def test_ctrl_c_stops_a_long_run(python, slow_file):
    script = """
        import signal
        from vkcore.runtime.vulkan.physical import choose_device

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start by ignoring it
        size = 2048 if choose_device(None).kind == "software" else 12288
        try:
            with vkcore.load(sys.argv[1], check=False) as model:
                pending = model.submit(np.eye(size, dtype=np.float32))
                signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                pending.result()
        finally:
            print("still running:", not model._session.executor.workspace.slots[0].drain(1), flush=True)
    """
    assert python(script, slow_file, status=-signal.SIGINT) == "still running: True\n"


@linux_only
def test_ctrl_c_keeps_the_rest_of_a_long_call_from_the_device(python, slow_file):
    script = """
        import signal
        from vkcore.runtime.vulkan.commands import Fence

        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ["VKCORE_PIECE_GFLOP"] = "0.001"
        submit, submitted, x = Fence.submit, [], np.eye(128, dtype=np.float32)

        def counted(fence, commands):
            submit(fence, commands)
            submitted.append(fence)
            assert sum(not item.running is None for item in set(submitted)) <= 2
            if len(submitted) == limit:
                signal.raise_signal(signal.SIGINT)

        with vkcore.load(sys.argv[1], check=False) as model:
            expected, Fence.submit, limit = model(x), counted, 5
            try:
                model(x)
            except KeyboardInterrupt:
                print("stopped after", len(submitted))
            Fence.submit = submit
            print((model(x) == expected).all())
    """
    assert python(script, slow_file) == "stopped after 5\nTrue\n"


LEAKS = """
    from vkcore.runtime.vulkan.device import open_device

    def held():
        pages = int(open("/proc/self/statm").read().split()[1])
        files = len(os.listdir("/proc/self/fd"))
        return pages * os.sysconf("SC_PAGESIZE") >> 10, sum(open_device(None).heap_use), files

    def cycle(number):
        with vkcore.load(sys.argv[1], check=False) as model:
            model(IDS, SCALE)

    def call(number, model=vkcore.load(sys.argv[1], check=False)):
        count = 1 + number * 37 % 64
        model(np.zeros(count, np.int64), np.ones((count, 1), np.float32))

    work, count = globals()[sys.argv[2]], int(sys.argv[3])
    for number in range(max(count // 2, 20 if work is cycle else 130)):  # the allocator takes a while to settle
        work(number)
    before = held()
    for number in range(count):
        work(number)
    print(*(after - start for start, after in zip(before, held())))
"""


@linux_only
@pytest.mark.parametrize(
    ("work", "count"),
    [
        ("cycle", 40),
        ("call", 300),
        pytest.param("cycle", 1000, marks=pytest.mark.slow),
        pytest.param("call", 10000, marks=pytest.mark.slow),
    ],
)
def test_memory_stays_flat(python, saved, work, count):
    printed = python(LEAKS, saved, work, str(count))
    host_kib, device_bytes, files = map(int, printed.split())
    print(f"{count} x {work}: host {host_kib:+} KiB, device {device_bytes:+} bytes, {files:+} open files")
    assert host_kib < 4096 and device_bytes <= 4096 and files == 0
