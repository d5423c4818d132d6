# The example answers as ONNX Runtime does, with a whole language model of 4-bit weights.
# REQUIRES: large, python-package
# RUN: %preload PYTHONPATH=%{build}/python:%root/tools:%root/examples:%S/Inputs %pytest %s

import itertools
import sys

import generate_onnx
from huggingface_hub import hf_hub_download
from models import tool
from tokenizers import Tokenizer

from bench.generate import REPOSITORY, build_model, generate, peer

TOKENS = 48


def test_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))
    model, weights = build_model(tmp_path), tmp_path / "weights.safetensors"
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    stop = tokenizer.token_to_id("<|im_end|>")
    for question in ["Why is the sky blue?", "What is the capital of France?"]:
        prompt = tokenizer.encode(generate_onnx.CHAT.format(question)).ids
        tokens = generate(peer(model, len(prompt) + TOKENS), prompt, TOKENS)
        expected = tokenizer.decode(list(itertools.takewhile(lambda x: x != stop, tokens)))
        flags = [f"--model={model}", f"--weights={weights}", f"--tokens={TOKENS}"]
        assert tool(sys.executable, generate_onnx.__file__, question, *flags) == expected + "\n"
    assert "Paris" in expected
    # The embedding and the head share their matrix.
    assert weights.stat().st_size < 1.1 * model.with_suffix(".onnx.data").stat().st_size
