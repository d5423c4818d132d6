# transformers' recurrent layers on our kernels, against the same model in eager PyTorch.
# REQUIRES: torch
# RUN: %pytest %s
import copy
import functools

import pytest
import torch
import transformers as hf

from attnc.transformers import use_recurrent_kernels

TOKENS = torch.randint(3, 50, (2, 70), generator=torch.Generator().manual_seed(0))
COMMON = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "intermediate_size": 32}
HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
FAMILIES = {
    "qwen3_next": HYBRID
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "mlp_only_layers": [0, 1]},
    "kimi_linear": HYBRID
    | {"linear_num_heads": 2, "linear_head_dim": 16, "mlp_layer_types": ["dense"] * 2}
    | {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
}


@functools.cache
def both(family):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **COMMON, **FAMILIES[family], eos_token_id=None)
    eager = hf.AutoModelForCausalLM.from_config(config).eval()
    return use_recurrent_kernels(copy.deepcopy(eager)), eager


def check(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_prefill_at_once_and_in_pieces(family):
    ours, eager = both(family)
    expected = eager(TOKENS).logits
    with torch.profiler.profile() as profile:
        check(ours(TOKENS).logits, expected)
    assert not {"aten::conv1d", "aten::softplus" * (family == "mamba2"), "aten::triu"} & {
        event.name for event in profile.events()
    }
    cache = hf.DynamicCache(config=ours.config)
    pieces = [ours(x, cache=cache, use_cache=True) for x in TOKENS.split([2, 66, 1, 1], 1)]
    check(torch.cat([x.logits for x in pieces], 1), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_with_padding(family):
    mask = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (x.generate(TOKENS[:, :20], attention_mask=mask, **options) for x in both(family))
    assert torch.equal(ours.sequences, eager.sequences)
    check(torch.stack(ours.logits), torch.stack(eager.logits))


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(family):
    def gradients(model):
        loss = model(TOKENS, labels=TOKENS).loss
        return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)

    for result, expected in zip(*map(gradients, both(family)), strict=True):
        check(result, expected)


def test_a_model_without_such_layers_is_an_error():
    with pytest.raises(ValueError, match="Linear has no Gated DeltaNet"):
        use_recurrent_kernels(torch.nn.Linear(2, 2))
