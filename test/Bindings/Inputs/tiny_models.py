"""Shrinks the default configuration of any family in transformers, and makes inputs for it."""

import inspect
import re

import torch
import transformers as hf

LAYERS, HEADS, WIDTH, VOCABULARY, WINDOW = 4, 4, 16, 128, 6
HIDDEN = HEADS * WIDTH
LAYER_COUNT = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
SIZES = {
    LAYER_COUNT: LAYERS,
    r".*(key_value|kv)_heads": 2,
    r".*attention_heads|(num|n)_heads?|.*coder_heads|index_n_heads": HEADS,
    r".*head_(dim|size)|d_kv|d_head|kv_channels": WIDTH,
    r"qk_(nope|rope)_head_dim|rotary_dim": WIDTH // 2,
    r".*hidden_(size|dim)|d_model|n_embd|.*embed_dim|dim|emb_dim|embedding_size": HIDDEN,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|n_inner|mlp_dim|.*_lora_rank": 32,
    r".*vocab_size.*": VOCABULARY,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"num_kv_shared_layers": 2,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": WINDOW,
    r".*chunk_size": 8,
    r"mamba_n_heads": 2 * HEADS,
    r"mamba_d_head|mamba_d_state": WIDTH,
    r"projection_size": HIDDEN,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
#: The configuration works these out anew.
DERIVED = {"out_features", "out_indices", "stage_names", "per_layer_config", "qk_head_dim"}
DERIVED |= {"transformers_version"}
#: Some families have no default for these.
UNSET = {"head_dim": WIDTH, "num_key_value_heads": 2, "num_experts_per_tok": 2, "vocab_size": 128}


def shrink(values, has_sections):
    counts = {n for name, n in values.items() if re.fullmatch(LAYER_COUNT, name) and type(n) is int}
    small, is_latent = {}, "qk_rope_head_dim" in values
    for name, value in values.items():
        if name in DERIVED:
            continue
        if value is None and name in UNSET:
            value = UNSET[name]
        elif isinstance(value, dict):
            value = (
                shrink(value, has_sections) if all(isinstance(key, str) for key in value) else value
            )
        elif type(value) is int and value > 0:
            sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
            value = sizes[-1] if sizes else value
            if name == "num_key_value_heads" and values[name] == values.get("num_attention_heads"):
                value = HEADS
            if name == "head_dim" and is_latent:
                value = WIDTH // 2
        elif name == "num_heads" and isinstance(value, list):
            value = [HEADS * 2**stage for stage in range(len(value))]
        elif isinstance(value, list) and len(value) in counts and len(value) > 1:
            # Each kind of layer comes twice, so that the later one can share a cache.
            kinds = [x for index, x in enumerate(value) if x not in value[:index]]
            value = (kinds * LAYERS)[:LAYERS]
        elif name.endswith("attn_logit_softcapping") and value:
            value = 1.0
        small[name] = value
    if "rope_theta" in values and ("mrope_section" in values or has_sections):
        pairs = int(WIDTH * values.get("partial_rotary_factor", 1)) // 2
        small["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    if type(values.get("patch_size")) is int and type(values.get("image_size")) is int:
        small["image_size"] = 4 * values["patch_size"]
    return small


def configuration(family, **changes):
    kind = hf.CONFIG_MAPPING[family]
    values = shrink(kind().to_dict(), re.match(r"glm(4.?v|_|ga)|qwen2.*(vl|omni)|paddle", family))
    del values["model_type"]
    return kind(**values | changes)


def head_for(kind):
    """The class that builds a model of this kind of configuration, if any does."""
    is_encoder = kind in hf.MODEL_FOR_MASKED_LM_MAPPING
    heads = [
        (hf.AutoModelForSeq2SeqLM, hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        (hf.AutoModelForImageTextToText, hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        (hf.AutoModelForCausalLM, () if is_encoder else hf.MODEL_FOR_CAUSAL_LM_MAPPING),
        (hf.AutoModel, hf.MODEL_MAPPING),
    ]
    return next((head for head, kinds in heads if kind in kinds), None)


def build(config, implementation):
    """The same weights whatever the implementation, and large enough for attention to matter."""

    def make():
        head = head_for(type(config))
        return head.from_config(config, attn_implementation=implementation, dtype=torch.float32)

    with torch.device("meta"):
        if (count := make().num_parameters()) > 30e6:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = make().eval()
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and "conv" not in name and weight.is_floating_point():
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
        elif name.endswith(("sinks", "gate")):
            weight.data.normal_()
    return model


def inputs(model, batch=2, tokens=14):
    """What the model's forward must have: tokens, pixels or sound."""
    config, names = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, 50, (batch, tokens), generator=generator)
    given = {"input_ids": ids} if "input_ids" in names else {}
    if "decoder_input_ids" in names:
        given["decoder_input_ids"] = ids[:, :9].flip(1)
    needs_pixels = "pixel_values" in names and names["pixel_values"].default is not None
    if "input_ids" in names and model.can_generate() and not needs_pixels:
        return given
    vision = getattr(config, "vision_config", config)
    if "grid_thw" in names:
        patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        given["grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 4]])
        given[next(iter(names))] = torch.randn(24, patch, generator=generator)
    elif name := next((x for x in ("pixel_values", "pixel_values_videos") if x in names), None):
        size = getattr(vision, "image_size", 64)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        plane = [size] * 2 if type(size) is int else size
        shape = batch, *frames, getattr(vision, "num_channels", 3), *plane
        given[name] = torch.randn(shape, generator=generator)
    elif "input_values" in names:
        given["input_values"] = torch.randn(batch, 4000, generator=generator)
    elif "input_features" in names:
        bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        length = getattr(config, "max_source_positions", None)
        shape = (batch, bins, 2 * length) if length else (batch, 64, bins)
        given["input_features"] = torch.randn(shape, generator=generator)
    return given
