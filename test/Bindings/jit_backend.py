# REQUIRES: torch
# RUN: %pytest %s
"""torch.compile's back end. Inductor is slow, so most tests give the rest to AOTAutograd alone."""

import functools

import pytest
import torch
from torch import nn
from torch._dynamo import lookup_backend
from torch.nn import functional as F  # noqa: N812

from attnc.torch import compile_backend

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


class Counter:
    """An inner back end that counts our kernels in each graph, and the softmaxes that are left."""

    def __init__(self):
        self.kernels, self.softmaxes = [], 0

    def __call__(self, module, inputs):
        names = [getattr(x.target, "__name__", x.target) for x in module.graph.nodes]
        self.kernels.append(names.count("kernel"))
        self.softmaxes += sum("softmax" in name or "dot_product" in name for name in names)
        return lookup_backend("aot_eager")(module, inputs)

    def compile(self, model, **options):
        torch.compiler.reset()
        return torch.compile(model, backend=functools.partial(compile_backend, inner=self), **options)


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.project, self.out, self.dropout = nn.Linear(32, 96), nn.Linear(32, 32), dropout

    def forward(self, x, scale=0.25):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 16)).unbind(2)
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * scale
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        weights = F.dropout(scores.softmax(-1), self.dropout)
        return x + self.out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)).relu()


@torch.no_grad()
def test_by_name_with_inductor():
    model, x = Block(), torch.randn(2, 9, 32)
    compiled = torch.compile(model, backend="attnc", fullgraph=True)
    assert_close(compiled(x), model(x))
    with torch.profiler.profile() as profile:
        compiled(x)
    assert "attnc::kernel" in {event.name for event in profile.events()}


@torch.no_grad()
def test_dynamic_shapes():
    model, counter = Block(), Counter()
    compiled = counter.compile(model, dynamic=True)
    for batch, tokens, scale in (3, 9, 0.3), (4, 50, 0.2):
        x = torch.randn(batch, tokens, 32)
        assert_close(compiled(x, scale), model(x, scale))
    assert (counter.kernels, counter.softmaxes) == ([1], 0)


@torch.no_grad()
def test_autocast():
    model, counter, x = Block(), Counter(), torch.randn(2, 9, 32)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(counter.compile(model)(x), model(x), rtol=0.03, atol=0.03)
    assert counter.kernels == [1]


def test_training_and_dropout_are_left_alone():
    model, counter, x = Block(), Counter(), torch.randn(2, 9, 32)
    runs = counter.compile(model), model
    assert_close(*[torch.autograd.grad(run(x).sum(), list(model.parameters())) for run in runs])
    with torch.no_grad():
        counter.compile(Block(dropout=0.5))(x)
    assert counter.kernels == [0, 0]


@pytest.mark.parametrize(
    ("family", "implementation"), [("Llama", "eager"), ("Llama", "sdpa"), ("Bert", "eager")]
)
@torch.no_grad()
def test_transformers(family, implementation):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
    counter, ids = Counter(), torch.randint(50, (3, 11))
    mask = (torch.arange(11) < torch.tensor([[11], [7], [9]])).long()
    assert_close(*[run(ids, mask).last_hidden_state for run in (counter.compile(model), model)])
    assert (sum(counter.kernels), counter.softmaxes) == (2, 0)
