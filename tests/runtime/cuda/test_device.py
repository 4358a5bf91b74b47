"""The runtime's calls of NVIDIA's driver. Without a GPU, a stand-in answers them with the simulator."""

import ctypes
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.driver import backends
from tilewright.runtime.cuda import device
from tilewright.runtime.cuda.compiler import Cubin
from tilewright.runtime.cuda.copies import StridedCopy
from tilewright.simulate.gpu import SimulatedGpu, build_simulation

from gpus import HAS_GPU, needs_gpu, needs_nvrtc
from oracle import assert_same, check, floats

FACTS = {"MAJOR": 9, "MINOR": 0, "COUNT": 2, "OPTIN": 227 << 10}


class Driver:
    """Each call first goes to the real bindings, which convert its arguments and only then miss the library."""

    def __init__(self, names):
        self.names, self.calls, self.failing = names, [], None
        self.modules, self.functions, self.memory, self.depth = [], [], {}, 0

    def answer(self, name, real):
        def call(*args):
            with pytest.raises(RuntimeError, match=r"driver|libcuda"):
                real(*args)
            self.calls.append((name, args))
            if name == self.failing:
                return self.names.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            assert self.depth or name.startswith(("cuInit", "cuDevice", "cuCtxPush"))
            return self.names.CUresult.CUDA_SUCCESS, getattr(self, name, lambda *_: 0)(*args)

        return call

    def cuDeviceGetName(self, *_):
        return b"Stand-in\0 "

    def cuDeviceGetAttribute(self, attribute, _):
        return FACTS[attribute.name.rpartition("_")[2]]

    def cuCtxPushCurrent(self, _):
        self.depth += 1

    def cuCtxPopCurrent(self):
        self.depth -= 1

    def cuModuleLoadData(self, image):
        self.modules.append(SimulatedGpu(image))
        return self.names.CUmodule(len(self.modules))

    def cuModuleGetFunction(self, module, name):
        self.functions.append((self.modules[int(module) - 1], name.decode()))
        return self.names.CUfunction(len(self.functions))

    def cuMemAllocAsync(self, size, _):
        return self.names.CUdeviceptr(self.modules[0].allocate(size, 1))

    def cuMemFreeAsync(self, start, *_):
        del self.memory[start]

    def cuMemcpyHtoDAsync(self, target, source, size, _):
        ctypes.memmove(target, source, size)

    cuMemFree, cuMemcpyDtoHAsync, cuMemcpyDtoDAsync = cuMemFreeAsync, cuMemcpyHtoDAsync, cuMemcpyHtoDAsync

    def cuMemcpy2DAsync(self, order, _):
        host = self.names.CUmemorytype.CU_MEMORYTYPE_HOST
        target = int(order.dstHost if order.dstMemoryType == host else order.dstDevice)
        source = int(order.srcHost if order.srcMemoryType == host else order.srcDevice)
        assert order.srcPitch == order.dstPitch >= order.WidthInBytes
        self.modules[0].copy("", target, source, StridedCopy(0, order.WidthInBytes, order.Height, order.srcPitch))

    def cuLaunchKernel(self, function, *args):
        gpu, name = self.functions[int(function) - 1]
        with gpu.opened(None):
            gpu.launch(name, args[:6], args[6], args[8])

    def named(self, start):
        return [args for name, args in self.calls if name.startswith(start)]


@pytest.fixture
def driver(monkeypatch):
    if HAS_GPU:
        pytest.skip("the real driver is used instead")
    names = pytest.importorskip("cuda.bindings.driver", reason="needs the extra cuda")
    fake = Driver(names)
    monkeypatch.setattr(SimulatedGpu, "_memory", fake.memory)
    for name in (name for name in dir(names) if name.startswith("cu") and name[2].isupper()):
        monkeypatch.setattr(names, name, fake.answer(name, getattr(names, name)))
    monkeypatch.setattr(backends, "compile_cubin", lambda source, *_: Cubin(build_simulation(source), ""))
    yield fake
    gc.collect()
    device.present_gpu.cache_clear()
    device._context.cache_clear()
    assert fake.depth == 0


class Foreign:
    """Host memory that says through DLPack that it is on a GPU."""

    def __init__(self, driver, array, ordinal=0):
        self.array, self.ordinal, self.streams = array, ordinal, []
        whole = array if array.base is None else array.base
        driver.memory[whole.ctypes.data] = whole, whole.nbytes, whole.itemsize

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, stream, max_version):
        self.streams.append(stream)
        return self.array.__dlpack__(max_version=max_version)


@needs_nvrtc
@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_missing_driver_is_named():
    with pytest.raises(tw.Error, match=r"NVIDIA GPU and its driver.*simulate=True"):
        tw.jit(kernels.matmul, target="cuda")(floats(2, 2), floats(2, 2), floats(2, 2))


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(tw.Error, match='extra "cuda"'):
        device.present_gpu.__wrapped__()


def test_arrays_on_the_host(driver):
    compiled = tw.jit(kernels.matmul, target="cuda")
    check(compiled, kernels.matmul, floats(20, 40)[:, :24], floats(24, 16), floats(20, 40)[:, 3:19])
    assert len(driver.named("cuMemcpy2DAsync")) == 2
    assert not driver.memory


def test_tensor_cores_are_tried_before_they_are_trusted(driver, monkeypatch):
    args = floats(16, 32, dtype=np.float16), floats(32, 16, dtype=np.float16), floats(16, 16)

    def with_a_fault(source, *_):
        return Cubin(build_simulation(source.replace('"r"(b[2]), "r"(b[3])', '"r"(b[3]), "r"(b[2])')), "")

    monkeypatch.setattr(backends, "compile_cubin", with_a_fault)
    kernel = tw.jit(kernels.widening_matmul, target="cuda").compile(*args)
    check(kernel, kernels.widening_matmul, *args)
    assert "mma_float16 fails its check" in kernel.report.notes[-1]


@pytest.mark.parametrize(
    "call", ["cuModuleLoadData", "cuMemAllocAsync", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuStreamSynchronize"]
)
def test_a_call_that_fails_is_reported_and_leaks_nothing(driver, call):
    driver.failing = call
    with pytest.raises(tw.Error, match=f"{call} has failed with CUDA_ERROR_OUT_OF_MEMORY"):
        tw.jit(kernels.matmul, target="cuda")(floats(4, 4), floats(4, 4), floats(4, 4))
    assert not driver.memory


def test_a_frozen_array_is_freed_with_its_kernel(driver):
    tw.jit(kernels.matmul, target="cuda").freeze(B=floats(4, 4))(floats(4, 4), floats(4, 4))
    gc.collect()
    assert not driver.memory
    assert driver.named("cuModuleUnload")


def test_arrays_on_the_device_are_used_in_place_on_their_stream(driver, monkeypatch):
    stream = SimpleNamespace(cuda_stream=0x700)
    tensor = type("Tensor", (Foreign,), {"__module__": "torch", "device": None, "is_cpu": False})
    torch = SimpleNamespace(Tensor=tensor, cuda=SimpleNamespace(current_stream=lambda _: stream))
    monkeypatch.setitem(sys.modules, "torch", torch)
    a, b, c = (tensor(driver, floats(16, 16)) for _ in range(3))
    tw.jit(kernels.matmul, target="cuda")(a, b, c)
    assert_same(c.array, a.array @ b.array)
    assert a.streams == [0x700] == [int(args[8]) for args in driver.named("cuLaunchKernel")]
    assert not driver.named(("cuMem", "cuStreamSynchronize"))


def test_a_misaligned_array_on_the_device_is_staged(driver):
    a, b, c = Foreign(driver, floats(257)[1:].reshape(16, 16)), floats(16, 16), Foreign(driver, floats(16, 16))
    tw.jit(kernels.matmul, target="cuda")(a, b, c)
    assert_same(c.array, a.array @ b)
    assert len(driver.named("cuMemcpyDtoDAsync")) == 1


def test_bad_arrays_on_the_device(driver):
    a, b, c = (Foreign(driver, floats(4, 4), ordinal) for ordinal in (0, 1, 0))
    compiled = tw.jit(kernels.matmul, target="cuda")
    with pytest.raises(tw.Error, match="must share a GPU"):
        compiled(a, b, c)
    c.array.flags.writeable = False
    with pytest.raises(tw.Error, match="read-only"):
        compiled(a, a, c)
    with pytest.raises(tw.Error, match="type of argument A of matmul is not supported"):
        compiled(Foreign(driver, np.zeros((4, 4), np.complex64)), a, a)
    with pytest.raises(tw.Error, match="must be on the host"):
        tw.jit(kernels.matmul, target="cuda", simulate=True)(a, a, floats(4, 4))


@needs_gpu
def test_pytorch_on_hardware():
    torch = pytest.importorskip("torch", reason="needs PyTorch")

    def doubled(x):
        y = np.empty(x.shape, x.dtype)
        for i, j in np.ndindex(x.shape):
            y[i, j] = 2 * x[i, j]
        return y

    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(2048, 2048, device="cuda")
        product = x @ x
        assert torch.equal(tw.jit(doubled, target="cuda")(product[:, 1:]), 2 * product[:, 1:])
