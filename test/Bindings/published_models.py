# REQUIRES: large
# RUN: %pytest %s
from unittest import mock

import pytest
import torch
import transformers as hf

from attnc.transformers import _attention

PROMPTS = [
    "The capital of France is",
    "Attention lets every token look at the tokens before it, so that a language model can",
    "Hi",
]


def our_calls(function):
    """The profiler would miss short calls, which bypass the dispatcher."""
    with mock.patch.object(_attention, "attend_to", wraps=_attention.attend_to) as spy:
        function()
    return spy.call_count


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_same_greedy_tokens(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="attnc", dtype=torch.float32
    )
    batches = [tokenizer(p, return_tensors="pt", padding=True) for p in (PROMPTS[1], PROMPTS)]

    def generate(batch, count=24, **options):
        return model.generate(**batch, max_new_tokens=count, do_sample=False, **options).tolist()

    assert our_calls(lambda: generate(batches[0], 1)) == model.config.num_hidden_layers
    ours = [generate(batch) for batch in batches]
    assert generate(batches[1], cache_implementation="static") == ours[1]
    model.set_attn_implementation("sdpa")
    assert our_calls(lambda: generate(batches[0], 1)) == 0
    assert [generate(batch) for batch in batches] == ours
