"""`compare_methods`, against sums over every outcome in float64 NumPy."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_relatively_close
from scipy.special import softmax

import jax_relax as rx
from jax_relax._transforms.compare_methods.accuracy import accuracy, is_nonzero
from jax_relax._transforms.compare_methods.estimates import Estimates, _summarise
from jax_relax._transforms.compare_methods.truth import Truth

KEY = jax.random.key(0)
LOGITS, WEIGHTS = oracles.normal(0, 2, 3), oracles.normal(1, 2, 3)


def cubic(sample):
    return (sample * WEIGHTS).sum() ** 3


def compare(loss, logits, **options):
    return rx.compare_methods(loss, logits, **{"key": KEY, "methods": (), **options})


def outcomes(logits):
    """Each sample of `[rows, classes]` logits, with its probability."""
    p = softmax(np.float64(logits), axis=1)
    for sample in map(np.array, itertools.product(np.eye(p.shape[1]), repeat=len(p))):
        yield sample, (sample * p).sum(axis=1).prod()


def true_gradient(loss, logits):
    """By finite differences of the expected loss."""

    def expected(logits):
        return sum(chance * loss(sample) for sample, chance in outcomes(logits))

    steps = 1e-5 * np.eye(logits.size).reshape(-1, *logits.shape)
    slopes = [(expected(logits + step) - expected(logits - step)) / 2e-5 for step in steps]
    return np.reshape(slopes, logits.shape)


def exact_figures(estimates, chances, truth):
    estimates, truth = np.reshape(estimates, (len(chances), -1)), truth.ravel()
    mean, norm = np.dot(chances, estimates), np.linalg.norm
    std = np.sqrt(np.dot(chances, (estimates - mean) ** 2).sum())
    cosine = mean @ truth / norm(mean) / norm(truth)
    return norm(mean - truth) / norm(truth), std / norm(truth), cosine


def by_formula(method, temperature, sample):
    """The published estimate of `cubic`'s gradient, given the sample."""
    slope = 3 * (sample * WEIGHTS).sum() ** 2 * WEIGHTS

    def pulled(p):
        return p * (slope - (p * slope).sum(axis=1, keepdims=True))

    p = softmax(np.float64(LOGITS) / temperature, axis=1)
    if method == "categorical":
        return pulled(p) / temperature
    return 2 * pulled((sample + p) / 2) - pulled(softmax(LOGITS, axis=1)) / 2


@pytest.fixture(scope="module")
def report():
    return rx.compare_methods(cubic, LOGITS, key=KEY, temperatures=(0.5, 2))


def test_every_sampling_method_is_measured_at_each_temperature(report):
    methods = ["gumbel_softmax", "categorical", "reinmax", "gumbel_rao"]
    expected = {("expectation", None), *itertools.product(methods, (0.5, 2))}
    assert len(report.rows) == 9 and {row[:2] for row in report.rows} == expected
    assert [row.bias for row in report.rows] == sorted(row.bias for row in report.rows)
    assert report.num_outcomes == 9 and report.is_relative
    assert_close(report.true_gradient, true_gradient(cubic, LOGITS))

    header, *lines = str(report).splitlines()
    assert header.split() == ["method", "temperature", "bias", "+/-", "std", "cosine"]
    for row, line in zip(report.rows, lines, strict=False):
        assert line.split()[0] == row.method and len(line) == len(header)
        assert_close(np.float64(line.split()[2:]), row[2:], 1e-3)


def test_the_figures_of_a_method(report):
    samples, chances = zip(*outcomes(LOGITS), strict=True)
    rows, truth = {row[:2]: row for row in report.rows}, true_gradient(cubic, LOGITS)
    for case in itertools.product(["categorical", "reinmax"], (0.5, 2)):
        estimates, row = [by_formula(*case, sample) for sample in samples], rows[case]
        bias, std, cosine = exact_figures(estimates, chances, truth)
        assert abs(row.bias - bias) < 4 * row.bias_error < 0.1 * std
        assert_close((row.std, row.cosine), (std, cosine), 0.03)
    rao, plain = rows["gumbel_rao", 0.5], rows["gumbel_softmax", 0.5]
    assert abs(rao.bias - plain.bias) < 4 * np.hypot(rao.bias_error, plain.bias_error)
    assert rao.std < plain.std


@pytest.mark.quick
def test_the_figures_of_the_score_function(report):
    p, estimates, chances = softmax(np.float64(LOGITS), axis=1), [], []
    for draws in itertools.product(list(outcomes(LOGITS)), repeat=4):
        losses = [cubic(sample) for sample, _ in draws]
        advantages = [loss - (sum(losses) - loss) / 3 for loss in losses]
        estimates.append(sum(a * (s - p) for a, (s, _) in zip(advantages, draws, strict=True)) / 4)
        chances.append(np.prod([chance for _, chance in draws]))
    _, std, _ = exact_figures(estimates, chances, true_gradient(cubic, LOGITS))
    row = report.rows[0]
    assert row.method == "expectation" and row.bias < 3 * row.bias_error < 0.03
    assert_close((row.std, row.cosine), (std, 1), 0.02)


def test_masks_and_a_tuple_axis_in_half_precision(strict):
    # Rows on axis 1: one padded with NaN, one with -inf, one fully masked and one certain.
    rows = np.float32([[0.5, np.nan, -1, 0], [1, 0, -np.inf, 2], [1, 2, 3, 4], [0, np.inf, 0, 0]])
    keep = ~np.isnan(rows) & (np.arange(4) != 2)[:, None]
    weights = oracles.normal(2, 4, 4)

    def laid_out(x):
        return x.reshape(4, 2, 2).transpose(2, 0, 1)

    def loss(sample):
        assert sample.dtype == jnp.bfloat16
        return jnp.sin(jnp.sum(sample.astype(jnp.float32) * laid_out(weights)))

    logits, where = laid_out(rows).astype(jnp.bfloat16), laid_out(keep)
    report = compare(loss, logits, axis=(2, 0), where=where, methods="reinmax")
    expected = np.zeros((4, 4))
    expected[:2] = true_gradient(
        lambda sample: np.sin((sample * weights[:2]).sum() + weights[3, 1]),
        np.where(keep, rows, -np.inf)[:2],
    )
    assert report.num_outcomes == 9
    assert_close(report.true_gradient, laid_out(expected))
    unbiased, biased = report.rows
    assert unbiased.bias < 3 * unbiased.bias_error < 0.1 < biased.bias < 10


def test_the_truth_is_estimated_for_a_batch():
    logits, options = np.tile(LOGITS, (6, 1, 1)), {"methods": ["categorical"], "num_samples": 5000}
    report = compare(lambda x: 1e3 + jax.vmap(cubic)(x).sum(), logits, **options)
    truth, (samples, chances) = true_gradient(cubic, LOGITS), zip(*outcomes(LOGITS), strict=True)
    estimates = [by_formula("categorical", 1, sample) for sample in samples]
    bias, std, cosine = exact_figures(estimates, chances, truth)
    unbiased, row = report.rows
    assert report.num_outcomes is None and "estimated" in str(report)
    assert np.linalg.norm(report.true_gradient - truth) < 0.05 * np.sqrt(6) * np.linalg.norm(truth)
    assert unbiased.bias < 3 * unbiased.bias_error
    assert abs(row.bias - bias) < 4 * row.bias_error < 0.1
    assert_close((row.std, row.cosine), (std, cosine), 0.03)


def test_logits_too_large_to_hold_many_samples():
    costs, logits = np.float32([1, 0, 3]), np.full(300_000, -np.inf, np.float32)
    logits[:3] = LOGITS[0]
    sizes = []

    def note_size(x):
        sizes.append(x.size // 3)
        return x

    def loss(sample):
        like = jax.ShapeDtypeStruct((3,), sample.dtype)
        return jax.pure_callback(note_size, like, sample[:3], vmap_method="expand_dims") @ costs

    report = compare(loss, logits, num_samples=10)
    assert_close(report.true_gradient[:3], true_gradient(lambda x: x[0] @ costs, LOGITS[:1])[0])
    assert report.rows[0].std > 0 and report.rows[0].cosine > 0.8
    assert max(sizes) * logits.size <= 2**20 and sum(sizes) >= 4 * 10


@pytest.mark.parametrize("count", [10, 1001, 100_000])
def test_batches_are_bounded_and_all_counted(count):
    drawn = {}

    def draw(number, size):
        drawn[number] = 1e8 + np.random.default_rng(number).standard_normal((size, 2))
        return drawn[number]

    found, every = _summarise(draw, count, 64), np.concatenate(list(drawn.values())) - 1e8
    assert max(map(len, drawn.values())) <= 64 and count <= len(every) < 1.05 * count
    assert_close(found.group_means.mean(axis=0) - 1e8, every.mean(axis=0), 1e-6)
    assert_close(found.std, np.sqrt(every.var(axis=0, ddof=1).sum()))


@pytest.mark.parametrize("entries", [2, 100])
@pytest.mark.parametrize("truth_noise", [0, 0.05])
@pytest.mark.parametrize("bias", [0, 0.05, 1])
def test_the_standard_error_is_the_size_of_the_error(entries, truth_noise, bias):
    """The mean's noise has the norm 0.1, which a plain norm would report as bias."""
    rng, (truth, across) = np.random.default_rng(0), np.eye(entries)[:2]

    def measured():
        noise = rng.standard_normal((2, 50, entries)) * np.sqrt(50 / entries)
        estimates = Estimates(truth + bias * across + 0.1 * noise[0], 1.0)
        return accuracy(estimates, Truth(truth + truth_noise * noise[1], None), relative=True)

    found, errors, _, cosines = np.transpose([measured() for _ in range(100)])
    assert np.mean(np.abs(found - bias) > 3 * errors) <= 0.02
    assert 0.4 < np.sqrt(np.mean((found - bias) ** 2) / np.mean(errors**2)) < 1.3
    # Clipping the square at 0 leaves up to 1 / e of the noise's, where a plain norm has it all.
    assert abs(np.mean(found**2) - bias**2) < 0.6 * (0.1**2 + truth_noise**2) + 0.03 * bias**2
    assert abs(cosines.mean() - 1 / np.hypot(1, bias)) < 0.015


def test_noise_is_not_taken_for_a_true_gradient():
    noise = np.random.default_rng(0).standard_normal((100, 50, 20))
    assert not any(is_nonzero(Truth(groups, None)) for groups in noise)
    assert all(is_nonzero(Truth(groups + 0.5, None)) for groups in noise)


def test_a_zero_gradient_gives_absolute_figures():
    # Constant on one-hots, up to rounding, but not between them.
    def loss(sample):
        return (sample**2 - sample) @ WEIGHTS[0] + sample @ np.float32([1, 1, 1 + 1e-7])

    p = softmax(np.float64(LOGITS[0]))
    report = compare(loss, LOGITS[0], methods=["categorical"])
    slope = (2 * p - 1) * WEIGHTS[0]
    unbiased, row = report.rows
    assert not report.is_relative and "zero, up to rounding" in str(report)
    assert abs(row.bias - np.linalg.norm(p * (slope - p @ slope))) < 4 * row.bias_error < 0.05
    assert unbiased.bias < 1e-6 and np.isnan(row.cosine)


def test_a_class_too_rare_to_be_drawn_widens_the_error():
    report = compare(lambda sample: sample[0], np.float32([20, 0]))
    assert_relatively_close(report.true_gradient, np.exp(-20) * np.array([1, -1]), 1e-5)
    assert report.is_relative and report.rows[0].bias < 3 * report.rows[0].bias_error


@pytest.mark.parametrize("rows", [1, 30], ids=["enumerated", "estimated"])
def test_a_spread_that_was_never_drawn_is_nan(rows):
    logits, methods = np.tile(np.float32([20, 0]), (rows, 1)), ["categorical", "softmax"]
    report = compare(lambda x: x[:, 1].sum() ** 2, logits, methods=methods, num_samples=500)
    spreads = {row.method: row.std for row in report.rows}
    assert np.isnan([spreads["expectation"], spreads["categorical"]]).all()
    assert spreads["softmax"] == 0 and "hardly drawn" in repr(report)


def test_nor_does_an_uncertain_row_show_the_spread_of_a_confident_one():
    report = compare(lambda x: x[0, 1], np.float32([[20, 0], [0, 0]]), methods=[], num_samples=500)
    assert np.isnan(report.rows[0].std)


def test_methods_with_no_gradient_no_name_or_no_finite_gradient():
    @dataclasses.dataclass(frozen=True)
    class Broken(rx.Method):
        def weights(self, rows):
            return jnp.sqrt(rows.scores)

    methods = [Broken(), rx.Softmax(), "expectation"]
    report = compare(lambda x: x.argmax() + 0 * x[0], LOGITS[0], methods=methods, num_samples=500)
    unbiased, fixed, broken = report.rows
    assert fixed.method == "softmax"
    assert unbiased.method == "expectation" and unbiased.cosine > 0.99
    assert_close(fixed[2:], (1, 0, 0, 0))
    assert broken.method is methods[0] and np.isnan(broken[2:]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"loss": 1.0}, TypeError, "loss must be a function"),
        ({"loss": lambda x: x.sum(axis=1)}, TypeError, "one real scalar"),
        ({"loss": lambda x: (x.sum(), x)}, TypeError, "one real scalar"),
        ({"loss": lambda x: jnp.log(x[0, 0])}, ValueError, "loss is not finite"),
        ({"logits": np.int32(LOGITS)}, TypeError, "float scores"),
        ({"logits": LOGITS * np.nan}, ValueError, "unmasked NaN"),
        ({"axis": 2}, ValueError, "out of range"),
        ({"where": np.ones(2, bool)}, ValueError, "does not broadcast"),
        ({"key": 0}, TypeError, "PRNG key"),
        ({"methods": ["gumbel"]}, ValueError, "Unknown method"),
        ({"methods": [rx.GumbelRao(0)]}, ValueError, "num_samples"),
        ({"temperatures": (1, 0)}, ValueError, "temperatures must be"),
        ({"temperatures": ()}, ValueError, "temperatures must be"),
        ({"num_samples": 2}, ValueError, "at least 10"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        compare(**{"loss": cubic, "logits": LOGITS, **options})


def test_it_is_refused_under_jit():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda: compare(cubic, LOGITS))()
