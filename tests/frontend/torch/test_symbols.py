"""One network serves all sizes and numbers of a dynamic graph. Eager mode is the reference."""

import math

import pytest

from oracle import define

torch = pytest.importorskip("torch")
torch_programs = pytest.importorskip("torch_programs")
torch_networks = pytest.importorskip("tilewright.driver.torch_networks")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def networks(monkeypatch, caplog):
    """Collects the networks that a test compiles. Nothing may be left to PyTorch."""
    found, make = [], torch_networks.Network
    monkeypatch.setattr(torch_networks, "Network", lambda *a, **k: found.append(make(*a, **k)) or found[-1])
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield found
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name == "tilewright.fallback"]


def agrees(function, calls, **options):
    """Each call makes its arguments, which count as results since they may be written to."""
    compiled = torch.compile(function, backend="tilewright", **{"dynamic": True} | options)
    for call in calls:
        outcomes = []
        for each in compiled, function:
            torch.manual_seed(0)
            args = call()
            outcomes.append([*each(*args), *(x for x in args if isinstance(x, torch.Tensor))])
        assert torch_programs.layouts(outcomes[0]) == torch_programs.layouts(outcomes[1])
        torch.testing.assert_close(*outcomes, equal_nan=True, atol=1e-4, rtol=1e-4)
    return compiled


def of_shapes(*shapes):
    return [lambda shape=shape: [torch.randn(shape)] for shape in shapes]


def kernel(line):
    return define(f"def kernel(x, n=None):\n    return [{line}]", torch=torch, F=F, math=math)


@pytest.mark.parametrize(
    "line",
    [
        "x.mT * 2, x.reshape(-1)[1::3] + 1, x[:, -1], x[1:].tril(), torch.cat([x, x], 1).roll(1, 0)",
        "x / math.sqrt(len(x)), torch.arange(len(x), 2 * len(x)) > x.shape[1], x[: int(len(x) * 0.7)] * x.numel()",
        "F.interpolate(x[None], 41 * len(x)), F.interpolate(x[None], scale_factor=1.5, mode='linear')",
    ],
)
def test_one_network_for_all_shapes(line, networks):
    agrees(kernel(line), of_shapes((5, 7), (6, 4), (9, 9), (33, 18)))
    assert len(networks) == 1


def test_empty_axes_and_those_of_one_element():
    agrees(kernel("x[1:].T * 2, x[2:].sum(0)"), of_shapes((5, 3), (2, 3), (3, 4), (1, 4), (0, 4), (7, 1)))


def test_strides_that_change_by_themselves(networks):
    calls = [lambda n=n: [torch.randn(3, n)[:, :4]] for n in (5, 6, 9, 20)]
    agrees(kernel("x * 2"), calls, dynamic=None)
    assert len(networks) == 2


def test_sizes_that_were_equal_by_chance(networks):
    def marked(*lengths):
        tensors = [torch.randn(length, 4) for length in lengths]
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 0)
        return tensors

    pairs = (5, 5), (7, 7), (3, 8), (6, 6), (9, 2)
    agrees(kernel("x @ n.T"), [lambda pair=pair: marked(*pair) for pair in pairs], dynamic=None)
    assert [len(network.size_names) for network in networks] == [1, 2]


@pytest.mark.parametrize("numbers", [(3, 0, -5, 1 << 50), (0.5, 3.25, -1e30, 0.1)])
def test_numbers_of_python(numbers, networks):
    agrees(kernel("x * n + (n + 1), x / n"), [lambda n=n: [torch.randn(3), n] for n in numbers])
    assert len(networks) == 1


def test_positions_of_python(networks):
    agrees(kernel("x[n] + 1, x[n:] * 2"), [lambda n=n: [torch.randn(9, 3), n] for n in (2, 0, 5, -3, -7)])
    assert len(networks) == 2


def test_captured_items(networks):
    def scaled(x, count, factor):
        rows, scale = count.item(), factor.item()
        torch._check(rows >= 0)
        return torch.ones(rows, 1) * x * scale, x.long() > scale, torch.full((2,), rows, dtype=torch.int8)

    def arguments(rows):
        return torch.randn(3), torch.tensor(rows), torch.tensor(rows / 7)

    compiled = agrees(scaled, [lambda rows=rows: arguments(rows) for rows in (4, 9, 2)], fullgraph=True)
    assert len(networks) <= 2  # an assertion cuts the graph
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(*arguments(300))


def test_shapes_from_data(networks, caplog):
    agrees(kernel("x[x > 0].exp().cumsum(0)"), of_shapes(20, 50, 31), fullgraph=True)
    assert len(networks) == 2
    caplog.clear()


def by_copy(cache, at, new):
    return cache.index_copy_(1, at, new)


def by_subscript(cache, at, new):
    cache[:, at] = new
    return cache


def by_slices(cache, at, new):
    cache[1:, 2 : 2 + len(at)] = new[1:]
    return cache


@pytest.mark.parametrize("write", [by_copy, by_subscript, by_slices])
def test_a_static_cache_is_updated_in_place(write, networks):
    def step(cache, at, new):
        return [write(cache, at, new * 2).sum(1)]

    def arguments(count):
        return torch.randn(2, 9, 5), torch.randperm(9)[:count], torch.randn(2, count, 5)

    agrees(step, [lambda count=count: arguments(count) for count in (3, 4)])
    assert [any(value.overwrites for value in network.outputs) for network in networks] == [True]


@pytest.mark.parametrize(
    "line", ["x * 1, x.index_copy_(0, n, x[:2] + 1)", "x[n] * 1, x.index_put_([n], x.new_ones(1))"]
)
def test_an_update_leaves_the_old_contents_to_their_readers(line):
    agrees(kernel(line), [lambda: [torch.randn(5, 3), torch.tensor([4, 1])]], dynamic=False)


@pytest.mark.parametrize(("token", "place"), [(-1, 2), (1, -1), (1, 5)])
def test_bad_data_leave_a_cache_alone(token, place):
    def step(table, token, cache, place):
        cache.index_copy_(0, place, F.embedding(token, table))

    compiled, table, cache = torch.compile(step, backend="tilewright"), torch.ones(3, 4), torch.zeros(5, 4)
    compiled(table, torch.tensor([0]), cache.clone(), torch.tensor([0]))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([token]), cache, torch.tensor([place]))
    assert not cache.any()


def test_a_decoder_with_a_growing_cache(networks):
    layers = [torch.nn.Linear(8, 16) for _ in range(2)]

    def step(x, *caches):
        grown = []
        for layer, cache in zip(layers, caches, strict=True):
            queries, key = layer(x).view(1, 1, 4, 4).transpose(1, 2).split([2, 2], 1)
            grown.append(keys := torch.cat([cache, key[:, :1]], 2))
            x = F.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True).view(1, 8)
        return x, *grown

    calls = [lambda n=n: [torch.randn(1, 8), *(torch.randn(1, 1, n, 4) for _ in layers)] for n in (2, 3, 4, 70)]
    agrees(step, calls, dynamic=None)
    assert [len(network.size_names) for network in networks] == [0, 1]
