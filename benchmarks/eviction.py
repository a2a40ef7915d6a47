"""Run NVIDIA's kvpress on the prompts of the cache study, as a check on our reimplementations.

kvpress pins transformers, so give it an environment of its own. It does not support GPT-2.

    pip install kvpress && python -m benchmarks.eviction reports/cache/report.json
"""

import argparse
import contextlib
import json
import statistics
from pathlib import Path
from typing import Any

import kvpress
import torch
import transformers


def presses(tokens: int, factor: int) -> dict[str, Any]:
    """Return each method, set to keep one entry in `factor`."""
    removed, window = 1 - 1 / factor, min(64, tokens // factor // 2)
    return {
        "StreamingLLM": kvpress.StreamingLLMPress(removed),
        "SnapKV": kvpress.SnapKVPress(removed, window_size=window),
        "KVzip": kvpress.KVzipPress(removed),
    }


@torch.inference_mode()
def predictions(model: Any, prompt: dict[str, Any], press: Any = None) -> torch.Tensor:
    """Return the log-probabilities after each of the tokens that follow a prompt."""
    cache, (ids, following) = transformers.DynamicCache(), (prompt["ids"], prompt["following"])
    with contextlib.nullcontext() if press is None else press(model):
        model.model(input_ids=torch.tensor([ids]), past_key_values=cache)
    positions = len(ids) + torch.arange(len(following))[None]
    output = model(torch.tensor([following]), past_key_values=cache, position_ids=positions)
    return output.logits[0].log_softmax(-1)


def main() -> None:
    """Print each method's mean KL, for each model in the report that kvpress supports."""
    parser = argparse.ArgumentParser(description="Run kvpress on the cache study's prompts.")
    parser.add_argument("report", type=Path)
    parser.add_argument("--factor", type=int, default=8, help="keep one entry in this many")
    options = parser.parse_args()
    prompts = json.loads(options.report.read_bytes())["results"]["prompts"]
    for name in dict.fromkeys(prompt["model"] for prompt in prompts):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if not isinstance(model, kvpress.SUPPORTED_MODELS):
            print(f"{name}: kvpress does not support it")
            continue
        losses: dict[str, list[float]] = {}
        for prompt in (prompt for prompt in prompts if prompt["model"] == name):
            expected = predictions(model, prompt)
            for method, press in presses(prompt["tokens"], options.factor).items():
                kl = expected.exp() * (expected - predictions(model, prompt, press))
                losses.setdefault(method, []).append(kl.sum(-1).mean().item())
        for method, values in losses.items():
            print(f"{name}, {method}: mean KL {statistics.mean(values):.4f}")


if __name__ == "__main__":
    main()
