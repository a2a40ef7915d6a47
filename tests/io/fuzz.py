"""Feed damaged files to every reader, under a cap on memory and time (Linux).

    python tests/io/fuzz.py CASES [SEED]

Each input must give a result or one of the library's own errors. The others are printed, and kept
in the current folder. An input that runs out of time ends the process, and stays in `input`.
"""

import collections
import io
import json
import random
import resource
import shutil
import signal
import sys
import traceback
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

import measureformer as mf
from measureformer.io._pretrained import context_length, prepare_image, tokenize, whole_model

DATA = Path(__file__).resolve().parents[1] / "data"
PACKAGE = Path(mf.__file__).parent
SPARE_BYTES, SECONDS_PER_INPUT = 2**30, 10

POINTS = np.array([[0.5, -1.25], [1.5, 3.0], [-2.0, 1234.5]])
TABLES = [
    "x,y,weight\n0.5,-1.25,2\n1.5,3,1\n-2,1234.5,1\n",
    'Survey\r\nsite;x;y;Weight\r\n"a;b";0,5;1.234,5;3\r\nc;2,5;-0,75;1\r\nTotal;3;1233,75;4\r\n',
    "# x y weight\n1e-3 2 1\n3 4 0\n\n5 6 2 # last\n",
    "2\n0.5 1.5 2.5 -90\n1 2 3 -80\n",
    '""\t"0"\t"1"\n"1"\t0.5\t1.5\n"2"\t2.5\t3.5\n',
]
PIECES = [*b',;\t \n\r"#.-e09([{\0\xff', b"nan", b"1e999", b"1e-999", b"weight", b"9" * 20]
PIECES = [bytes([piece]) if isinstance(piece, int) else piece for piece in PIECES]
NUMBERS = [0, 1, -1, 2, 3, 2**31 - 1, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf")]
VALUES = [
    *NUMBERS,
    None,
    True,
    False,
    "",
    "x",
    "../x",
    "\0",
    "\ud800",
    [],
    {},
    [[]],
    [2**40, 2**40],
]


def damage(rng, data):
    """Overwrite, cut, insert or repeat bytes."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 2, 8, len(data)])
        repeats = rng.choice([2, 2, 2, 3, 3, 300, 100_000])
        patch = rng.choice(
            [
                b"",
                rng.randbytes(min(end - start, 8)),
                rng.choice(PIECES),
                rng.choice(PIECES) * repeats,
                data[start:end][:20] * repeats,
            ]
        )
        data = data[:start] + patch + data[end:]
    return data


def slots(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


def rewrite(rng, text):
    """Keep JSON well formed, but delete or replace some of its values."""
    root = json.loads(text)
    for _ in range(rng.choice([1, 1, 2])):
        if places := list(slots(root)):
            (node, key), (other, other_key) = rng.choices(places, k=2)
            if rng.random() < 0.2:
                del node[key]
            else:
                value = rng.choice([rng.choice(VALUES), rng.choice(NUMBERS), other[other_key]])
                node[key] = json.loads(json.dumps(value))
    return json.dumps(root).encode()


def spoil_json(rng, text):
    return rng.choice([damage, rewrite, rewrite, rewrite])(rng, text)


def spoil_header(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = spoil_json(rng, data[8:end])
    return len(header).to_bytes(8, "little") + header + data[end:]


def npy(rng):
    records = np.rec.fromarrays(np.abs(POINTS).T, names="x,weight")
    np.save(buffer := io.BytesIO(), rng.choice([POINTS, POINTS[:, 0].astype(">i2"), records]))
    sizes = tuple(rng.choices([0, -1, 1, 2, 3, 10**6, 2**62, 10**30], k=rng.randrange(4)))
    kind = rng.choice(["<f8", "<f2", "?", "V0", "U0", "c8", "M8[s]", "O", [("x", "f4", (2**20,))]])
    header = {"descr": kind, "fortran_order": rng.random() < 0.5, "shape": sizes}
    np.lib.format.write_array_header_1_0(forged := io.BytesIO(), header)
    whole = buffer.getvalue()
    return rng.choice([whole, damage(rng, whole), forged.getvalue() + rng.randbytes(64)])


def table(rng, folder):
    encoding = rng.choice(["utf-8", "utf-8", "utf-8", "utf-16"])
    (folder / "file").write_bytes(damage(rng, rng.choice(TABLES).encode(encoding)))
    choices = {
        "columns": [["x"], [0, -1]],
        "weights": [False, 0, "y"],
        "delimiter": [",", ";", " ", "#", "."],
        "decimal": [".", ","],
        "header": [True, False],
    }
    options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.15}
    return lambda: check_measure(mf.read(folder / "file", **options))


def arrays(rng, folder):
    method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name in rng.sample(["points", "weights", "x", "arr_0"], rng.randrange(1, 4)):
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), npy(rng), method)
    whole = buffer.getvalue()
    (folder / "file").write_bytes(rng.choice([npy(rng), whole, damage(rng, whole)]))
    return lambda: check_measure(mf.read(folder / "file"))


def checkpoint(rng, folder):
    original = rng.choice(sorted(DATA.glob("checkpoint-*.safetensors")))
    if rng.random() < 0.3:
        content = rng.choice([damage, spoil_header])(rng, original.read_bytes())
    else:
        with safetensors.safe_open(original, "numpy") as file:
            structure = spoil_json(rng, file.metadata()["measureformer.structure"].encode())
        # With no checksum, the damage reaches the constructors.
        metadata = {"measureformer.format": "1"}
        metadata["measureformer.structure"] = structure.decode(errors="replace")
        content = safetensors.numpy.save(safetensors.numpy.load_file(original), metadata)
    (folder / "file").write_bytes(content)
    return lambda: hash(jax.tree.structure(mf.load(folder / "file")))


MODELS = sorted(path.parent.name for path in (DATA / "pretrained").glob("*/config.json"))


def pretrained(rng, folder):
    original = DATA / "pretrained" / rng.choice(MODELS)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    file = rng.choice(sorted(folder.rglob("*.*")) + 2 * [folder / "config.json"])
    spoil = spoil_json if file.suffix == ".json" else rng.choice([damage, spoil_header])
    file.write_bytes(spoil(rng, file.read_bytes()))

    def read():
        whole_model(folder)
        mf.from_pretrained(folder)
        if original.name.startswith(("vit", "dino")):
            prepare_image(folder, np.zeros((5, 7, 3), np.uint8))
        else:
            context_length(folder)
            if (original / "tokenizer.json").exists():
                tokenize(folder, "Alice was très tired.", pair="So very.").pieces()

    return read


def report(rng, folder):
    stored = json.loads((DATA / "report-1.json").read_text()) | {"results": {"n": [1, 2]}}
    (folder / "report.json").write_bytes(spoil_json(rng, json.dumps(stored).encode()))

    def read():
        loaded = mf.Report.load(folder)
        assert repr(loaded) and loaded.to_json() and loaded.to_html()

    return read


def check_measure(mu):
    assert np.isfinite(mu.points).all()
    assert abs(np.exp(np.asarray(mu.log_weights, float)).sum() - 1) < 1e-3


def is_clear(error):
    """Whether the library raised it on purpose, and in a few sentences."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(PACKAGE) and frame.line.startswith("raise")
    message = str(error)
    is_sentence = message.endswith(".") and len(message) < 1000
    starved = isinstance(error.__cause__, MemoryError)
    return isinstance(error, ValueError | OSError) and ours and is_sentence and not starved


def cap_memory():
    mf.Measure(POINTS)  # Starts the backend, whose threads reserve address space.
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + SPARE_BYTES, size + SPARE_BYTES))


def main(cases, seed=0):
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("error", RuntimeWarning)
    cap_memory()
    counts, folder = collections.defaultdict(collections.Counter), Path("input")
    for case in range(cases):
        for make in table, arrays, checkpoint, pretrained, report:
            name = f"{make.__name__}-{seed}-{case}"
            folder.mkdir()
            read = make(random.Random(name), folder)
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_INPUT)
            try:
                read()
                outcome = "read"
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # A panic in a Rust library is no Exception.
                outcome = "refused" if is_clear(error) else "failed"
                if outcome == "failed":
                    print(name, ascii(error)[:400], file=sys.stderr)
                    shutil.copytree(folder, name)
            signal.setitimer(signal.ITIMER_PROF, 0)
            shutil.rmtree(folder)
            counts[make.__name__][outcome] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
