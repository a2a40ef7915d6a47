"""A conversion computes what the module does, or names the difference."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import measureformer as mf

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(5, 4)).astype("f4")
RANDOM = nnx.initializers.normal(0.5)


@pytest.fixture(autouse=True)
def as_flax_runs():
    with jax.numpy_rank_promotion("allow"):
        yield


def linear(seed=0, **options):
    return nnx.Linear(4, 4, bias_init=RANDOM, rngs=nnx.Rngs(seed), **options)


def attention(**options):
    return nnx.MultiHeadAttention(2, 4, decode=False, bias_init=RANDOM, rngs=nnx.Rngs(0), **options)


def heads(kind=nnx.LinearGeneral, **options):
    return kind(4, (2, 2), bias_init=RANDOM, rngs=nnx.Rngs(1), **options)


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def assert_gives(layer, expected):
    np.testing.assert_allclose(layer(mf.Measure(X)).points, expected, atol=1e-5)


def doubling(kind):
    class Doubled(kind):
        def __call__(self, x, **options):
            return 2 * super().__call__(x, **options)

    return Doubled


def rounded(arrays, dtype=None):
    return [jnp.round(array) for array in arrays]


class Frozen(nnx.Variable):
    pass


class Twice(nnx.Param):
    def get_value(self, **options):
        return 2 * super().get_value(**options)


ALTERED = {
    "no bias on the keys": lambda: changed(attention(), key=heads(use_bias=False)),
    "a bias on the values alone": lambda: changed(attention(use_bias=False), value=heads()),
    "a kernel that is no Param": lambda: changed(linear(), kernel=Frozen(jnp.asarray(X[:4]))),
    "a kernel that is read doubled": lambda: changed(linear(), kernel=Twice(jnp.asarray(X[:4]))),
    "a bias against use_bias": lambda: changed(
        nnx.LayerNorm(4, bias_init=RANDOM, rngs=nnx.Rngs(0)), use_bias=False
    ),
    "its own dtype": lambda: attention(dtype=jnp.float32, precision="highest"),
    "dropout at rest": lambda: attention(dropout_rate=0.5, deterministic=True),
}


@pytest.mark.parametrize("build", ALTERED.values(), ids=ALTERED)
def test_an_altered_nnx_module_converts_to_what_it_computes(build):
    module = build()
    assert_gives(mf.from_flax(module), module(X))


REFUSED = {
    "value is a Doubled": lambda: changed(attention(), value=heads(doubling(nnx.LinearGeneral))),
    "Attention.key with dot_general": lambda: changed(attention(), key=heads(dot_general=max)),
    "Attention.query with axis": lambda: changed(attention(), query=heads(axis=0)),
    "Linear with promote_dtype": lambda: linear(promote_dtype=rounded),
    "out_promote_dtype": lambda: attention(out_promote_dtype=rounded),
    "RMSNorm with promote_dtype": lambda: nnx.RMSNorm(4, promote_dtype=rounded, rngs=nnx.Rngs(0)),
    "preferred_element_type=int32": lambda: linear(preferred_element_type=jnp.int32),
    "Cannot convert a Doubled": lambda: nnx.Sequential(linear(), doubling(nnx.Dropout)(0.0)),
    "a Doubled": lambda: doubling(type(mf.to_flax(mf.Linear(X))))(mf.Linear(X)),
    "module.bind": lambda: nnx.Sequential(linen.Dense(4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_part_that_may_compute_anything_is_refused_by_name(message):
    with pytest.raises((TypeError, ValueError), match=message):
        mf.from_flax(REFUSED[message]())


class Standardised(linen.Dense):
    def param(self, *arguments):
        return jnp.tanh(super().param(*arguments))


def test_linen_modules_that_alter_their_weights_are_refused():
    params = linen.Dense(4).init(KEY, X)
    with pytest.raises(TypeError, match="Standardised"):
        mf.from_flax(Standardised(4), params)
    with pytest.raises(ValueError, match="promote_dtype"):
        mf.from_flax(linen.Dense(4, promote_dtype=rounded), params)
    with pytest.raises(ValueError, match="features=3"):
        mf.from_flax(linen.DenseGeneral(3), params)


ANNOUNCED = {
    "Linear with dtype=bfloat16": lambda: linear(dtype=jnp.bfloat16),
    "dtype=bfloat16": lambda: attention(dtype=jnp.bfloat16, param_dtype=jnp.bfloat16),
    "LayerNorm with dtype=float16": lambda: nnx.LayerNorm(4, dtype="float16", rngs=nnx.Rngs(0)),
    "preferred_element_type=bfloat16": lambda: linear(preferred_element_type=jnp.bfloat16),
    "precision=BF16_BF16_F32": lambda: linear(precision="BF16_BF16_F32"),
    "dropout_rate=0.5": lambda: attention(dropout_rate=0.5, deterministic=False),
    "Dropout has rate=0.5": lambda: nnx.Sequential(linear(), nnx.Dropout(0.5)),
}


@pytest.mark.parametrize("message", ANNOUNCED)
def test_rounding_and_dropout_that_are_not_kept_are_announced(message):
    with pytest.warns(UserWarning) as caught:
        mf.from_flax(ANNOUNCED[message]())
    assert any(message in str(warning.message) for warning in caught)
    assert {warning.filename for warning in caught} == {__file__}


def test_a_softmax_that_rounds_float64_is_announced(x64):
    module = linen.MultiHeadAttention(2, param_dtype=jnp.float64, force_fp32_for_softmax=True)
    with pytest.warns(UserWarning, match="force_fp32_for_softmax"):
        mf.from_flax(module, module.init(KEY, X))


def test_a_dtype_wider_than_the_weights_is_kept():
    module, x = linear(dtype=jnp.float32, param_dtype=jnp.bfloat16), X.astype(jnp.bfloat16)
    np.testing.assert_allclose(mf.from_flax(module)(mf.Measure(x)).points, module(x), atol=1e-5)


def tied_kernels():
    first = linear()
    return nnx.Sequential(first, nnx.relu, changed(linear(1), kernel=first.kernel))


def tied_heads():
    module = attention()
    return changed(module, key=module.query)


SHARED = {
    "kernels": tied_kernels,
    "queries and keys": tied_heads,
    "a module": lambda: nnx.Sequential(*[linear()] * 2),
    "a wrapped layer": lambda: nnx.Sequential(*[mf.to_flax(mf.Linear(X[:4]))] * 2),
}


@pytest.mark.parametrize("build", SHARED.values(), ids=SHARED)
def test_shared_nnx_weights_convert_with_a_warning(build):
    module = build()
    with pytest.warns(UserWarning, match="shared.*untie"):
        assert_gives(mf.from_flax(module), module(X))


@pytest.mark.parametrize(
    "steps",
    [
        lambda dense: [dense, linen.relu, dense],
        lambda dense: [linen.Sequential([linen.Dense(4), dense]), dense],
        lambda dense: [linen.Sequential([dense]), linen.Sequential([linen.Dense(4), dense])],
    ],
)
def test_a_linen_module_used_twice_converts_with_a_warning(steps):
    module = linen.Sequential(steps(linen.Dense(4)))
    variables = module.init(KEY, X)
    for arguments in [(module, variables), (module.bind(variables),)]:
        with pytest.warns(UserWarning, match="shared.*untie"):
            assert_gives(mf.from_flax(*arguments), module.apply(variables, X))


class Compact(linen.Module):
    @linen.compact
    def __call__(self, x):
        last, first = linen.Dense(4), linen.Dense(3)
        steps = linen.Sequential([first, linen.tanh, last, linen.Sequential([linen.LayerNorm()])])
        y = steps(x)
        return y, mf.from_flax(steps), steps


def test_a_sequential_built_inside_compact_converts():
    variables = Compact().init(KEY, X)
    expected, inside, steps = Compact().apply(variables, X)
    assert_gives(inside, expected)
    assert_gives(mf.from_flax(steps), expected)
    other = Compact().init(jax.random.key(1), X)
    assert_gives(mf.from_flax(steps, other), Compact().apply(other, X)[0])


@pytest.mark.parametrize("named", [True, False])
def test_a_copy_of_such_a_sequential_needs_the_names_of_its_steps(named):
    names = ["Dense_1", "Dense_0", "LayerNorm_0"] if named else [None] * 3
    first, last = linen.Dense(3, name=names[0]), linen.Dense(4, name=names[1])
    copy = linen.Sequential([first, linen.tanh, last, linen.LayerNorm(name=names[2])])
    variables = Compact().init(KEY, X)
    with contextlib.nullcontext() if named else pytest.raises(ValueError, match="@compact"):
        assert_gives(mf.from_flax(copy, variables), Compact().apply(variables, X)[0])


def test_a_sequential_built_in_setup_converts():
    class Model(linen.Module):
        def setup(self):
            self.steps = linen.Sequential([linen.Dense(3), linen.relu, linen.Dense(4)])

        def __call__(self, x):
            return self.steps(x)

    bound = Model().bind(Model().init(KEY, X))
    assert_gives(mf.from_flax(bound.steps), bound(X))


REAL = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], bool)


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_attention_over_padding_alone_leaves_only_the_output_bias(transform):
    theirs, batch = attention(), np.stack([X, 2 * X])
    found = transform(lambda module, real: module(batch, weights=real))(
        mf.to_flax(mf.from_flax(theirs)), REAL
    )
    expected = [theirs(batch[0], mask=REAL[0][None, None]), np.tile(theirs.out.bias[...], (5, 1))]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("filling", [1.0, np.nan])
def test_a_row_of_padding_alone_leaves_the_gradient_of_the_others(filling):
    layer = mf.from_flax(attention())
    module = mf.to_flax(mf.Transformer(mf.Residual(layer), layer.replace(causal=True)))

    def loss(x, real, module):
        return jnp.where(real[..., None], module(x, weights=real), 0).sum()

    found = nnx.grad(functools.partial(loss, np.stack([X, filling * X]), REAL))(module)
    expected = nnx.grad(functools.partial(loss, X[:3], REAL[0, :3]))(module)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_a_batchs_masses_are_checked_and_may_be_tiny():
    module, batch = mf.to_flax(mf.from_flax(attention())), np.stack([X, 2 * X])
    masses = np.arange(10.0).reshape(2, 5)
    expected = [module(mf.Measure(x, w)).points for x, w in zip(batch, masses, strict=True)]
    np.testing.assert_allclose(module(batch, weights=1e-60 * masses), expected, atol=1e-5)
    with pytest.raises(ValueError, match="not negative"):
        module(batch, weights=masses - 1)
