"""The bundle's targets, and the rivals that its tuning run races against their defaults."""

import re
from dataclasses import dataclass

from harness.graphs import Graph

TARGETS = ("sm_80", "sm_90a")
#: The graphs and the checks for which sm_90a has the same kernels as sm_80.
WITHOUT_WGMMA = re.compile("f32|^retention/|^recurrence/|^(add|delta)-|d576")


def is_wanted(target: str, graph: Graph, checks: list[str]) -> bool:
    """Only Hopper multiplies fp8, which is all that a graph's own schedule asks for."""
    if graph.gpu_schedule:
        return target == "sm_90a"
    return target == "sm_80" or not any(map(WITHOUT_WGMMA.search, [graph.name, *checks]))


@dataclass(frozen=True)
class Rival:
    target: str
    #: As attn-compile's --schedule, with fields for one kernel alone.
    schedule: str
    #: A regular expression for the cases that take that kernel.
    cases: str


def _prefill(widths: str, masks: str = "plain|causal") -> str:
    return f"^({masks})-bf16-d({widths})-(1|4|16)k$"


def _backward(target: str, width: int, streamed: int) -> list[Rival]:
    cases = f"^train-(plain|causal)-bf16-d{width}-"
    return [
        Rival(
            target, f"backward.key_tile=128,backward.warps=8,backward.query_tile={streamed}", cases
        ),
        Rival(target, f"dq.query_tile=128,dq.warps=8,dq.key_tile={streamed}", cases),
    ]


DECODE = "^decode-bf16-d128-"
SHARES = "^short-bf16-d128-(16|64|512)x"

RIVALS = [
    Rival("sm_80", "key_tile=128,stages=1", _prefill("64")),
    Rival("sm_80", "key_tile=64,stages=1", _prefill("128")),
    Rival("sm_80", "key_tile=64,warps=8", _prefill("64|128")),
    Rival("sm_80", "decode.stages=3", "^latent-bf16-h16-"),
    Rival("sm_80", "shares.query_tile=32,shares.warps=8", "^latent-bf16-h128-"),
    Rival("sm_90a", "query_tile=128,warps=8,key_tile=192", _prefill("64")),
    Rival("sm_90a", "query_tile=128,warps=8", _prefill("64", "causal")),
    Rival("sm_90a", "key_tile=176", _prefill("128", "plain")),
    Rival("sm_90a", "stages=3", _prefill("128")),
    Rival("sm_90a", "cache_mib=32", _prefill("128")),
    Rival("sm_90a", "cache_mib=12", _prefill("64|256")),
    Rival("sm_90a", "persistent=false", _prefill("64|128", "plain")),
    Rival("sm_90a", "key_loop=mma,warps=4,key_tile=32", "^prefill-"),
    *(
        rival
        for target in TARGETS
        for rival in [
            Rival(target, "decode.key_tile=64", DECODE),
            Rival(target, "decode.stages=3", DECODE),
            Rival(target, "decode.key_tile=32", "^decode-(int8|e4m3|int4|q4)"),
            Rival(target, "decode.warps=4", "^decode-(int8|e4m3|int4|q4)"),
            Rival(target, "shares.stages=3", SHARES),
            Rival(target, "shares.key_tile=64,shares.stages=3", SHARES),
            *_backward(target, 64, 64),
            *_backward(target, 128, 32),
        ]
    ),
]
