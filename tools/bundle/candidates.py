"""The schedules that the bundle times against each other."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Candidate:
    #: Its column in the table. Candidates for different graphs may share one.
    label: str
    target: str
    #: As attn-compile's --schedule. Without one, a candidate also runs every check.
    schedule: str = ""
    #: A regular expression for the graphs, such as "causal-bf16-d128", that it is for.
    graphs: str = ""


PREFILL = "^(plain|causal)-bf16-d"
DECODE = "^grouped-bf16-d128$"
TRAINING = "^train-(plain|causal)-bf16-d"
KEYS_BY_EIGHT = "backward.key_tile=128,backward.warps=8,backward.query_tile="
QUERIES_BY_EIGHT = "dq.query_tile=128,dq.warps=8,dq.key_tile="

CANDIDATES = [
    Candidate("sm_80", "sm_80"),
    Candidate("sm_80 b", "sm_80", "key_tile=128,stages=1", PREFILL + "64$"),
    Candidate("sm_80 b", "sm_80", "key_tile=64,stages=1", PREFILL + "128$"),
    Candidate("sm_80 b", "sm_80", "decode.key_tile=64", DECODE),
    Candidate("sm_80 c", "sm_80", "key_tile=64,warps=8", PREFILL + "(64|128)$"),
    Candidate("sm_80 c", "sm_80", "decode.stages=3", DECODE),
    Candidate("sm_80 b", "sm_80", KEYS_BY_EIGHT + "64", TRAINING + "64$"),
    Candidate("sm_80 b", "sm_80", KEYS_BY_EIGHT + "32", TRAINING + "128$"),
    Candidate("sm_80 c", "sm_80", QUERIES_BY_EIGHT + "64", TRAINING + "64$"),
    Candidate("sm_80 c", "sm_80", QUERIES_BY_EIGHT + "32", TRAINING + "128$"),
    # f32 and the chunks of retention get the same kernels as on sm_80.
    Candidate("sm_90a", "sm_90a", graphs="^(?!.*f32|retention-op|retention_layer)"),
    Candidate("wide", "sm_90a", "query_tile=128,warps=8,key_tile=192", PREFILL + "64$"),
    Candidate("wide", "sm_90a", "key_tile=176", PREFILL + "128$"),
    Candidate("deep", "sm_90a", "stages=3", PREFILL + "128$|" + DECODE),
    Candidate("cache", "sm_90a", "cache_mib=12", PREFILL + "(64|256)$"),
    Candidate("-persistent", "sm_90a", "persistent=false", PREFILL + "(64|128|256)$"),
    Candidate("-ping_pong", "sm_90a", "ping_pong=false", PREFILL + "(64|128|256)$"),
    Candidate("-overlap", "sm_90a", "overlap=false", PREFILL + "(64|128|256)$"),
]
