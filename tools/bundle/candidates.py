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


CANDIDATES = [
    Candidate("sm_80", "sm_80"),
    Candidate("sm_90a", "sm_90a", graphs="f16"),
    Candidate("64x64", "sm_80", "query_tile=64,key_tile=64,warps=4", "(plain|causal).*d(64|128)"),
]
