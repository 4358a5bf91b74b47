"""`torch.compile` on a GPU. Eager mode there is the reference."""

import pytest

import tilewright as tw
from tilewright.driver.machine import Machine

from gpus import needs_gpu

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
backend = pytest.importorskip("tilewright.torch_backend").backend


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def agrees(compiled, function, *args):
    torch.testing.assert_close(compiled(*args), function(*args), check_stride=True, atol=2e-3, rtol=2e-3)


def looked_up(table, places):
    return F.embedding(places, table).softmax(-1) + table[places % 2], 7 // (places + 1)


def test_bad_data_are_found_by_the_simulated_gpu(monkeypatch):
    monkeypatch.setattr("tilewright.driver.torch_runs._machine", lambda _: Machine("cuda", simulate=True))
    compiled, table = torch.compile(looked_up, backend=backend), torch.randn(5, 8)
    agrees(compiled, looked_up, table, torch.tensor([4, 0, 2]))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([5, 0, 2]))


def test_sizes_numbers_and_a_cache_on_the_simulated_gpu(monkeypatch):
    def step(cache, at, new, count):
        return cache.index_copy_(0, at, new + count).softmax(0).T * 2

    monkeypatch.setattr("tilewright.driver.torch_runs._machine", lambda _: Machine("cuda", simulate=True))
    compiled, caches = torch.compile(step, backend=backend, dynamic=True), [torch.zeros(9, 8), torch.zeros(9, 8)]
    for rows in 3, 5:
        args = torch.randperm(9)[:rows], torch.randn(rows, 8), -rows
        agrees(lambda *args: compiled(caches[0], *args), lambda *args: step(caches[1], *args), *args)
        torch.testing.assert_close(*caches)


@needs_gpu
@pytest.mark.parametrize(
    "options, rounded", [({}, [True, False]), ({"tf32": True}, [True] * 2), ({"strict": True}, [False] * 2)]
)
def test_tf32_on_hardware(options, rounded):
    def both(x, w):
        return F.conv2d(x, w[..., None, None]), x @ w

    x, w = torch.full((4, 64, 64, 64), 1 + 2**-14, device="cuda"), torch.eye(64, device="cuda")
    assert [bool((y == 1).all()) for y in torch.compile(both, backend=backend, options=options)(x, w)] == rounded


@needs_gpu
def test_weights_layouts_streams_and_capture_on_hardware(caplog):
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.MaxPool2d(2), nn.Softmax(1)
    model = nn.Sequential(*layers).eval().cuda()
    compiled, x = torch.compile(model, backend=backend), torch.randn(2, 8, 10, 10, device="cuda")
    for _ in range(4):
        agrees(compiled, model, torch.randn_like(x))
        model[0].weight.data.mul_(-1.5)
        model[1].running_mean.data = torch.randn(8, device="cuda")
    model.to(memory_format=torch.channels_last)
    agrees(compiled, model, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        later = x + 1
        found = compiled(later)
        assert not stream.query()
        agrees(lambda _: found, model, later)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = compiled(x)
    x.normal_()
    graph.replay()
    agrees(lambda _: found, model, x)
    assert not [record for record in caplog.records if record.name == "tilewright.fallback"]


@needs_gpu
def test_two_devices_views_and_writes_on_hardware():
    def function(x, y, state):
        state.add_(x.sum())
        moved = (y.exp() + 1).cuda()
        return x[:, 1:] * moved + torch.arange(5, device="cuda"), y * 2, x.t().clone(), x * y[0], x[:0] + 1

    compiled, states = torch.compile(function, backend=backend), torch.zeros(2, 3, device="cuda")
    for rows in 4, 7, 9:
        x, y = torch.randn(rows * 6 + 1, device="cuda")[1:].view(rows, 6), torch.randn(5)
        agrees(lambda *args: compiled(*args, states[0]), lambda *args: function(*args, states[1]), x, y)
        torch.testing.assert_close(*states)


@needs_gpu
def test_indices_and_attention_on_hardware():
    def attention(q, mask):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True) + F.scaled_dot_product_attention(q, q, q, mask)

    table, places = torch.randn(5, 8, device="cuda"), torch.tensor([4, 0, 2], device="cuda")
    compiled = torch.compile(looked_up, backend=backend)
    agrees(compiled, looked_up, table, places)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = compiled(table, places)
    graph.replay()
    agrees(lambda *_: found, looked_up, table, places)
    q, mask = torch.randn(1, 2, 24, 32, device="cuda").half(), torch.rand(24, 24, device="cuda") > 0.3
    agrees(torch.compile(attention, backend=backend), attention, q, mask)


@needs_gpu
def test_a_custom_operator_on_hardware():
    def shifted(x):
        return x + 1, x.sum()

    x = torch.randn(9, device="cuda")
    tw.torch_operator("on_gpu::shifted", tw.jit(shifted, target="cuda"), x)
    agrees(torch.compile(lambda x: torch.ops.on_gpu.shifted(x * 1), backend=backend), shifted, x)
