"""Trains a small language model with a custom attention, in attnc and in eager PyTorch.

    python examples/train.py [TEXT]    # needs matplotlib, and writes loss.png

The model reads bytes. Without a file, it learns the manual that comes with Python. Both runs start
from the same weights and see the same batches, so without dropout their losses differ by rounding.
"""

import argparse
import copy
import importlib.util
import math
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import attnc

Attention = Callable[..., Tensor]
HEADS, WIDTH, LAYERS = 4, 128, 2


def attention(q: Tensor, k: Tensor, v: Tensor, gates: Tensor, slopes: Tensor, p: float) -> Tensor:
    """Capped scores, which fade at a learned rate and by a gate that each token computes."""
    i = torch.arange(q.shape[-2], device=q.device)
    age = i[:, None] - i
    kept = F.logsigmoid(gates + 3).cumsum(-1)
    scores = 20 * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 20)
    scores = scores + kept[..., :, None] - kept[..., None, :] - slopes.exp()[:, None, None] * age
    return F.dropout(scores.masked_fill(age < 0, -math.inf).softmax(-1), p) @ v


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH + HEADS))
        self.slopes = nn.Parameter(torch.linspace(-1, -5, HEADS))
        self.join = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attention, dropout: float) -> Tensor:
        heads, gates = self.project(x).split([3 * WIDTH, HEADS], -1)
        q, k, v = heads.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = attend(q, k, v, gates.mT, self.slopes, dropout)
        x = x + self.join(heads.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.predict = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor, attend: Attention, dropout: float) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, attend, dropout)
        return self.predict(x)


def train(model: Model, attend: Attention, batches: Tensor, dropout: float) -> list[float]:
    """The loss of each step, in bits for each byte."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, seconds = [], []
    for batch in batches:
        begin = time.perf_counter()
        logits = model(batch[:, :-1], attend, dropout)
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item() / math.log(2))
        seconds.append(time.perf_counter() - begin)
    middle = sorted(seconds)[len(seconds) // 2]
    print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, {middle * 1e3:.0f} ms a step")
    return losses


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss, bits for each byte")
    for (name, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(losses, style, label=name)
    axes.legend()
    figure.savefig(path)
    print(f"wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", type=Path, help="any file of text")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--plot", default="loss.png", help="the picture's file, or '' for none")
    options = parser.parse_args()
    if min(options.steps, options.tokens, options.batch) < 1 or not 0 <= options.dropout < 1:
        parser.error("counts must be positive, and the dropout from 0 to below 1")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("the plot needs matplotlib; install it, or pass --plot=''")
    try:
        text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= options.tokens:
        parser.error(f"the text has {len(text)} bytes, but needs more than {options.tokens}")

    torch.manual_seed(0)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, options.tokens + 1, 1)
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))].long()
    model, curves = Model(), {}
    for name, attend in ("attnc", attnc.jit(attention, require_fusion=True)), ("eager", attention):
        print(f"{name}: ", end="", flush=True)
        curves[name] = train(copy.deepcopy(model), attend, batches, options.dropout)
    if options.plot:
        plot(curves, Path(options.plot))


if __name__ == "__main__":
    main()
