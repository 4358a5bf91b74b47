"""`torch.compile` gives what eager mode gives: values, errors, strides and shared storage."""

import math

import pytest

import tilewright as tw

from oracle import define

torch = pytest.importorskip("torch")
torch_programs = pytest.importorskip("torch_programs")
Checksums = pytest.importorskip("tilewright.driver.checksums").Checksums
F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", **options)


def agrees(function, make_arguments, run=None, tolerance=0):
    """The arguments count as results, since they may be written to or share storage with one."""
    found, expected = ([*each(*(args := make_arguments())), *args] for each in (run or compiled(function), function))
    assert torch_programs.layouts(found) == torch_programs.layouts(expected)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, equal_nan=True)


def grid():
    return torch.arange(24.0).view(4, 6)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    torch_programs.check(seed)


def test_results_share_storage_as_in_eager_mode():
    def results(x):
        y = x.T * 2
        views = y[1:], y.T, y[None].expand(3, 6, 4), *y.unbind(1), x[2]
        return y, *views, x.T * 2, x.clone(), x * 1, torch.ones(3), torch.ones(3), x.T // 2

    run = compiled(results)
    for result in run(grid())[-3:]:
        result.zero_()
    agrees(results, lambda: [grid()], run)


def test_a_write_keeps_the_strides():
    def masked(x):
        y = x.T + 1
        y.masked_fill_(y > 9, 0)
        return y, y[1]

    agrees(masked, lambda: [grid()])


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: x.data.add_(1), lambda x: torch._foreach_add_([x], 1)]
)
def test_inputs_may_overlap_in_any_call(write):
    def shifted(x, y):
        write(x)
        return [x * y]

    run = compiled(shifted)
    agrees(shifted, lambda: [grid()[:3], grid()[1:]], run)
    agrees(shifted, lambda: [(x := grid())[:3], x[1:]], run)


def test_a_write_to_part_of_an_expanded_input():
    def first_row(x):
        x[0].add_(1)
        return [x * 2]

    agrees(first_row, lambda: [torch.arange(6.0).expand(4, 6)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_pooling_channels_last_to_one_pixel_is_compiled(dynamic, caplog):
    def pooled(x):
        y = torch.nn.functional.adaptive_avg_pool2d(x, 1)
        return y, y.flatten(1) * 2

    x = torch.randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(compiled(pooled, dynamic=dynamic)(x), pooled(x), check_stride=True)
    assert not [record for record in caplog.records if record.name == "tilewright.fallback"]


def test_as_strided_sees_the_whole_storage():
    def windows(x):
        rest = (x + 1)[:, 1:]
        scattered = x[1:].select_scatter(x[0], 0, 0)
        return rest.as_strided((3,), (7,)) * 2, rest.as_strided((2,), (1,), 0), scattered.as_strided((9,), (1,), 0)

    agrees(windows, lambda: [grid()])


def test_lazily_negated_tensors():
    def negated():
        return torch.complex(grid(), grid() + 1).conj().imag

    agrees(lambda x: (x * 2, x.sum(0)), lambda: [negated()])
    assert torch.equal(tw.jit(lambda x: x * 2)(negated()), -2 * grid() - 2)
    with pytest.raises(tw.Error, match="read-only"):
        tw.jit(define("def kernel(x):\n    x[0, 0] = 1"))(negated())


def test_tensors_with_repeated_elements():
    for x in torch.arange(6.0).expand(4, 6), torch.arange(9.0).unfold(0, 6, 1):
        assert torch.equal(tw.jit(lambda x: x + 1)(x), x + 1)


def test_16_bit_floats():
    def results(x, count):
        return x.norm(), x.std(), x / count, x * (1 / count), x / 1e5, x % 0.3, (x.float() / 7).half().float()

    agrees(results, lambda: [torch.tensor([300.0, 400.0, -900.0]).half(), torch.tensor(100_000)], tolerance=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_strict_rounds_after_every_operator(dtype):
    def results(x, keep):
        masked = x + (1 - keep) * torch.finfo(dtype).min
        return masked.softmax(-1), x + 4096 - 4096, (x / 10 * 10).frac(), x * (torch.full_like(x, 0.1) * 3)

    run = compiled(results, options={"strict": True})
    agrees(results, lambda: [(grid() / 3).to(dtype), torch.zeros(4, 6, dtype=dtype)], run)


def test_flat_inputs_have_no_variance():
    def results(x):
        return F.layer_norm(x, [768]), F.group_norm(x, 2), (x.double() / 3).std(-1)

    assert not any(each.any() for each in compiled(results)(torch.full((2, 4, 768), 101325.3)))


def test_attention_with_a_row_that_is_masked_altogether():
    def results(q, keep):
        added = torch.zeros(4, 4).masked_fill(~keep, -math.inf)
        return [F.scaled_dot_product_attention(x, x, x, mask) for x in (q, q[0]) for mask in (keep, added)]

    agrees(results, lambda: [grid()[None, None] / 24, torch.ones(4, 4).tril(-1).bool()], tolerance=1e-5)


def test_totals_in_float64():
    def results(steps, large):
        return (
            steps.cumsum(0),
            (steps / 1e4 + 1).cumprod(0),
            (large * 1e15).expand(2, 7).std(1),
            large.expand(2, 7).var(1),
        )

    agrees(results, lambda: [torch.full((50_000,), 0.1), 1e7 + torch.arange(7.0) ** 2 % 5], tolerance=1e-6)


def test_ranges_and_casts():
    def results(x):
        ends = torch.linspace(-2.7, 9.9, 6, dtype=torch.int64), torch.logspace(0.5, 2.5, 6, dtype=torch.int32)
        steps = torch.arange(0, 0.55, 0.1), torch.arange(2047, 2053, dtype=torch.half)
        return *ends, *steps, (x - 9).to(torch.uint8), (x * 20).to(torch.int8)

    agrees(results, lambda: [grid()])


def test_interpolation():
    def results(x):
        same_size = F.interpolate(x, scale_factor=1.15), F.interpolate(x, scale_factor=1.15, mode="bilinear")
        masked = F.interpolate(x.masked_fill(x > 20, -math.inf), (8, 12), mode="bilinear")
        return *same_size, masked, F.interpolate(x, (7, 41)), F.interpolate(x.byte() * 9, (5, 9), mode="bilinear")

    agrees(results, lambda: [grid()[None, None]], tolerance=1e-6)


@pytest.mark.parametrize(
    ("expression", "bad"),
    [
        ("torch.where(n != 0, 7 // n, 0)", 0),
        ("(n % n)[0]", 0),
        ("torch.fmod(n + 1, n)", 0),
        ("x.index_select(0, n)[0]", -1),
        ("x[0].gather(0, n)", -1),
        ("x[n][0]", -5),
        ("F.nll_loss(x[:2], n)", 6),
    ],
)
def test_bad_data_raise_the_same_error(expression, bad):
    function = define(f"def kernel(x, n):\n    return [{expression}]", torch=torch, F=F)
    agrees(function, lambda: [grid(), torch.tensor([1, 2])], run := compiled(function))
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(grid(), torch.tensor([1, bad]))
    with pytest.raises(expected.type) as found:
        run(grid(), torch.tensor([1, bad]))
    assert str(found.value) == str(expected.value)


def test_bad_arguments_raise():
    with pytest.raises(RuntimeError, match="not implemented"):
        compiled(lambda n: F.hardswish(n))(torch.arange(3))


def test_an_empty_result_can_be_resized():
    assert torch.add(grid(), 1, out=compiled(lambda x: x.new_empty(0))(grid())).sum() == 300


def test_modes_and_options():
    def legs(a, b):
        return [a * a - b * b]

    x = torch.randn(64)
    agrees(legs, lambda: [x, x.clone()], compiled(legs, mode="max-autotune"))
    agrees(legs, lambda: [x, x.clone()], compiled(legs, options={"strict": True, "triton.cudagraphs": True}))
    assert compiled(legs, options={"fastmath": True})(x, x.clone())[0].abs().max() < 1e-5
    with pytest.raises(Exception, match="only one can be given"):
        compiled(legs, options={"fastmath": True, "strict": True})(x, x)
    with pytest.raises(Exception, match=r"no option 'stric'.*Did you mean 'strict'"):
        compiled(legs, options={"stric": True})(x, x)


def test_the_checksum_sees_signs_and_swaps():
    weights = torch.randn(200, 4)
    checksums = Checksums([weights], [0])
    assert checksums.hold([weights.clone()])
    assert not checksums.hold([weights.flip(0)]) and not checksums.hold([weights.flip(1)])
    for row in weights:
        row *= -1
        assert not checksums.hold([weights])
        row *= -1
