"""Tensors as arguments, `torch.compile`, and custom operators. PyTorch's eager mode is the reference."""

import os
import subprocess
import sys

import pytest

import tilewright as tw
from benchmarks import kernels

from oracle import assert_same, define

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def fallbacks(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tilewright.fallback"]


def agrees(compiled, function, *args):
    got, expected = compiled(*args), function(*args)
    for mine, theirs in zip(*(each if isinstance(each, tuple) else [each] for each in (got, expected)), strict=True):
        assert (mine.dtype, mine.is_contiguous()) == (theirs.dtype, theirs.is_contiguous())
        assert_same(mine.float().numpy(), theirs.float().numpy())


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", **options)


OPERATORS = """
x + n, x * 2.5 - y, n / 2, n // 3, torch.div(n, -2, rounding_mode="trunc"), n % 3, x ** 2, 2 ** x, x.abs() ** -0.5
(x > 0) & (n != 1), n > 1.5, ~(x < y), x.sign(), x.clamp(-0.5, 0.5), n.clamp(min=0.5), torch.where(n > 0, x, 0), x.long()
F.gelu(x), F.silu(x), F.elu(x), F.leaky_relu(x), F.hardswish(x), F.softplus(x), F.relu6(x), F.mish(x), x.round()
x.sum(), n.sum(1), x.mean((0, 2), True), x.amax(-1), *x.max(1), x.argmin(), x.var(1), x.std(), (n > 2).any(0), n.cumsum(1)
x.softmax(1), x.log_softmax(-1), F.layer_norm(x, [6]), F.group_norm(x, 2), F.normalize(x), x.logsumexp(0), (100 * x).logcumsumexp(2)
x @ y.mT, x[0] @ y[0, 0], F.linear(x, y[0], y[0, :, 0]), torch.einsum("bij,bkj->ik", x, y), x.bfloat16() * 2
x.transpose(0, 2) * 2, x[:, 1:, ::2] + 1, x.flip(1), torch.cat([x, n], 1), torch.stack(x.unbind(1)), x.repeat(2, 1, 2)
F.pad(x, (1, 2)), F.pad(x, (2, 1), "reflect"), x.tril(), x.roll(1, 2), x.masked_fill(n > 0, 3), torch.arange(6) * x
x[:, n[0, 0] % 4], x.gather(2, n % 6), F.embedding(n % 4, x[0]), x.index_select(1, n[0, 0] % 4), x[n[0, 0] % 2, :, n[1, 0] % 6]
F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.adaptive_avg_pool2d(x, (3, 4)), F.interpolate(x[None], scale_factor=2)
F.conv1d(x, y.reshape(4, 4, 3), padding=1), F.conv_transpose2d(x[None], y.reshape(2, 2, 3, 4), stride=2, padding=1, output_padding=1)
F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True), F.scaled_dot_product_attention(x[None], y[None], y[None], n[..., :4] > 1)
"""


@pytest.mark.parametrize("line", OPERATORS.strip().splitlines())
def test_operators(line, caplog):
    function = define(f"def kernel(x, y, n):\n    return {line}", torch=torch, F=F)
    agrees(compiled(function, fullgraph=True), function, *torch.randn(2, 2, 4, 6), torch.randint(-3, 5, (2, 4, 6)))
    assert not fallbacks(caplog)


def small_network():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 5)).eval()


def test_every_kind_of_update_is_noticed(caplog):
    run, x = compiled(model := small_network()), torch.randn(1, 3, 6, 6)
    updates = (
        lambda: None,
        lambda: model[0].weight.data[1, 2, 0, 0].add_(5),
        lambda: model[1].running_mean.numpy().fill(0.5),
        lambda: model[5].weight.mul_(2),
        lambda: model.load_state_dict(small_network().state_dict(), assign=True),
        lambda: model[0].weight.neg_(),
    )
    for update in updates:
        update()
        agrees(run, model, x)
    assert not fallbacks(caplog)


def test_other_shapes_and_layouts():
    run = compiled(model := small_network())
    for x in torch.randn(2, 3, 6, 6), torch.randn(3, 3, 5, 7), torch.randn(4, 5, 5, 3).permute(0, 3, 1, 2):
        agrees(run, model, x)
    agrees(run, model, torch.randn(4, 3, 10, 5)[:, :, ::2])


def test_sorts_compile_where_ties_cannot_show(caplog):
    def ranked(x):
        return x.topk(3, 0)[0] + 1, *x.sort(descending=True, stable=True)

    agrees(compiled(ranked), ranked, torch.randn(5, 7).round())
    assert not fallbacks(caplog)


def test_what_we_lack_runs_in_pytorch_with_one_line(caplog):
    def ranked(x):
        values, places = (x * 2).sort()
        return values.exp() + places, torch.special.i0(x) + 1

    for _ in range(2):
        agrees(compiled(ranked), ranked, torch.randn(3, 7))
    (line,) = fallbacks(caplog)
    assert "sort" in line and "i0" in line


def test_an_operator_is_tried_for_each_type_of_its_operands(caplog):
    def doubled(x, y, z):
        return x * 2, y * 2, (z * 2).abs()

    agrees(compiled(doubled), doubled, torch.randn(5), torch.randn(5), torch.randn(5, dtype=torch.complex64))
    (line,) = fallbacks(caplog)
    assert "mul" in line and "complex" in line


def test_inputs_that_are_changed_or_returned_as_views():
    def step(x):
        x[1] += 1
        return x[0], x * 2

    row, double = compiled(step)(x := torch.zeros(2, 3))
    row.fill_(5)
    assert x.tolist() == [[5] * 3, [1] * 3] and double.tolist() == [[0] * 3, [2] * 3]


def test_gradients_come_from_pytorch(caplog):
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    with torch.enable_grad():
        compiled(model)(x).sum().backward()
    assert_same(model.weight.grad.numpy(), x.sum(0).expand(2, 4).numpy())
    assert len(fallbacks(caplog)) == 1 and "gradients" in fallbacks(caplog)[0]


def test_a_stray_index_raises():
    with pytest.raises(IndexError):
        compiled(lambda table, at: F.embedding(at, table))(torch.randn(3, 2), torch.tensor([-1]))


def test_tensors_as_arguments():
    a, b, c = torch.randn(9, 7), torch.randn(17, 7).T, torch.empty(9, 17)
    (matmul := tw.jit(kernels.matmul))(a, b, c)
    assert_same(c.numpy(), (a @ b).numpy())
    assert (a._version, c._version > 0) == (0, True)
    matmul.freeze(B=b).compile(a, c)(2 * a, C=c)
    assert_same(c.numpy(), (2 * a @ b).numpy())
    assert torch.equal(tw.jit(lambda x: x + x)(a.bfloat16()), 2 * a.bfloat16())
    assert torch.allclose(tw.einsum("ij,jk", a, b), a @ b, atol=1e-5)
    with torch.enable_grad(), pytest.raises(tw.Error, match="no gradients"):
        matmul(a.requires_grad_(), b, c)


def test_custom_operators(caplog):
    def scaled_sums(x, factor, totals):
        totals += x.sum(1)
        return x * factor

    x, totals = torch.randn(3, 4), torch.zeros(3)
    operator = tw.torch_operator("tilewright_tests::scaled_sums", scaled_sums, x, 2.0, totals)
    torch.library.opcheck(operator, (x, 2.0, totals.clone()), test_utils=["test_schema", "test_faketensor"])
    result = compiled(lambda x, totals: operator(x + 1, 3.0, totals) - 1, fullgraph=True)(x, totals)
    assert torch.allclose(result, 3 * x + 2, atol=1e-6) and torch.allclose(totals, x.sum(1) + 4, atol=1e-6)
    assert not fallbacks(caplog)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the threads in /proc")
def test_threads_are_shared_and_a_fork_survives(tmp_path):
    (script := tmp_path / "threads.py").write_text("""
import os, time, numpy as np, torch, tilewright as tw
double, x = tw.jit(lambda x: x * 2), torch.ones(1 << 20)
torch.set_num_threads(2)
x.exp()
tw.jit(lambda n: n + 1)(1)  # starts the thread that watches for Ctrl-C
before = len(os.listdir("/proc/self/task"))
double(x.numpy())
assert double(x).sum() == 2 << 20
time.sleep(0.2)
assert len(os.listdir("/proc/self/task")) == before
if not (child := os.fork()):
    os._exit(int(double(x.numpy()).sum() != 2 << 20))
assert os.waitpid(child, 0)[1] == 0
""")
    subprocess.run([sys.executable, script], check=True, timeout=120, env=os.environ | {"TILEWRIGHT_THREADS": "2"})


def test_misaligned_weights_that_keep_changing():
    layer, x = torch.nn.Conv2d(2, 3, 3, bias=False).eval(), torch.randn(1, 2, 6, 6)
    mapped = torch.frombuffer(bytearray(1 + 4 * 54), dtype=torch.float32, offset=1)
    layer.weight.data = mapped.view(3, 2, 3, 3)
    fast = torch.compile(layer, backend="tilewright")
    with torch.no_grad():
        for _ in range(5):
            weights = torch.randn(3, 2, 3, 3)
            mapped.numpy()[:] = weights.flatten().numpy()
            torch.testing.assert_close(fast(x), torch.nn.functional.conv2d(x, weights))


@pytest.mark.parametrize("rows", [1, 5, 37])
def test_bfloat16_products_read_either_layout_of_weights(rows):
    def layers(x, u, bias, v):
        with torch.autocast("cpu"):
            return F.linear(x, u, bias).float(), x.bfloat16() @ v

    x, u, bias, v = (torch.randint(-2, 2, shape).float() for shape in [(rows, 70), (100, 70), (100,), (70, 50)])
    agrees(compiled(layers, fullgraph=True), layers, x, u, bias, v.bfloat16())
