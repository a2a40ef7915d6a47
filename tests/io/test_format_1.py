"""Every later release must pass these tests on the same files: add files, never remake one."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors

import measureformer as mf
from measureformer._base import TAGS

DATA = Path(__file__).parents[1] / "data"
FILES = sorted(DATA.glob("checkpoint-1-*.safetensors"))
RECORDED = {
    name: record
    for path in sorted(DATA.glob("checkpoint-1*.json"))
    for name, record in json.loads(path.read_text()).items()
}
SPEAKER = mf.load(DATA / "checkpoint-1-speaker.safetensors")  # which made the stored cache


def on_cloud(layer, x):
    return layer(mf.Measure(x)).points


def two_steps(reasoner, tokens):
    slots = np.array([1, 3, 4])
    latent = reasoner.embed(tokens[slots, -1])
    return reasoner.step(tokens, slots, reasoner.step(tokens, slots, latent)[0])[1]


USES = {
    "text": lambda model, ids: model(ids),
    "image": lambda model, pixels: model(pixels),
    "options": lambda layer, x: (
        layer(mf.Measure(x, positions=[[0, 5, 1], [1, 0, 0], [2, 2, 1]])).points
    ),
    "measure": lambda mu, x: mu.weights @ (mu.points * x[None] + mu.positions),
    "gaussian": lambda law, x: law.cov @ x + law.mean,
    "ensemble": lambda data, x: x * data.risk(),
    "actions": lambda actions, x: on_cloud(actions.model(), x),
    "pool": lambda layer, x: layer(mf.Measure(x, [1, 2, 5], positions=[1, 2, 0])).points,
    "pair": lambda model, x: model(x[0], types=x[1]),
    "resampled": lambda model, pixels: model(pixels),
    "stable": lambda model, x: model(mf.Measure(x, [1, 2, 5], positions=[1, 2, 0])).points,
    "flow": on_cloud,
    "reasoner": two_steps,
    "cache": lambda cache, ids: mf.decoding.logits(SPEAKER, ids, cache=cache),
    "speaker": lambda model, ids: model(ids)[-1, np.array(model.end_ids)],
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_file_gives_its_recorded_output(name):
    model = mf.load(DATA / f"checkpoint-1-{name}.safetensors")
    output = jax.jit(USES[name])(model, np.array(RECORDED[name]["input"]))
    np.testing.assert_allclose(output, RECORDED[name]["output"], rtol=1e-4, atol=1e-5)


def test_every_built_in_tag_is_in_a_file():
    assert {path.stem.removeprefix("checkpoint-1-") for path in FILES} == set(RECORDED)
    structures = ""
    for path in FILES:
        with safetensors.safe_open(path, "numpy") as file:
            structures += file.metadata()["measureformer.structure"]
    for name in mf.__all__:
        getattr(mf, name)
    built_in = [tag for tag, cls in TAGS.items() if cls.__module__.startswith("measureformer.")]
    assert [tag for tag in built_in if f'"type":"{tag}"' not in structures] == []


def test_the_files_open_in_a_process_that_imported_only_the_package():
    script = "import sys, measureformer as mf; print(len(list(map(mf.load, sys.argv[1:]))))"
    printed = subprocess.check_output([sys.executable, "-c", script, *FILES], text=True)
    assert int(printed) == len(USES)
