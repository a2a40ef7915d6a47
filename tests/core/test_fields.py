"""Which fields of a user's layer are weights, and which are configuration."""

import enum
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal, NewType

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf

Sizes = Sequence[int]
Count = NewType("Count", int)
Mode = enum.Enum("Mode", "FAST SLOW")


def layer_with(annotation, value):
    body = {"__annotations__": {"weight": jax.Array, "option": annotation}, "__module__": __name__}
    return type("Mine", (mf.Layer,), body)(jnp.ones(2), value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Sequence[int], [1, 2]),
        (Sequence[int] | None, (1, 2)),
        (list[int], [1, 2]),
        (list[tuple[int, str]], [(1, "a")]),
        (Mapping[str, int], {"a": 1}),
        (dict[str, list[bool]], {"a": [True]}),
        (frozenset[int], frozenset([1])),
        (typing.Optional[typing.Tuple[int, ...]], (1, 2)),  # noqa: UP006, UP045
        (typing.Union[int, str], 1),  # noqa: UP007
        (Annotated[int, "heads"], 4),
        (typing.Final[int], 4),
        (Sequence[Literal["a", "b"]], ["a"]),
        (Count, 3),
        (np.int32, 3),
        (Mode, Mode.FAST),
        ("Sizes", [1, 2]),
        ("Optional[Sequence[int]]", [1, 2]),
        (list["Count"], [1, 2]),
    ],
    ids=str,
)
def test_configuration_is_static_however_it_is_spelled(annotation, value):
    layer = layer_with(annotation, value)
    assert len(jax.tree.leaves(layer)) == 1
    for copy in jax.jit(lambda x: x)(layer), layer.replace(weight=jnp.zeros(2)):
        assert copy.option == value and type(copy.option) is type(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Sequence[float], [1.0]),
        (list[jax.Array], [np.ones(2)]),
        (dict[str, jax.Array], {"a": np.ones(2)}),
        (jax.typing.ArrayLike, 1.0),
        (list[Callable], [mf.Linear(np.eye(2))]),
        (tuple, (1.0,)),
        ("DefinedLater | None", mf.Linear(np.eye(2))),
    ],
    ids=str,
)
def test_weights_stay_leaves(annotation, value):
    assert len(jax.tree.leaves(layer_with(annotation, value))) == 2


def test_a_list_compiles_once_and_again_when_it_changes():
    chex.clear_trace_counter()
    total = jax.jit(chex.assert_max_traces(lambda layer: sum(layer.option), n=2))
    layer = layer_with(list[int], [1, 2])
    assert total(layer) == total(layer.replace(option=[1, 2])) == 3
    layer.option.append(4)
    assert total(layer) == 7


def test_what_cannot_be_static_is_refused_by_name():
    with pytest.raises(TypeError, match=r"Mine\.option .* mf\.static"):
        layer_with("UnknownAlias", [1, 2])
    with pytest.raises(TypeError, match=r"Mine\.option makes it static"):
        jax.tree.leaves(layer_with(Sequence[int], np.arange(3)))


@pytest.mark.parametrize("sizes", [[1, 2], [jnp.array(1), jnp.array(2)]], ids=["ints", "arrays"])
def test_a_list_of_integers_comes_back_from_a_checkpoint(sizes, tmp_path):
    class Sized(mf.Layer, tag="tests.sized"):
        weight: jax.Array
        sizes: list[int]

    mf.save(tmp_path / "layer.safetensors", Sized(jnp.ones(2), sizes))
    loaded = mf.load(tmp_path / "layer.safetensors")
    assert loaded.sizes == [1, 2] and len(jax.tree.leaves(loaded)) == 1
