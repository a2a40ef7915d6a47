import dataclasses
import json
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import measureformer as mf
from measureformer._base import TAGS

DATA = Path(__file__).parents[1] / "data"
FORMAT, STRUCTURE = "measureformer.format", "measureformer.structure"


def every_layer(dtype="float32"):
    """Models and a measure that between them hold every built-in class."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return jax.device_put((rng.normal(size=shape) / 2).astype(jnp.dtype(dtype)))

    def attention(groups, **options):
        key, value = (mf.Linear(draw(4, groups, 2), draw(groups, 2)) for _ in range(2))
        query, out = mf.Linear(draw(4, 2, 2)), mf.Linear(draw(2, 2, 4), draw(4))
        return mf.Attention(query=query, key=key, value=value, out=out, **options)

    up, gate, down = mf.Linear(draw(4, 6)), mf.Linear(draw(4, 6)), mf.Linear(draw(6, 4), draw(4))
    rotary = attention(1, causal=True, encoding=mf.Rotary(500.0), backend="dense")
    relative = attention(2, window=3, scale=0.3, encoding=mf.RelativeBias(draw(2, 1, 5), scale=2.0))
    body = mf.Transformer(
        mf.Residual(mf.Norm(draw(4), eps=1e-3, rms=True), rotary),
        mf.Sum(mf.Cross(relative), mf.MLP(up, down, "silu", gate)),
    )
    embed = mf.Embedding(draw(7, 4), draw(5, 4), draw(4), mf.Norm(draw(4), draw(4)))
    patches = mf.PatchEmbedding(mf.Linear(draw(2, 2, 1, 4)), draw(4), draw(3, 4))
    return {
        "text": mf.TokenModel(embed, body, mf.TiedHead()),
        "image": mf.TokenModel(patches, mf.Transformer(attention(2)), mf.MLP(up, down, "gelu")),
        "measure": mf.Measure(draw(3, 2), [1, 0, 2], positions=[2, 0, 1]),
        "pool": mf.Sum(mf.Pool(), mf.Transformer(mf.Pool("last"), mf.Linear(draw(4, 4)))),
        "stable": mf.Transformer(
            mf.stable.Capped(mf.stable.GaussianAttention(draw(4, 2, 3), draw(2), draw(2)), 1.5),
            mf.stable.Centre(draw()),
            mf.stable.Potentials(draw(5, 4), draw(5, 12), draw(12), temperature=0.3),
            mf.stable.MaxMin(2, 3, 2, temperature=0.2),
        ),
    }


class Custom(mf.Layer, tag="test-custom"):
    inner: mf.Layer
    strength: float
    extras: dict
    shape: tuple = mf.static((1, "a"))
    activation: Callable = jnp.tanh

    def __post_init__(self):
        object.__setattr__(self, "strength", 2 * self.strength)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), file.metadata()


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "float64"])
def test_every_built_in_class_comes_back_bit_for_bit(path, precision):
    structures = ""
    with jax.enable_x64(precision == "float64"):
        for model in every_layer(precision).values():
            mf.save(path, model)
            assert jax.tree.leaves(mf.load(path))[0].dtype == precision
            assert_identical(mf.load(path), model)
            structures += contents(path)[1][STRUCTURE]
    built_in = [tag for tag, cls in TAGS.items() if cls.__module__.startswith("measureformer.core")]
    assert [tag for tag in built_in if f'"type":"{tag}"' not in structures] == []


def test_a_stack_of_measures_comes_back_and_a_ragged_one_is_refused(path):
    stack = mf.stack([mf.Measure([0.0, 1.0], [1, 2]), mf.Measure([3.0])])
    mf.save(path, stack)
    assert_identical(mf.load(path), stack)
    with pytest.raises(ValueError, match="not those of a stack"):
        mf.save(path, stack.replace(points=np.zeros((3, 2, 1), np.float32)))


def test_views_and_special_values_survive(path):
    weight = np.array([[np.nan, -0.0, 1e-42], [np.inf, 1, 2]], np.float32).T
    model = mf.Linear(np.zeros((3, 2))).replace(weight=weight)
    mf.save(path, model)
    assert_identical(mf.load(path), model)


def test_a_tagged_subclass_comes_back_without_its_constructor(path):
    extras = {"list": [jnp.float32(3), None], "empty": jnp.zeros((0, 2)), "ids": jnp.arange(2)}
    model = Custom(mf.Linear([[1.0]]), 0.1, extras)
    mf.save(path, model)
    assert_identical(mf.load(path), model)
    assert mf.load(path).strength == 0.2


def test_a_field_added_later_takes_its_default(path):
    def release(number):
        class Growing(mf.Layer, tag="test-growing"):
            if number != 0:
                size: int
            if number == 2:
                mode: str = "old"
                notes: list = dataclasses.field(default_factory=list)
            if number == 3:
                required: int

        return Growing

    mf.save(path, release(1)(size=3))
    release(2)
    assert vars(mf.load(path)) == {"size": 3, "mode": "old", "notes": []}
    release(3)
    with pytest.raises(ValueError, match="lacks the field 'required'"):
        mf.load(path)
    release(0)
    with pytest.raises(ValueError, match=r"field 'size' that Growing lacks\. Upgrade"):
        mf.load(path)


def test_float64_is_rounded_only_on_request(path):
    with jax.enable_x64(True):
        model = mf.Linear([[0.1]])
    mf.save(path, model)
    with pytest.raises(ValueError, match="enable_x64"):
        mf.load(path)
    assert mf.load(path, dtype="float32").weight.item() == np.float32(0.1)
    with jax.enable_x64(True):
        assert mf.load(path).weight.item() == 0.1


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path):
    class Untagged(mf.Linear):
        pass

    old = mf.Linear([[1.0]], [2.0])
    mf.save(path, old)
    for model, message in [
        (mf.Residual(old, Untagged([[1.0]])), r"model.layers.1.*class Untagged\(..., tag="),
        (Custom(old, 1.0, {}, activation=jnp.sin), "model.activation"),
        (old.replace(bias=jnp.ones(3)), "not a valid Linear"),
        ({"weight": 1.0}, "takes a layer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mf.save(path, model)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: mf.save(path, model))(old)
    assert_identical(mf.load(path), old)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4"])
def test_a_type_that_would_not_load_is_refused_and_the_old_file_stays(path, kind):
    layer = mf.Linear(jnp.ones((2, 3)))
    mf.save(path, layer)
    with pytest.raises(ValueError, match=f"'model.weight' is of type {kind}"):
        mf.save(path, jax.tree.map(lambda leaf: np.asarray(leaf).astype(kind), layer))
    np.testing.assert_array_equal(mf.load(path).weight, layer.weight)


def test_a_type_without_infinities_does_not_overflow_to_nan(path):
    mf.save(path, mf.Linear([[1e4]]))
    with pytest.raises(ValueError, match="too large for float8_e4m3fn"):
        mf.load(path, dtype="float8_e4m3fn")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file size limits")
def test_a_kill_while_saving_leaves_the_old_file_whole(path):
    old = mf.Linear([[1.0]])
    mf.save(path, old)
    # The kernel ends the process in the middle of its write, when the file reaches 64 KiB.
    script = """
import resource, signal, sys, numpy, measureformer as mf
model, save = mf.Linear(numpy.ones((512, 512))), mf.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
save(sys.argv[1], model)
"""
    child = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True)
    assert child.returncode == -signal.SIGXFSZ, child.stderr
    assert [file.stat().st_size for file in path.parent.iterdir() if file != path] == [2**16]
    assert_identical(mf.load(path), old)


def test_a_full_disk_or_a_folder_in_the_way_keeps_what_was_there(path, full_disk):
    old, new = mf.Linear([[1.0]]), mf.Linear(np.ones((64, 64)))
    mf.save(path, old)
    with pytest.raises(OSError, match="Nothing was replaced"), full_disk(1000):
        mf.save(path, new)
    with pytest.raises(OSError, match="not a regular file"):
        mf.save(path.parent, new)
    assert list(path.parent.iterdir()) == [path]
    assert_identical(mf.load(path), old)


def test_damage_to_an_option_is_noticed(path):
    mf.save(path, mf.Norm(np.ones(2), eps=0.25))
    path.write_bytes(path.read_bytes().replace(b"0.25", b"0.35"))
    with pytest.raises(ValueError, match="structure fails its checksum"):
        mf.load(path)


def test_a_narrow_dtype_neither_overflows_nor_narrows_the_masses(path):
    mf.save(path, mf.Linear([[1e6]]))
    with pytest.raises(ValueError, match="too large for float16"):
        mf.load(path, dtype="float16")
    mf.save(path, mf.Measure([0.0, 1.0], [1, 2]))
    mu = mf.load(path, dtype="float16")
    assert (mu.points.dtype, mu.log_weights.dtype) == ("float16", "float32")
    np.testing.assert_allclose(mu.weights, [1 / 3, 2 / 3], rtol=1e-6)


GOOD = (DATA / "checkpoint-1-image.safetensors").read_bytes()
BAD_FILES = {
    "empty": (b"", "empty or truncated"),
    "cut in the header": (GOOD[:100], "truncated"),
    "cut in the weights": (GOOD[:-1], "truncated"),
    "one bit flipped": (GOOD[:-1] + bytes([GOOD[-1] ^ 1]), "fails its checksum"),
    "pickle": (pickle.dumps({"weight": [1.0] * 9}), "not a measureformer checkpoint"),
    "other safetensors": (safetensors.numpy.save({"w": np.ones(2)}), "from_pretrained"),
    "newer": (GOOD.replace(b'format":"1"', b'format":"2"'), "format '2'.*Upgrade"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_a_clear_error(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        mf.load(path)


def test_a_folder_and_a_missing_file(path):
    with pytest.raises(ValueError, match="from_pretrained"):
        mf.load(path.parent)
    with pytest.raises(FileNotFoundError):
        mf.load(path)


BAD_STRUCTURES = {
    "not JSON": (lambda text: text[:-1], "not readable JSON"),
    "deep JSON": (lambda _: "[" * 100_000, "not readable JSON"),
    "deep model": (lambda _: '{"tuple":[' * 250 + "]}" * 250, "nested past the limit"),
    "huge": (lambda text: text + " " * 2**23, "past the limit"),
    "no model": (lambda _: "3", "describes no model"),
    "unknown tag": (lambda text: text.replace('"mlp"', '"os.system"'), "no class has the tag"),
    "wrong type": (lambda text: text.replace('"causal":false', '"causal":"no"'), "its causal"),
    "wrong value": (lambda text: text.replace('"gelu"', '"sine"'), "Unknown activation"),
    "missing array": (lambda text: text.replace("head.up.weight", "w"), "'w' is missing"),
    "spare array": (lambda _: '{"type":"tied-head","fields":{}}', "no place for the array"),
    "wrong shape": (
        lambda text: (
            text.replace('"key":', '"_":').replace('"out":', '"key":').replace('"_":', '"out":')
        ),
        r"model.body.layers.0' is not a valid Attention",
    ),
}


@pytest.mark.parametrize(("edit", "message"), BAD_STRUCTURES.values(), ids=BAD_STRUCTURES)
def test_a_bad_structure_gets_a_clear_error(path, edit, message):
    arrays, metadata = contents(DATA / "checkpoint-1-image.safetensors")
    safetensors.numpy.save_file(arrays, path, metadata | {STRUCTURE: edit(metadata[STRUCTURE])})
    with pytest.raises(ValueError, match=message):
        mf.load(path)


def slots(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def load_or_clear_error(path):
    try:
        model = mf.load(path)
    except ValueError as error:
        assert str(error).startswith(f"Cannot load {path}: ")
        return None
    hash(jax.tree.structure(model))
    return model


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(sorted(TAGS)),
    lambda junk: (
        st.lists(junk, max_size=2)
        | st.dictionaries(st.sampled_from(["tuple", "list", "dict", "type", "fields"]), junk)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(place=st.integers(0, 10**6), source=st.integers(0, 10**6), junk=JUNK, how=st.integers(0, 2))
def test_any_structure_gives_a_model_or_a_clear_error(path, place, source, junk, how):
    arrays, metadata = contents(DATA / "checkpoint-1-text.safetensors")
    structure = json.loads(metadata[STRUCTURE])
    places = list(slots(structure))
    (node, key), (other, other_key) = (places[i % len(places)] for i in (place, source))
    if how == 0:
        del node[key]
    else:
        node[key] = junk if how == 1 else json.loads(json.dumps(other[other_key]))
    safetensors.numpy.save_file(arrays, path, metadata | {STRUCTURE: json.dumps(structure)})
    load_or_clear_error(path)


@settings(max_examples=150)
@given(start=st.integers(0, len(GOOD)), patch=st.binary(min_size=1, max_size=3))
def test_any_damage_gives_the_same_weights_or_a_clear_error(path, start, patch):
    path.write_bytes(GOOD[:start] + patch + GOOD[start + len(patch) :])
    if (model := load_or_clear_error(path)) is not None:
        original = mf.load(DATA / "checkpoint-1-image.safetensors")
        assert_identical(jax.tree.leaves(model), jax.tree.leaves(original))
