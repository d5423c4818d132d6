# REQUIRES: torch
# RUN: %pytest %s
"""torch.compile's back end. Inductor is slow, so most tests give the rest to AOTAutograd alone."""

import functools

import pytest
import torch
from torch import nn
from torch._dynamo import lookup_backend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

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
        return torch.compile(
            model, backend=functools.partial(compile_backend, inner=self), **options
        )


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
    for batch, tokens, scale, stance in (3, 9, 0.3, "default"), (4, 50, 0.2, "fail_on_recompile"):
        x = torch.randn(batch, tokens, 32)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x, scale), model(x, scale))
    assert (counter.kernels[-1], counter.softmaxes) == (1, 0)


@torch.no_grad()
def test_autocast():
    model, counter, x = Block(), Counter(), torch.randn(2, 9, 32)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(counter.compile(model)(x), model(x), rtol=0.03, atol=0.03)
    assert counter.kernels == [1]


def single_head(x, weights):
    q, k, v = (x[0] @ w for w in weights)
    return torch.softmax(q @ k.T, -1) @ v @ weights[0]


def divided_last(x, weights):
    q, k, v = (x @ w for w in weights)
    angles = torch.arange(x.shape[1]).float()[None, :, None] @ weights[0, :1, None]
    scores = (q * angles.cos()) @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (powers @ v / powers.sum(-1, keepdim=True)) @ weights[1]


def with_weights(x, weights):
    shares = (x @ x.mT / 4).softmax(-1)
    return (shares @ x) @ weights[0], shares


def no_attention(x, weights):
    return (x @ weights[0]).relu() @ weights[1]


@pytest.mark.parametrize("function", [single_head, divided_last, with_weights, no_attention])
def test_what_is_cut_out(function):
    counter, arguments = Counter(), (torch.randn(2, 9, 16), torch.randn(3, 16, 16) / 4)
    assert_close(counter.compile(function)(*arguments), function(*arguments))
    assert (counter.kernels, counter.softmaxes) == ([int(function is not no_attention)], 0)


def gradients(model, run, *arguments):
    return torch.autograd.grad(run(*arguments).square().mean(), list(model.parameters()))


def test_training_with_inductor():
    model, x = Block(), torch.randn(2, 9, 32)
    compiled = torch.compile(model, backend="attnc", fullgraph=True)
    with torch.profiler.profile() as profile:
        assert_close(gradients(model, compiled, x), gradients(model, model, x))
    assert {"attnc::forward", "attnc::backward"} <= {event.name for event in profile.events()}


def test_training_with_dynamic_shapes():
    model, counter = Block(), Counter()
    compiled = counter.compile(model, dynamic=True)
    for shape, stance in ((3, 9, 32), "default"), ((4, 50, 32), "fail_on_recompile"):
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            assert_close(gradients(model, compiled, x), gradients(model, model, x))
    assert (counter.kernels[-1], counter.softmaxes) == (1, 0)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient / 2)


@torch.no_grad()
def frozen(x):
    return x.sin()


@pytest.mark.parametrize(
    ("around", "kernels"),
    [
        (lambda block, x: F.softplus(100 * block(x)) * frozen(block.out(x)) + block(x).detach(), 2),
        (lambda block, x: Halved.apply(block(x)), 0),
    ],
)
def test_what_changes_gradients_is_kept(around, kernels):
    model, counter, x = Block(), Counter(), torch.randn(2, 9, 32)
    assert_close(*[gradients(model, run, model, x) for run in (counter.compile(around), around)])
    assert counter.kernels == [kernels]


def test_a_checkpoint_replays_dropout():
    def checkpointed(x):
        return checkpoint(model, x, use_reentrant=False)

    model, x, found = Block(dropout=0.5), torch.randn(2, 9, 32), []
    for function, calls in (model, 1), (checkpointed, 2):
        compiled = Counter().compile(function, fullgraph=True)
        compiled(x)
        torch.manual_seed(0)
        with torch.profiler.profile() as profile:
            found.append(gradients(model, compiled, x))
        assert [event.name for event in profile.events()].count("attnc::forward") == calls
    assert_close(*found)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_transformers_train(implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    counter, ids = Counter(), torch.randint(50, (3, 11))
    losses = [run(ids, labels=ids).loss for run in (counter.compile(model), model)]
    assert_close(*[torch.autograd.grad(x, [*model.parameters()]) for x in losses])
    assert sum(counter.kernels) == 1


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
