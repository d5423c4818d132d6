"""The forward and the backward function of a graph, on one target."""

import re
import subprocess

from numerical import build

from harness.calls import Call


class Passes:
    def __init__(self, target, device, graph, library, flags):
        build(target, graph, library, [*flags, "--gradient"])
        command = ["attn-compile", "-", "-o", "-", "--emit=graph", "--gradient=forward", *flags]
        text = subprocess.check_output(command, input=graph.text, text=True)
        self.device, self.library, self.entry = device, str(library), graph.entry
        self.results = graph.results
        outputs = re.search(r"func.func.*?\) -> (.*?)( attributes .*)? \{$", text, re.M)[1]
        outputs = re.split(r", (?!attn\.)", outputs)
        self.is_saved = ["attn.saved" in output for output in outputs]

    def forward(self, inputs, threads=0, spread=False):
        """Gives the results, and what is saved."""
        outputs = self._run("forward", inputs, len(self.is_saved), threads, spread)
        saved = [x for x, is_saved in zip(outputs, self.is_saved, strict=True) if is_saved]
        return outputs[: self.results], saved

    def backward(self, inputs, count, threads=0, spread=False):
        return self._run("backward", inputs, count, threads, spread)

    def _run(self, name, inputs, count, threads, spread):
        with self.device.scope():
            call = Call(self.device, self.library, f"{self.entry}_{name}", inputs, count, spread)
            return call.run(threads)
