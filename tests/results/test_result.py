import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Result


@dataclasses.dataclass(frozen=True)
class Found(Result):
    value: object
    notes: object = None
    model: object = dataclasses.field(default="large", repr=False, metadata={"json": False})


def test_a_result_prints_its_numbers_and_not_their_containers():
    found = Found(jnp.float32(1 / 3), {"ok": np.True_, "range": np.array([1.0, np.inf])})
    assert repr(found) == "Found(value=0.333333, notes={'ok': True, 'range': [1.0, inf]})"
    assert found.to_dict()["notes"] == {"ok": True, "range": [1.0, "inf"]}
    assert "model" not in found.to_dict()


def test_a_large_result_prints_briefly():
    found = Found(np.zeros((1000, 3), np.float32), list(range(1000)))
    assert repr(found) == (
        "Found(value=float32[1000, 3], notes=[0, 1, 2, 3, 4, 5, 6, 7, ... 992 more])"
    )
    assert repr(Found("a" * 50, "b" * 50)).splitlines()[1] == f"  value='{'a' * 50}',"


def test_a_traced_result_prints_its_shapes():
    seen = []
    jax.eval_shape(lambda x: seen.append(repr(Found(x))), np.zeros(2, np.float32))
    assert seen == ["Found(value=float32[2], notes=None)"]


def test_a_notebook_gets_a_table_in_which_text_stays_text():
    page = Found("<script>")._repr_html_()
    assert "<th>value</th>" in page and "&lt;script&gt;" in page
    assert "<script>" not in page and "large" not in page
