# The example answers as ONNX Runtime does, with a whole language model of 4-bit weights.
# REQUIRES: large, python-package
# RUN: %preload PYTHONPATH=%{build}/python:%root/tools:%root/examples:%S/Inputs %pytest %s

import itertools
import sys

import generate_onnx
import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from models import tool
from tokenizers import Tokenizer

import attnc
from bench.generate import REPOSITORY, build_model, generate, ours, peer

TOKENS = 48
QUESTIONS = [
    "Why is the sky blue?",
    "Explain gravity to a child.",
    "What is the capital of France?",
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """As it is built, with activations that may be rounded to 8 bits, and without that leave."""
    rounding = build_model(tmp_path_factory.mktemp("model"))
    model = onnx.load(rounding, load_external_data=False)
    for attribute in (x for node in model.graph.node for x in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    onnx.save(model, rounding.with_name("exact.onnx"))
    return rounding, rounding.with_name("exact.onnx")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))


def test_the_same_tokens(models, tokenizer, tmp_path):
    (built, exact), weights = models, tmp_path / "weights.safetensors"
    stop = tokenizer.token_to_id("<|im_end|>")
    for question in QUESTIONS:
        prompt = tokenizer.encode(generate_onnx.CHAT.format(question)).ids
        tokens = generate(peer(exact, len(prompt) + TOKENS), prompt, TOKENS)
        expected = tokenizer.decode(list(itertools.takewhile(lambda x: x != stop, tokens)))
        flags = [f"--model={exact}", f"--weights={weights}", f"--tokens={TOKENS}"]
        assert tool(sys.executable, generate_onnx.__file__, question, *flags) == expected + "\n"
    assert "Paris" in expected
    # The embedding and the head share their matrix.
    assert weights.stat().st_size < 1.1 * built.with_suffix(".onnx.data").stat().st_size


def test_rounded_activations_are_as_accurate(models, tokenizer, tmp_path):
    """A last bit decides how they round, so near ties fall either way, also between two ways of
    calling ONNX Runtime. All three therefore follow the exact model's tokens."""
    prompt = tokenizer.encode(generate_onnx.CHAT.format(QUESTIONS[0])).ids
    kernel, capacity = attnc.compile(models[0], weights=tmp_path / "weights"), len(prompt) + TOKENS
    steps = [ours(kernel, capacity), *(peer(model, capacity) for model in models)]
    new, past, errors = prompt, 0, np.zeros(2)
    for _ in range(TOKENS):
        *rounded, exact = (step(new, past) for step in steps)
        errors += [np.linalg.norm(logits - exact) / np.linalg.norm(exact) for logits in rounded]
        new, past = [int(exact.argmax())], past + len(new)
    print("mean errors, ours and theirs:", errors / TOKENS)
    assert errors[0] < 1.5 * errors[1]
