"""What quantizing its context costs one attention layer of MiniLM and of ViT.

`python -m benchmarks.quantization` needs the `hub` extra and scikit-learn, and takes a minute.
"""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_sample_image

import measureformer as mf
from measureformer import probes


def cases() -> Iterator[tuple[str, mf.Layer, mf.Measure]]:
    """Yield a middle attention layer, without its skip, and the tokens that reach it."""
    run = jax.jit(mf.Layer.__call__)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = mf.from_pretrained(name)
    ids = mf.tokenize(name, (files("measureformer.studies") / "alice.txt").read_text("utf-8")).ids
    ids = np.append(ids[:511], ids[-1])  # 512 tokens, the last still [SEP]
    yield "MiniLM, layer 3", model.body[3][0].layers[0], run(model.body[:3], model.embed(ids))

    model = mf.from_pretrained("google/vit-base-patch16-224")
    attention = mf.Transformer(*model.body[6][0].layers)
    for photo in ["china.jpg", "flower.jpg"]:
        picture = Image.fromarray(load_sample_image(photo))
        pixels = np.asarray(picture.resize((224, 224), Image.Resampling.BILINEAR)) / 127.5 - 1
        yield f"ViT, layer 6, {photo}", attention, run(model.body[:6], model.embed(pixels))


def main() -> None:
    """Print each method's error at an eighth of the tokens, and draw all sizes."""
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for ax, (title, layer, mu) in zip(figure.subplots(1, 3), cases(), strict=True):
        result = probes.compression(jax.random.key(0), layer, mu)
        result.plot(ax).set_title(title)
        print(title, {name: f"{e[2] / result.spread:.2f}" for name, e in result.errors.items()})
    folder = Path("reports/benchmarks")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "quantization.png")


if __name__ == "__main__":
    main()
