import pytest
import torch
import transformers as hf

import attnc.transformers  # noqa: F401

PROMPTS = [
    "The capital of France is",
    "Attention lets every token look at the tokens before it, so that a language model can",
    "Hi",
]
SMALL = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "initializer_range": 0.3}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 6}


def our_calls(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name.startswith("attnc::") for event in profile.events())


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


@pytest.mark.parametrize(
    "config",
    [
        hf.BertConfig(**SMALL),
        hf.Gemma2Config(**GROUPED, attn_logit_softcapping=0.5),
        hf.GptOssConfig(**GROUPED, num_local_experts=2, num_experts_per_tok=1),
        hf.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=2, num_heads=4),
    ],
    ids=["encoder", "softcap and window", "sinks", "relative bias and cross-attention"],
)
@pytest.mark.parametrize("padding", [0, 5])
@torch.no_grad()
def test_other_kinds_of_attention(config, padding):
    inputs = {"input_ids": torch.randint(50, (2, 20)), "attention_mask": torch.ones(2, 20)}
    inputs["attention_mask"][0, :padding] = 0
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    results = []
    for implementation in ("eager", "attnc"):
        torch.manual_seed(0)
        model = hf.AutoModel.from_config(config, attn_implementation=implementation).eval()
        results.append(model(**inputs).last_hidden_state[:, padding:])
    assert our_calls(lambda: model(**inputs)) >= 2
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_torch_compile_and_refusals():
    tokens = torch.randint(50, (2, 20))
    model = hf.AutoModel.from_config(hf.LlamaConfig(**SMALL), attn_implementation="attnc").eval()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(tokens)[0], model(tokens)[0])
    with pytest.raises(NotImplementedError, match="no backward pass"):
        model(tokens)
    config = hf.BloomConfig(vocab_size=50)
    with pytest.raises(NotImplementedError, match="modeling_bloom do not let a back end"):
        hf.AutoModel.from_config(config, attn_implementation="attnc")(tokens)
