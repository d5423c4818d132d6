"""Tokens a second of Hugging Face models, with attnc's attention and with PyTorch's.

One model serves both, and they take turns. Their greedy tokens must agree. Prints Markdown.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import attnc.transformers  # noqa: F401
from bench.tables import markdown

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CONTENDERS = ["attnc", "sdpa"]
#: The lengths of the prompts in each batch. Shorter ones are padded on the left.
BATCHES = [[32], [896], [256, 192, 128, 64]]
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"


class Generation:
    """One contender's greedy decoding, a step at a time."""

    def __init__(self, model: Any, contender: str, prompts: Any) -> None:
        self._model, self._contender, self._cache = model, contender, None
        self.tokens, self._mask = prompts["input_ids"], prompts["attention_mask"]

    def step(self) -> float:
        self._model.set_attn_implementation(self._contender)
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -self.tokens.shape[1] :]
        begin = time.perf_counter()
        result = self._model(
            self.tokens,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            logits_to_keep=1,
        )
        seconds = time.perf_counter() - begin
        self._cache, self.tokens = result.cache, result.logits.argmax(-1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return seconds


def take_turns(runs: list[Generation], turn: int) -> list[float]:
    """Each goes first every other time."""
    seconds = {run: run.step() for run in runs[:: -1 if turn % 2 else 1]}
    if not torch.equal(*[run.tokens for run in runs]):
        raise SystemExit("error: the contenders chose different tokens")
    return [seconds[run] for run in runs]


def summarize(turns: list[list[float]], tokens: int) -> list[str]:
    """The ratio is taken within each turn, so that a slow spell of the machine cancels."""
    rates = [tokens / statistics.median(seconds) for seconds in zip(*turns, strict=True)]
    ratio = statistics.median(theirs / ours for ours, theirs in turns)
    return [*(f"{rate:.{0 if rate >= 100 else 1}f}" for rate in rates), f"{ratio:.2f}"]


def measure(model: Any, prompts: Any, options: argparse.Namespace) -> list[str]:
    runs = [Generation(model, contender, prompts) for contender in CONTENDERS]
    # The first prefill and the first step load their kernels, and are not counted.
    take_turns(runs, 0)
    decode = [take_turns(runs, turn) for turn in range(options.steps + 1)][1:]
    prefill = [
        take_turns([Generation(model, contender, prompts) for contender in CONTENDERS], turn)
        for turn in range(options.rounds)
    ]
    mask = prompts["attention_mask"]
    return summarize(prefill, int(mask.sum())) + summarize(decode, len(mask))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench models", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the hub, or folders")
    parser.add_argument(
        "--prompts",
        type=lambda text: [positive(part) for part in text.split("+")],
        action="append",
        help="the lengths of one batch, such as 256+64; may repeat",
    )
    parser.add_argument("--rounds", type=positive, default=5, help="timed prefills")
    parser.add_argument("--steps", type=positive, default=40, help="timed steps of decoding")
    options = parser.parse_args()

    rows = []
    for name in options.models:
        print(name, file=sys.stderr, flush=True)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except OSError as error:
            raise SystemExit(f"error: cannot load {name}: {error}") from error
        tokenizer.pad_token = tokenizer.eos_token
        text = tokenizer(" ".join(TEXT.read_text().split()), truncation=True)["input_ids"]
        for lengths in options.prompts or BATCHES:
            if max(lengths) + options.steps + 1 > len(text):
                raise SystemExit(f"error: prompt and steps exceed {name}'s {len(text)} tokens")
            prompts = tokenizer.pad({"input_ids": [text[:n] for n in lengths]}, return_tensors="pt")
            with torch.inference_mode():
                figures = measure(model, prompts, options)
            rows.append([name.split("/")[-1], "+".join(map(str, lengths)), *figures])

    print(f"\n### Models in f32, {torch.get_num_threads()} threads: tokens a second\n")
    columns = [
        f"{phase} {who}" for phase in ("prefill", "decode") for who in [*CONTENDERS, "ratio"]
    ]
    print(markdown(["model", "prompts", *columns], rows))


if __name__ == "__main__":
    main()
