"""Times a forward and a backward pass of attnc's scaled_dot_product_attention, beside PyTorch's."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import attnc.torch
from bench.cases import names_among, regex
from bench.contest import counts
from bench.tables import markdown
from bench.timing import take_turn

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
CONTENDERS = [
    attnc.torch.scaled_dot_product_attention,
    torch.nn.functional.scaled_dot_product_attention,
]
#: Of the largest element. The tests hold gradients to more.
TOLERANCE = {"f32": 1e-4, "bf16": 5e-2}


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, int, int, int]
    causal: bool = False
    group: int = 1
    dropout: float = 0
    #: The batch size of a learned bias with an element for each head, query and key.
    bias_batch: int = 0

    @property
    def flops(self) -> float:
        """Two products forward and five backward, for each visible pair."""
        batch, heads, tokens, width = self.shape
        return 14 * width * batch * heads * tokens * ((tokens + 1) / 2 if self.causal else tokens)

    def draw(self, dtype: torch.dtype) -> list[torch.Tensor]:
        """The output's gradient, Q, K, V and perhaps the bias."""
        batch, heads, tokens, width = self.shape
        shapes = [self.shape] * 2 + [(batch, heads // self.group, tokens, width)] * 2
        shapes += [(self.bias_batch, heads, tokens, tokens)] * bool(self.bias_batch)
        return [torch.randn(shape).to(dtype) for shape in shapes]

    def step(
        self, attention: Callable[..., torch.Tensor], tensors: list[torch.Tensor], dropout: float
    ) -> tuple[torch.Tensor, ...]:
        inputs = [x.detach().requires_grad_() for x in tensors[1:]]
        options = {"dropout_p": dropout, "is_causal": self.causal, "enable_gqa": self.group > 1}
        return tuple(torch.autograd.grad(attention(*inputs, **options), inputs, tensors[0]))


CASES = [
    Case("bert", (4, 12, 512, 64)),
    Case("vit", (8, 12, 197, 64)),
    Case("one-head", (1, 1, 4096, 64)),
    Case("gpt2", (1, 12, 1024, 64), causal=True),
    Case("llama", (1, 8, 2048, 128), causal=True, group=4),
    Case("gpt2-dropout", (1, 12, 1024, 64), causal=True, dropout=0.1),
    Case("bias", (1, 12, 1024, 64), bias_batch=1),
    Case("bert-bias", (4, 12, 512, 64), bias_batch=1),
]


def verify(case: Case, tensors: list[torch.Tensor], tolerance: float) -> None:
    """Without dropout, since the two draw different patterns."""
    expected = case.step(CONTENDERS[1], [x.float() for x in tensors], 0)
    for ours, theirs in zip(case.step(CONTENDERS[0], tensors, 0), expected, strict=True):
        if not (ours - theirs).abs().max() <= tolerance * theirs.abs().max():
            raise SystemExit(f"error: attnc's gradients are wrong on {case.name}")


def measure(case: Case, tensors: list[torch.Tensor], rounds: int) -> list[str]:
    steps = [partial(case.step, attention, tensors, case.dropout) for attention in CONTENDERS]
    steps[0]()
    least = [math.inf] * len(steps)
    for _ in range(rounds):
        least = [min(x, take_turn(step)) for x, step in zip(least, steps, strict=True)]
    times = [f"{seconds * 1e3:.1f}" for seconds in least]
    return [*times, f"{least[1] / least[0]:.2f}", f"{case.flops / least[0] / 1e9:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev bench training", description=__doc__)
    parser.add_argument("--filter", type=regex, default="", help="only cases named so")
    parser.add_argument("--dtypes", type=names_among(list(DTYPES)), default="f32,bf16")
    parser.add_argument("--threads", type=counts, default="1,2")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    cases = [case for case in CASES if options.filter.search(case.name)]
    if not cases or options.rounds < 1:
        raise SystemExit("error: the options leave nothing to do")

    for dtype in options.dtypes:
        rows = []
        for case in cases:
            tensors = case.draw(DTYPES[dtype])
            verify(case, tensors, TOLERANCE[dtype])
            for threads in options.threads:
                torch.set_num_threads(threads)
                rows.append([case.name, str(threads), *measure(case, tensors, options.rounds)])
        print(f"\n### Training in {dtype}: milliseconds\n")
        print(markdown(["case", "threads", "attnc", "sdpa", "sdpa / attnc", "GFLOP/s"], rows))


if __name__ == "__main__":
    main()
