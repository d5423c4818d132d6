"""Generates text with a quantised ONNX language model, as it is published.

Needs attnc and `pip install huggingface_hub tokenizers`. Downloads the model. The first run
compiles it, and later ones find the kernel in attnc's cache and map its weights.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import attnc

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def generate(decoder: attnc.Decoder, prompt: list[int]) -> Iterator[int]:
    """The likeliest token, again and again, until the caches are full."""
    new = prompt
    while (total := decoder.length + len(new)) <= decoder.capacity:
        # Exporters differ in which of these a model takes.
        offered: dict[str, Any] = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(decoder.length, total)[None],
            "use_cache_branch": np.array([decoder.length > 0]),
        }
        logits = decoder(**{given.name: offered[given.name] for given in decoder.inputs})
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--repository", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--model", default="onnx/model_q4.onnx", help="on disk or in the repository"
    )
    parser.add_argument("--template", default=CHAT, help="the prompt, with {} for the question")
    parser.add_argument("--stop", default="<|im_end|>", help="the token that ends an answer")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--weights", default="generate_onnx.safetensors", help="where to put them")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be positive")

    model = options.model
    if not Path(model).is_file():
        model = hf_hub_download(options.repository, model)
    tokenizer = Tokenizer.from_file(hf_hub_download(options.repository, "tokenizer.json"))
    prompt = tokenizer.encode(options.template.format(options.question)).ids
    kernel = attnc.compile(model, weights=options.weights, require_fusion=True)
    decoder = attnc.Decoder(kernel, capacity=len(prompt) + options.tokens - 1)

    answer, begin = [], time.perf_counter()
    for token in generate(decoder, prompt):
        if token == tokenizer.token_to_id(options.stop):
            break
        answer.append(token)
    seconds = time.perf_counter() - begin
    print(tokenizer.decode(answer))
    print(f"{len(answer)} tokens in {seconds:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
