"""Writes the textbook graph of an attention. Fusing it is the compiler's business."""

import torch

import attnc

ELEMENTS = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

#: The target for each compute capability, and for later ones up to the next.
_CHIPS = {80: "sm_80", 86: "sm_86", 87: "sm_80", 89: "sm_89", 90: "sm_90a"}
_CHIPS |= {91: "sm_90", 100: "sm_100", 120: "sm_120"}


def tensor_type(sizes: str | list[object], element: str) -> str:
    return f"tensor<{''.join(f'{size}x' for size in sizes)}{element}>"


def chip_for(capability: tuple[int, int]) -> str:
    # On a chip that is too old, the kernel says so.
    number = 10 * capability[0] + capability[1]
    return _CHIPS[max((known for known in _CHIPS if known <= number), default=80)]


class AttentionGraph:
    """Q·Kᵀ, then a chain of ops on the scores, then softmax and the product with V."""

    def __init__(self, dtype: torch.dtype, rank: int, width: int, value_width: int) -> None:
        #: The element type of the scores.
        self.real = "f64" if dtype == torch.float64 else "f32"
        #: The latest scores.
        self.scores = ""
        self._width = width
        self._rows: list[object] = ["?"] * (rank - 1)
        #: The type of Q and of K.
        self.keys = tensor_type([*self._rows, width], ELEMENTS[dtype])
        self._values = tensor_type([*self._rows, value_width], ELEMENTS[dtype])
        self._parameters = [f"%query: {self.keys}", f"%key: {self.keys}"]
        self._parameters += [f"%value: {self._values}"]
        self._lines: list[str] = []
        self.then(
            "attn.matmul %query, %key transpose_rhs grouped"
            f" : ({self.keys}, {self.keys}) -> !scores"
        )

    def parameter(self, name: str, spelling: str) -> str:
        self._parameters.append(f"%{name}: {spelling}")
        return f"%{name}"

    def add(self, op: str) -> str:
        """Appends an op, and returns the name of its result."""
        name = f"%t{len(self._lines)}"
        self._lines.append(f"{name} = {op}")
        return name

    def then(self, op: str) -> None:
        """Appends an op whose result is the new scores."""
        self.scores = self.add(op)

    def scale(self, is_given: bool) -> None:
        """By the next parameter, or else by 1/√width."""
        factor = self.number("scale") if is_given else f"{max(self._width, 1) ** -0.5:.17e}"
        self.then(f"attn.scale {self.scores} by {factor} : !scores")

    def number(self, name: str) -> str:
        """A parameter that takes one of Python's floats, in the type of the scores."""
        value = self.parameter(name, "f64")
        return value if self.real == "f64" else self.add(f"arith.truncf {value} : f64 to f32")

    def mask(self, how: str, operand: str, spelling: str) -> None:
        self.then(f"attn.mask {self.scores} {how} {operand} : !scores, {spelling}")

    def compile(
        self, device: torch.device, sinks: bool = False, log_sum_exp: bool = False
    ) -> attnc.Kernel:
        scores = tensor_type([*self._rows, "?"], self.real)
        if sinks:
            spelling = tensor_type("?", self.real)
            logits = self.parameter("sinks", spelling)
            weights = self.add(f"attn.softmax {self.scores} sink {logits} : !scores, {spelling}")
        else:
            weights = self.add(f"attn.softmax {self.scores} : !scores")
        values, rows = self._values, tensor_type(self._rows, self.real)
        product = f"attn.matmul {weights}, %value grouped : (!scores, {values}) -> {values}"
        results = {self.add(product): values}
        if log_sum_exp:
            results[self.add(f"attn.logsumexp {self.scores} : !scores -> {rows}")] = rows

        types = ", ".join(results.values())
        body = "\n  ".join([*self._lines, f"return {', '.join(results)} : {types}"])
        text = (
            f"!scores = {scores}\n"
            f"func.func @attention({', '.join(self._parameters)}) -> ({types}) {{\n  {body}\n}}\n"
        )
        is_gpu = device.type == "cuda"
        target = chip_for(torch.cuda.get_device_capability(device)) if is_gpu else "cpu"
        return attnc.compile(text, target=target)
