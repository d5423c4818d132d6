# REQUIRES: torch
# RUN: env HF_HUB_OFFLINE=1 %python %s %if large %{--all%}
"""Compares the transformers back end with eager attention, on a tiny model of each family."""

import argparse
import collections
import sys
import warnings
from unittest import mock

import tiny_models
import torch
import transformers as hf

from attnc.transformers import _attention

# One for each thing that a model can ask of its attention.
SAMPLE = "gemma2 gemma4_text gpt_oss t5 pegasus_x bert falcon"
PADDING = 5
# Granite's eager weights leave out the sink's share.
OTHER_WEIGHTS = {("granite_swa", "weights"), ("granitemoe_swa", "weights")}
# Eager gives NaN for these, so sdpa stands in.
BROKEN_IN_EAGER = ("nemotron_asr_streaming", "nemotron3_5_asr")


def tensors(output):
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    values = output.values() if isinstance(output, dict) else output
    is_nested = isinstance(output, (dict, list, tuple))
    return [x for value in values for x in tensors(value)] if is_nested else []


def without_weights(output):
    """BridgeTower passes on eager's weights even when they were not asked for."""
    is_named = isinstance(output, dict)
    return {name: x for name, x in output.items() if name != "attentions"} if is_named else output


def padded(given, side):
    mask = torch.ones_like(given["input_ids"])
    mask[0, slice(PADDING) if side == "left" else slice(-PADDING, None)] = 0
    return given | {"attention_mask": mask}


def in_chunks(model, given, cache):
    ids, mask, logits = given["input_ids"], given.get("attention_mask"), []
    for begin, end in ((0, 3), (3, 9), (9, 10), (10, 14)):
        seen = {} if mask is None else {"attention_mask": mask[:, :end]}
        output = model(ids[:, begin:end], past_key_values=cache, use_cache=True, **seen)
        cache = output.past_key_values
        logits.append(output.logits)
    return logits


def generate(model, given, **options):
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
    output = model.generate(**given, **options, output_logits=True, return_dict_in_generate=True)
    return output.logits


def static(model):
    return hf.StaticCache(model.config, max_cache_len=24)


SCENARIOS = {
    "prefill": lambda m, x: without_weights(m(**x)),
    "weights": lambda m, x: m(**x, output_attentions=True),
    "left padding": lambda m, x: without_weights(m(**padded(x, "left"))),
    "right padding": lambda m, x: without_weights(m(**padded(x, "right"))),
}
DECODING = {
    "last logits": lambda m, x: m(**x, logits_to_keep=4),
    "last logits, static cache": lambda m, x: m(**x, logits_to_keep=1, past_key_values=static(m)),
    "chunks": lambda m, x: in_chunks(m, x, None),
    "chunks, padded": lambda m, x: in_chunks(m, padded(x, "left"), None),
    "chunks, static cache": lambda m, x: in_chunks(m, x, static(m)),
    "generate": generate,
    "generate, padded": lambda m, x: generate(m, padded(x, "left")),
    "generate, static cache": lambda m, x: generate(m, x, cache_implementation="static"),
}


def run(scenario, model, given):
    torch.manual_seed(0)
    return tensors(scenario(model, given))


def differs(ours, eager):
    if [x.shape for x in ours] != [x.shape for x in eager]:
        return f"gives {len(ours)} tensors for eager's {len(eager)}, or other shapes"
    for x, y in zip(ours, eager, strict=True):
        size = y.nan_to_num(0, 0, 0).abs().max().item() if y.numel() else 0
        if not torch.allclose(x, y, rtol=0, atol=3e-4 * max(size, 1e-3), equal_nan=True):
            return f"is off by {(x - y).abs().max():.2g} in {size:.2g}"
    return None


def first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@torch.no_grad()
def check(family):
    """A verdict, and its reason."""
    try:
        reference = "sdpa" if family.startswith(BROKEN_IN_EAGER) else "eager"
        eager = tiny_models.build(tiny_models.configuration(family), reference)
        given = tiny_models.inputs(eager)
        run(SCENARIOS["prefill"], eager, given)
    except Exception as error:
        return "skipped", f"the tiny model does not run in eager: {first_line(error)}"
    compared = calls = 0
    try:
        ours = tiny_models.build(tiny_models.configuration(family), "attnc")
        for name, scenario in (SCENARIOS | DECODING if eager.can_generate() else SCENARIOS).items():
            if name == "weights" and reference == "sdpa":
                continue
            try:
                expected = run(scenario, eager, given)
            except Exception:  # The family has no such use.
                continue
            with mock.patch.object(_attention, "read_mask", wraps=_attention.read_mask) as step:
                fault = differs(run(scenario, ours, given), expected)
            calls += step.call_count
            if fault and (family, name) not in OTHER_WEIGHTS:
                return "wrong", f"{name} {fault}"
            compared += 1
    except Exception as error:
        is_ours = isinstance(error, NotImplementedError) and "attn" in str(error)
        return "refused" if is_ours else "wrong", first_line(error)
    if not calls:
        return "without attention", "nothing called the back end"
    return "right", f"{compared} scenarios"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=SAMPLE.split(), help="each must be right")
    parser.add_argument("--all", action="store_true", help="every family; none may be wrong")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    counts = collections.Counter()
    # The others are parts of a family.
    families = (
        [name for name, kind in hf.CONFIG_MAPPING.items() if tiny_models.head_for(kind)]
        if options.all
        else options.families
    )
    for family in families:
        verdict, reason = check(family)
        counts[verdict] += 1
        print(f"{family}: {verdict}: {reason}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    sys.exit(counts["wrong"] > 0 if options.all else set(counts) != {"right"})


if __name__ == "__main__":
    main()
