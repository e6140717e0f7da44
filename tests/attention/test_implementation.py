"""The `implementation` argument without the kernels: what runs, and what is refused."""

import functools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from flax import nnx
from oracles import normal

import jax_relax as rx
import jax_relax.linen
import jax_relax.nnx

X = normal(0, 2, 5, 2, 8).astype(jnp.bfloat16)
CALLS = {
    "sparsemax": functools.partial(rx.sparsemax, X),
    "entmax": functools.partial(rx.entmax, X, alpha=np.float32(1.5)),
    "attention": functools.partial(rx.dot_product_attention, X, X, X, is_causal=True),
    "nnx": lambda **options: rx.nnx.attention_fn(method="sparsemax", **options)(X, X, X),
    "linen": lambda **o: rx.linen.attention_fn(method="entmax15", **o).apply({}, X, X, X),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def backend(monkeypatch):
    return lambda name: monkeypatch.setattr(jax, "default_backend", lambda: name)


@pytest.mark.quick
@each_call
def test_without_a_gpu_fused_is_the_xla_path(call, backend, monkeypatch):
    backend("tpu")
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    for implementation in "fused", "xla":
        assert_close(call(implementation=implementation), call(), 0)


@pytest.mark.quick
@pytest.mark.parametrize("capability", ["7.0", "7.5", "gfx942", "gfx90a:sramecc+:xnack-"])
@each_call
def test_on_an_old_card_or_on_rocm_fused_is_the_xla_path(call, capability, backend, monkeypatch):
    expected, card = call(), types.SimpleNamespace(compute_capability=capability)
    backend("gpu")
    monkeypatch.setattr(jax, "devices", lambda: [card])
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    assert_close(call(implementation="fused"), expected, 0)


@each_call
def test_on_a_gpu_a_missing_extra_is_an_error_even_after_a_call_on_a_cpu(
    call, backend, monkeypatch
):
    backend("cpu")
    call(implementation="fused")
    backend("gpu")
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with pytest.raises(ImportError, match=r'needs the triton extra.*pip install ".\[triton\]"'):
        call(implementation="fused")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("jax_version", "theirs"), [((0, 12, 1), (0, 4, 1)), ((0, 11, 2), (0, 3, 1))]
)
def test_an_incompatible_pair_is_an_error(jax_version, theirs, backend, monkeypatch):
    backend("gpu")
    name = ".".join(map(str, theirs))
    monkeypatch.setattr(jax, "__version_info__", jax_version)
    stub = types.SimpleNamespace(__version_info__=theirs, __version__=name)
    monkeypatch.setitem(sys.modules, "jax_triton", stub)
    with pytest.raises(ImportError, match=f"cannot run on jax-triton {name} with jax.*pip install"):
        rx.sparsemax(X, implementation="fused")


def test_no_kernel_is_imported_until_it_is_to_run():
    code = (
        "import sys, jax_relax as rx, jax_relax.nnx, jax_relax.linen;"
        "rx.sparsemax([1.0]); print([m for m in sys.modules if 'triton' in m.split('.')[0]"
        " or m.startswith('jax_relax._kernels')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@each_call
def test_an_unknown_implementation(call):
    with pytest.raises(ValueError, match="must be 'xla', 'fused' or None, got 'triton'"):
        call(implementation="triton")


entmax = functools.partial(rx.entmax, implementation="fused")
module = functools.partial(rx.nnx.attention_fn, method="entmax15", implementation="fused")
SYMBOLIC = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 2, 8"), X.dtype)


def attend(x=X, **options):
    return rx.dot_product_attention(x, x, x, implementation="fused", **options)


def linen(**keywords):
    attention_fn = rx.linen.attention_fn(method="entmax15", implementation="fused")
    return attention_fn.apply({}, X, X, X, **keywords)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: entmax(X, alpha=1.3), "an alpha"),
        (lambda: entmax(X, alpha=1), "an alpha"),
        (lambda: entmax(X, alpha=np.full((2, 1), 1.5)), "an alpha"),
        (lambda: jax.jit(lambda alpha: entmax(X, alpha=alpha))(1.5), "an alpha that is traced"),
        (lambda: entmax(np.float64(X)), "float64 logits"),
        (lambda: entmax(X, forward_mode=True), "forward_mode"),
        (lambda: jax.eval_shape(entmax, SYMBOLIC), "a symbolic shape"),
        (lambda: attend(method="softmax"), "the method Softmax"),
        (lambda: attend(method=rx.Entmax(1.2)), "an alpha"),
        (lambda: attend(np.float32(X)), "float32 attention"),
        (lambda: attend(np.float64(X)), "float64 attention"),
        (lambda: attend(np.tile(X, 17)), "a head size above 128"),
        (lambda: attend(bias=np.zeros(5)), "a bias"),
        (lambda: attend(mask=np.ones(5, bool)), "a dense mask.*key_value_seq_lengths"),
        (lambda: attend(local_window_size=2), "local_window_size"),
        (lambda: linen(local_window_size=(2, 0)), "local_window_size"),
        (lambda: attend(temperature="auto"), "temperature='auto'"),
        (lambda: attend(forward_mode=True), "forward_mode"),
        (lambda: jax.eval_shape(attend, SYMBOLIC), "a symbolic shape"),
        (lambda: module(method="softmax"), "the method Softmax"),
        (lambda: module(method=rx.Gumbel(rx.Sparsemax())), "the method Gumbel"),
        (lambda: module(hard=True), "hard=True"),
        (lambda: module(learn_alpha=True), "learn_alpha"),
        (lambda: module()(X, X, X, module=nnx.Module()), "sow_weights"),
        (lambda: linen(dropout_rate=0.1, dropout_rng=jax.random.key(0)), "dropout"),
        (lambda: linen(qk_attn_weights_einsum=jnp.einsum), "a custom einsum"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(call, name, platform, backend, float64):
    backend(platform)
    with pytest.raises(ValueError, match=f"'fused' does not support {name}.*implementation='xla'"):
        call()
