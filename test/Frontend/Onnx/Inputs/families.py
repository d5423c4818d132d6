"""Tiny whole models of public families, with random weights, and their exports."""

import torch
import transformers

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDE = {"intermediate_size": 48}
GROUPED = WIDE | {"num_key_value_heads": 2}
PAIRED = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
PAIRED |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}

#: What each configuration needs beside SIZES.
FAMILIES = {
    "bart": PAIRED,
    "bloom": {},
    "clip_text_model": WIDE,
    "codegen": {"rotary_dim": 4},
    "cohere": GROUPED,
    "deberta-v2": WIDE
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "distilbert": {"hidden_dim": 48},
    "falcon": {"multi_query": True},
    "gemma3_text": GROUPED | {"head_dim": 8, "sliding_window": 6},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["local"], 1]], "window_size": 6},
    "gpt_neox": WIDE | {"rotary_pct": 0.5},
    "gptj": {"rotary_dim": 4},
    "modernbert": WIDE | {"num_hidden_layers": 2, "local_attention": 8},
    "mpnet": WIDE,
    "mpt": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "phi3": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8},
    "roberta": WIDE,
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1},
    "vit": WIDE | {"image_size": 24, "patch_size": 4},
    "whisper": PAIRED | {"num_mel_bins": 6, "max_source_positions": 20},
}


class Family(torch.nn.Module):
    def __init__(self, name, attention):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **(SIZES | FAMILIES[name]))
        config.use_cache = False
        self.name = name
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        # The usual small weights would give nearly uniform attention, which hides faults.
        for weight in self.model.parameters():
            torch.nn.init.normal_(weight, std=0.25)
        self.eval()

    def inputs(self, batch, tokens):
        """Texts are padded at the right."""
        if self.name in ("vit", "whisper"):
            return {"x": torch.randn(batch, *((3, 24, 24) if self.name == "vit" else (6, 40)))}
        mask = torch.arange(tokens) < tokens - 3 * torch.arange(batch)[:, None]
        return {"x": torch.randint(3, 50, (batch, tokens)) * mask, "mask": mask.long()}

    def forward(self, x, mask=None):
        if mask is None:
            return (self.model.encoder if self.name == "whisper" else self.model)(x)[0]
        more = {"decoder_input_ids": x[:, 2:]} if self.model.config.is_encoder_decoder else {}
        return self.model(x, attention_mask=mask, **more)[0]

    def export(self, path, opset):
        """Up to opset 17 with the tracing exporter, and else with the newer one."""
        inputs = self.inputs(2, 11)
        names = {0: "batch", 1: "tokens"} if "mask" in inputs else {0: "batch"}
        dynamic = dict.fromkeys(inputs, names)
        options = {"dynamic_shapes" if opset > 17 else "dynamic_axes": dynamic}
        torch.onnx.export(
            self,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["y"],
            opset_version=opset,
            dynamo=opset > 17,
            verbose=False,
            **options,
        )
