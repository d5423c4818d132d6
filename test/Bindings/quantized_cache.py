# REQUIRES: torch
# RUN: %pytest -p fusion %s %if !large %{-k "not (latents or options1)"%}
"""transformers with a quantised cache, against eager attention over rounded keys and values."""

import copy
import functools
import pickle

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
import transformers as hf
from loaded_formulas import loads_in

from attnc.torch import _stored
from attnc.transformers import QuantizedCache
from attnc.transformers._quantized import Quantized

TOKENS = torch.randint(3, 50, (2, 14), generator=torch.Generator().manual_seed(0))
PADDED = {"input_ids": TOKENS, "attention_mask": (torch.arange(14) >= torch.tensor([[5], [0]])) * 1}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def rounded(rows, format="int8", block=None):
    """What each format stands for, in NumPy."""
    x = rows.float().numpy().reshape(*rows.shape[:-1], -1, block or rows.shape[-1])
    if format == "int4":
        low = x.min(-1, keepdims=True).astype(ml_dtypes.bfloat16).astype(np.float32)
        step = ((x - low).max(-1, keepdims=True) / 15).astype(ml_dtypes.bfloat16).astype(np.float32)
        x = np.rint((x - low) / step).clip(0, 15) * step + low
    elif format == "int8":
        step = abs(x).max(-1, keepdims=True) / 127
        x = np.rint(x / step) * step
    else:
        step = abs(x).max(-1, keepdims=True) / 448
        x = (x / step).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * step
    return torch.from_numpy(x).view(rows.shape).to(rows.dtype)


@functools.cache
def model_of(family, implementation, dtype=torch.float32):
    return tiny_models.build(tiny_models.configuration(family), implementation).to(dtype)


def compare(use, family, dtype=torch.float32, implementation="attnc", opens=False, **formats):
    """`use` takes a model and a cache. Two numbers that differ in the last bit may round apart, so
    the eager model checks its keys and values against ours, and goes on with ours.
    """
    tolerance = dict.fromkeys(["atol", "rtol"], 2e-4 if dtype == torch.float32 else 0.15)
    names = [formats.get("format", "int8")] * 2
    names[1] = formats.get("value_format", names[0])
    states = []

    class Recording(QuantizedCache):
        def update(self, keys, values, *rest, **named):
            states.append((keys, values))
            return super().update(keys, values, *rest, **named)

    class Rounding(hf.DynamicCache):
        def update(self, keys, values, *rest, **named):
            ours = states.pop(0)
            torch.testing.assert_close(ours, (keys, values), **tolerance)
            both = [
                rounded(*pair, formats.get("block_size")) for pair in zip(ours, names, strict=True)
            ]
            return super().update(*both, *rest, **named)

    reference = "eager" if implementation == "attnc" else implementation
    ours, eager = (model_of(family, x, dtype) for x in (implementation, reference))
    with pytest.MonkeyPatch.context() as patch:
        if not opens:
            patch.delattr(Quantized, "compute")
        found = use(ours, Recording(ours.config, **formats))
    assert states
    torch.testing.assert_close(found, use(eager, Rounding(config=eager.config)), **tolerance)


def generate(model, cache, given=PADDED, tokens=4, **options):
    options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**given, cache=cache, **options)
    return output.sequences, output.logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "int4", "value_format": "fp8", "block_size": 8, "dtype": torch.bfloat16},
    ],
)
def test_formats(options, monkeypatch):
    kernels, compile = set(), _stored._compile
    monkeypatch.setattr(_stored, "_compile", lambda x: kernels.add(compile(x)) or compile(x))

    def in_chunks(model, cache):
        mask = PADDED["attention_mask"]
        return [
            model(TOKENS[:, i:j], attention_mask=mask[:, :j], cache=cache).logits
            for i, j in ((0, 7), (7, 13), (13, 14))
        ]

    compare(in_chunks, "llama", **options)
    assert {tuple(loads_in(x.ir("fused"))) for x in kernels} == {("key", "value")}


def test_windows_beams_and_growth():
    compare(functools.partial(generate, tokens=40, num_beams=3), "mistral")


def test_assisted_generation():
    given = {"input_ids": TOKENS[:1, :7].repeat(1, 3)}
    use = functools.partial(generate, given=given, tokens=12, prompt_lookup_num_tokens=3)
    compare(use, "mistral")


def test_copies_and_reset():
    def use(model, cache):
        mask = PADDED["attention_mask"]
        model(TOKENS[:, :8], attention_mask=mask[:, :8], cache=cache)
        results = [generate(model, copy.deepcopy(cache)), generate(model, cache)]
        cache.reset()
        return [*results, generate(model, cache)]

    compare(use, "llama")


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_another_implementation(implementation):
    compare(generate, "mistral", implementation=implementation, opens=True, format="int4")


def filled(tokens=40, **options):
    cache = QuantizedCache(hf.LlamaConfig(num_hidden_layers=1, **options))
    rows = torch.randn(2, 3, tokens, 16)
    for part in rows[:, :, :-1], rows[:, :, -1:]:
        cache.update(part, -part, 0)
    return cache, rows


def address_of(cache):
    return cache.layers[0].keys.buffer.tensors[0].data_ptr()


def test_appending_is_in_place():
    (cache, _), token, addresses = filled(), torch.randn(2, 3, 1, 16), []
    for _ in range(2000):
        cache.update(token, token, 0)
        addresses.append(address_of(cache))
    assert np.count_nonzero(np.diff(addresses)) < 20
    assert 1 <= cache.nbytes / (2 * 6 * 2040 * (16 + 4)) <= 1.25
    cache.crop(-3)
    cache.update(token, token, 0)
    assert address_of(cache) == addresses[-1]


def test_a_window_gives_memory_back():
    cache, _ = filled(5000, sliding_window=8)
    assert cache.nbytes <= 2 * 6 * 40 * (16 + 4)


def test_a_tensor_that_is_kept_never_changes():
    cache, rows = filled()
    kept, copied = cache.layers[0].keys, pickle.loads(pickle.dumps(cache))
    cache.crop(-3)
    cache.update(rows, rows, 0)
    for keys in kept, copied.layers[0].keys:
        torch.testing.assert_close(keys + 0, rounded(rows))


def test_changes_to_the_batch():
    cache, rows = filled()
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    assert cache.layers[0].values.opened is None
    torch.testing.assert_close(cache.layers[0].values + 0, -rounded(rows)[[1, 0, 1]])


def test_keys_that_someone_changes():
    cache, rows = filled()
    cache.layers[0].keys[:, 1] = 0
    assert cache.layers[0].values.sum().isfinite()
    keys, values = cache.update(rows, rows, 0)
    assert (keys.opened, values.opened) == (None, None)
    expected = rounded(rows) * torch.tensor([1, 0, 1])[:, None, None]
    torch.testing.assert_close(keys[:, :, :40] + 0, expected)
    assert torch.equal(values[:, :, :40], -rounded(rows))


def test_out_of_inference_mode():
    with torch.inference_mode():
        cache, rows = filled()
    torch.testing.assert_close(cache.update(rows, rows, 0)[0][:, :, 40:] + 0, rounded(rows))


def test_errors():
    model = model_of("llama", "attnc")
    with pytest.raises(ValueError, match="must be 'int8', 'fp8' or 'int4', not 'int2'"):
        QuantizedCache(model.config, "int2")
    with pytest.raises(ValueError, match="block_size must be a positive integer"):
        QuantizedCache(model.config, block_size=0)
    with pytest.raises(TypeError, match="config must be a model's configuration"):
        QuantizedCache("int4")
    with torch.enable_grad(), pytest.raises(NotImplementedError, match=r"torch.no_grad\(\)"):
        model(TOKENS, cache=QuantizedCache(model.config))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        filled()[0].update(*torch.ones(2, 1, 3, 1, 16), 0)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_latents(family):
    compare(generate, family)
