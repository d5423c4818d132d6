# REQUIRES: torch
# RUN: %pytest %s %if !large %{-k "not (without_a_mask or glm)"%}
import copy

import pytest
import tiny_models
import torch
import transformers as hf
from loaded_formulas import loads_in

import attnc.transformers
from attnc.torch import _stored
from attnc.transformers._latents import Latents
from attnc.transformers._masks import CausalMask

TOKENS = torch.randint(3, 50, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def both(family, **changes):
    configs = [tiny_models.configuration(family, **changes) for _ in range(2)]
    return map(tiny_models.build, configs, ("attnc", "eager"))


def check(result, expected):
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_cross_attention_is_not_causal():
    from transformers.models.mllama.modeling_mllama import MllamaTextCrossAttention

    results = []
    for implementation in ("attnc", "eager"):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = hf.MllamaTextConfig(**sizes, attn_implementation=implementation)
        layer = MllamaTextCrossAttention(config, layer_idx=0).eval()
        results.append(layer(torch.randn(2, 5, 64), torch.randn(2, 9, 64))[0])
    check(*results)


def test_a_causal_mask_is_not_stored():
    model, _ = both("llama")
    masks = []
    model.model.layers[-1].self_attn.register_forward_hook(
        lambda module, args, kwargs, out: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    cache = model(TOKENS[:, :12], attention_mask=torch.ones(2, 12)).past_key_values
    model(TOKENS[:, 12:], past_key_values=cache)
    assert all(isinstance(mask, CausalMask) for mask in masks)
    assert all(mask.opened is None for mask in masks)
    assert [mask.alignment for mask in masks] == ["top_left", "bottom_right"]
    assert torch.equal(masks[1][0, 0] == 0, torch.ones(8, 20, dtype=torch.bool).tril(12))


def test_torch_compile():
    ours, eager = both("llama", num_hidden_layers=1)
    expected = eager(TOKENS).logits
    check(torch.compile(ours, fullgraph=True, backend="aot_eager")(TOKENS).logits, expected)
    # The mask is then made outside what is compiled.
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    check(ours(TOKENS).logits, expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(ours(TOKENS).logits, expected)


def test_arguments_are_honoured_or_named():
    q, k, v = torch.randn(3, 1, 2, 6, 16)
    attention, sdpa = attnc.transformers.attention, torch.nn.functional.scaled_dot_product_attention
    for options in ({}, {"is_causal": True}):
        check(
            attention(None, q, k, v, None, **options)[0].transpose(1, 2), sdpa(q, k, v, **options)
        )
    with pytest.raises(ValueError, match="is_causal=True without a mask"):
        attention(None, q[:, :, :2], k, v, None, is_causal=True)
    for name, value in [
        ("sliding_window", 3),
        ("cu_seq_lens_q", torch.tensor([0, 2, 6])),
        ("block_indices", torch.zeros(1, 6, 2)),
        ("head_mask", torch.ones(2)),
    ]:
        with pytest.raises(NotImplementedError, match=f"cannot take '{name}' into account"):
            attention(None, q, k, v, None, **{name: value})


@pytest.fixture
def loadings(monkeypatch):
    """Describes the kernels that dequantise, join or gather, as they are called."""
    called, compile = [], _stored._compile
    monkeypatch.setattr(_stored, "_compile", lambda x: called.append(x) or compile(x))
    return called


def generate(model):
    mask = (torch.arange(20) >= torch.tensor([[5], [0]])) * 1
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(TOKENS, attention_mask=mask, **options)
    return model(TOKENS, attention_mask=mask).logits, output.sequences, output.logits


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_listed_keys(family, loadings, monkeypatch):
    monkeypatch.delattr(Latents, "expanded")
    check(*map(generate, both(family)))
    assert sum(x.indices is not None for x in loadings) == 5 * tiny_models.LAYERS


def test_lists_without_a_mask():
    q, k, v = torch.randn(3, 1, 2, 20, 16)
    sinks, indices = torch.randn(2), torch.rand(1, 20, 20).argsort()[..., :5] - 2
    is_listed = (indices[..., None] == torch.arange(20)).any(-2)
    scores = (q @ k.mT / 4).masked_fill(~is_listed, -torch.inf).exp()
    expected = scores / (scores.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ v
    out, _ = attnc.transformers.attention(None, q, k, v, None, s_aux=sinks, indices=indices)
    check(out.transpose(1, 2), expected)


def test_decoding_reads_the_latents(loadings):
    ours, eager = both("deepseek_v3")
    check(generate(ours), generate(eager))
    assert len(loadings) == 3 * tiny_models.LAYERS
    fused = _stored._compile(loadings[0]).ir("fused")
    assert "value_in_key" in fused and loads_in(fused) == ["key"]

    # A projection that does more than its weight says has to run.
    for model in ours, eager:
        model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda _, x, y: y.tanh())
    check(generate(copy.deepcopy(ours)), generate(eager))
    ours.set_attn_implementation("eager")
    check(generate(ours), generate(eager))


@pytest.mark.parametrize("family", ["llama", "t5", "gpt_oss"])
@torch.enable_grad()
def test_training(family):
    """T5 learns a bias, and GPT-OSS its sinks."""
    found = []
    for model in both(family):
        extra = {"decoder_input_ids": TOKENS} if family == "t5" else {}
        out = model(TOKENS, **extra)[0]
        loss = (out * torch.arange(out.shape[-1]).cos()).mean()
        found.append(torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True))
    check(*found)


@torch.enable_grad()
def test_returned_weights_have_the_kernels_dropout():
    attention = attnc.transformers.attention
    q, k, v = torch.randn(3, 2, 2, 20, 16, requires_grad=True)
    out, weights = attention(None, q, k, v, None, dropout=0.3, output_attentions=True)
    assert 0.25 < (weights == 0).float().mean() < 0.35
    results = out, (weights @ v).transpose(1, 2)
    check(*[(x, *torch.autograd.grad(x.square().sum(), [q, k, v])) for x in results])


@pytest.mark.parametrize("family", ["bloom", "deberta-v2", "gpt_neo", "git", "sam"])
def test_a_model_with_its_own_attention(family):
    message = r"do not let a back end replace their attention, which \w+Attention computes"
    with torch.device("meta"):
        with pytest.raises(NotImplementedError, match=message):
            hf.AutoModel.from_config(hf.AutoConfig.for_model(family), attn_implementation="attnc")
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(family))
        with pytest.raises(NotImplementedError, match=message):
            model.set_attn_implementation("attnc")
