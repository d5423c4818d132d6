# REQUIRES: torch
# RUN: %python %s
# RUN: %simulate %python %s --target=sm_80 --first=4 --cases=1
"""Random score_mods and mask_mods of every dtype, against eager PyTorch on whole tensors.

A compile is most of the cost, so one kernel holds several cases, and the batch index picks one.
"""

import argparse
import random
import sys

import torch

import attnc
from attnc.torch import _flex, flex_attention

SCORES, MASKS = 8, 4
HEADS, KEYS, WIDTH = 3, 80, 16
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS]
NUMBERS = [0, 1, 2, 3, 5, 7, 14, 60, 127, 200, -1, -3, -16, 70000, 2**31 - 1, 2**40 + 1, True]
NUMBERS += [0.2, 0.1, 0.5, 1.0, -2.5, 1 / 3, 7.3, 300.7, 1e-6, -1e5, 1.7e9]

# PyTorch gives these exactly, so we must too. x, y and z are tensors, n is a number, and w either.
INFIX = "+ - * / // % & | ^ << >> < <= > >= == !="
RULES = [f"({a} {op} {b})" for op in INFIX.split() for a, b in ("xy", "xn", "nx")]
RULES = [rule.replace("x", "{x}").replace("y", "{y}").replace("n", "{n}") for rule in RULES]
RULES += [f"{{x}}.to(torch.{dtype})" for dtype in DTYPES]
UNARY = "abs neg sign floor ceil round trunc frac square reciprocal relu logical_not bitwise_not"
RULES += [f"{{x}}.{name}()" for name in [*UNARY.split(), "isnan", "isinf", "isfinite"]]
BINARY = "minimum maximum logical_and logical_or logical_xor type_as"
RULES += [f"{{x}}.{name}({{y}})" for name in BINARY.split()]
RULES += [
    "torch.fmod({x}, {w})",
    "torch.div({x}, {w}, rounding_mode='trunc')",
    "torch.div({x}, {w}, rounding_mode='floor')",
    "torch.where({z}.bool(), {x}, {w})",
    "torch.where({z} > 2, {n}, {x})",
    "{x}.where({z}.bool(), {y})",
    "{x}.masked_fill({z}.bool(), {n})",
    "{x}.clamp(min={w})",
    "{x}.clamp(-3, {n})",
    "{x}.to({y}.dtype)",
    "torch.add({x}, {y}, alpha=2)",
    "torch.full_like({x}, {n})",
    "({x} ** 2)",
    "({x}.long() ** 5)",
    "({x}.long() ** ({y}.long() % 7 - 1))",
    "(2 ** {x}.long())",
    "(5.0 ** ({x}.long() % 8)).long()",
    "torch.exp2({x}.long() % 20 - 5).ceil()",
    "torch.log2({x}.long() % 64 + 1).floor()",
    "{table}[{x}.long() % KEYS]",
    "{table}[{x}.int() % (2 * KEYS) - KEYS]",
    "{grid}[h, {x}.long().clamp(-KEYS, KEYS - 1)]",
]
# These are good to their last bits only, so one can only be a case's last step.
FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tanh sinh cosh atan asin erf"
ENDINGS = [f"torch.{name}({{}})" for name in [*FUNCTIONS.split(), "sigmoid", "asinh"]]
ENDINGS += ["1.5 ** {}", "{}.abs() ** 0.3", "torch.atan2({}, s + 0.1)"]
ENDINGS += [f"torch.nn.functional.{name}({{}})" for name in ("silu", "softplus", "leaky_relu")]


def table(dtype, shape, generator):
    dtype = getattr(torch, dtype)
    small = torch.randint(-9, 10, shape, generator=generator)
    noise = torch.randn(shape, generator=generator, dtype=torch.float64)
    if dtype.is_floating_point:
        large = 1.7e9 + 40 * noise if dtype == torch.float64 else 30 * noise
    else:
        large = torch.randint(-(2**62), 2**62, shape, generator=generator)
    values = torch.where(torch.rand(shape, generator=generator) < 0.6, small.to(large.dtype), large)
    return noise > 0 if dtype == torch.bool else values.to(dtype)


class Problem:
    def __init__(self, seed):
        self.random, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.dtype = getattr(torch, FLOATS[seed % 4])
        # Few queries take the decode schedule.
        queries = self.random.choice([2, 37, 37])
        # Whole numbers make the scores exact.
        self.q, self.k = (
            torch.randint(-1, 2, (SCORES, HEADS, n, WIDTH), generator=generator).to(self.dtype)
            for n in (queries, KEYS)
        )
        scores = self.q.double() @ self.k.double().mT / 4
        at = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        real = torch.promote_types(self.dtype, torch.float32)
        self.captured = {"torch": torch, "KEYS": KEYS}
        self.whole = dict(zip("sbhij", (scores.to(real), *at), strict=True))
        for name in DTYPES:
            self.captured[f"table_{name}"] = table(name, (KEYS,), generator)
            self.captured[f"grid_{name}"] = table(name, (HEADS, KEYS), generator)
            self.captured[f"one_{name}"] = table(name, (), generator)
            # FlexAttention promotes a tensor of rank 0 as it does the arguments.
            self.whole[f"one_{name}"] = self.captured[f"one_{name}"].expand(scores.shape)

    def evaluate(self, source):
        return eval(source, self.captured | self.whole)

    def leaf(self, has_score):
        choice, name = self.random.choice, self.random.choice(DTYPES)
        leaves = ["i", "j", "j", "(i - j)", "h", f"table_{name}[j]", f"table_{name}[i - j]"]
        leaves += [f"table_{name}[j]", f"grid_{name}[h, {choice('ij')}]", f"grid_{name}[-1, j]"]
        return choice([*leaves, f"one_{name}", *["s"] * 2 * has_score])

    def expression(self, depth, has_score):
        """One that PyTorch accepts and defines."""
        if not depth:
            return self.leaf(has_score)
        x = self.expression(depth - 1, has_score)
        while True:
            y = self.expression(self.random.randrange(depth), has_score)
            n, name = f"({self.random.choice(NUMBERS)})", self.random.choice(DTYPES)
            rule = self.random.choice(RULES)
            parts = {"y": y, "z": self.leaf(has_score), "n": n, "w": self.random.choice([y, n])}
            source = rule.format(x=x, table=f"table_{name}", grid=f"grid_{name}", **parts)
            try:
                value = self.evaluate(source)
            except (RuntimeError, TypeError):
                continue
            if self.is_defined(rule, value, x, y, n):
                return source

    def is_defined(self, rule, value, x, y, n):
        # PyTorch's vector and scalar loops round a quotient of 16-bit floats differently.
        if ("//" in rule or "rounding_mode" in rule) and value.dtype.itemsize == 2:
            return not value.is_floating_point()
        # Its kernels shift booleans, but its capture refuses to.
        if "<<" in rule or ">>" in rule:
            return "True" not in n and all(self.evaluate(v).dtype != torch.bool for v in (x, y))
        if ".long()" in rule or ".int()" in rule:
            value = value.int()
        elif ".to(" not in rule and "type_as" not in rule:
            return True
        if value.is_floating_point() or value.dtype == torch.bool:
            return True
        limits, values = torch.iinfo(value.dtype), map(self.evaluate, (x, y))
        floats = [v.double() for v in values if v.is_floating_point()]
        return all(((v >= limits.min) & (v < limits.max)).all() for v in floats)

    def score_case(self, on_gpu):
        """A source, and its tolerance. Its value is small, and shows the expression's last bits."""
        source = self.expression(self.random.randint(1, 3), has_score=True)
        if not self.evaluate(source).is_floating_point():
            return f"({source}.long() % 251) / 100", 0
        if self.random.random() < 0.7:
            return f"({source}.double() * 1048573 % 2.5).nan_to_num(-1)", 0
        if on_gpu and torch.float64 in (self.evaluate(source).dtype, self.dtype):
            return f"{source}.double().nan_to_num(-1).clamp(-2, 1).exp()", 1e-12
        source = f"({self.random.choice(ENDINGS).format(source)})"
        tolerance = 4 * torch.finfo(self.evaluate(source).dtype).eps
        return f"{source}.double().nan_to_num(-1).clamp(-2, 2)", tolerance

    def mask_case(self):
        """One that hides some keys and not others."""
        while True:
            source = self.expression(self.random.randint(1, 3), has_score=False)
            values = self.evaluate(source)
            if values.dtype != torch.bool:
                bound = values.nanmedian().item()
                source = f"({source} {self.random.choice(['<', '>=', '<=', '!='])} {bound})"
            if not source.endswith(("nan)", "inf)")):
                share = self.evaluate(source).float().mean()
                if 0.1 < share < 0.98:
                    return source


def check(seed, on_gpu):
    """The number of cases, and a line for each that is wrong."""
    problem = Problem(seed)
    scores, tolerances = zip(*[problem.score_case(on_gpu) for _ in range(SCORES)], strict=True)
    # The compiler can solve a mask for its intervals only if it stands alone.
    masks = [problem.mask_case() for _ in range(problem.random.choice([1, MASKS, MASKS]))]
    score = "s"
    for index, case in enumerate(scores):
        score = f"torch.where(b == {index}, ({case}).to(s.dtype), {score})"
    mask = " | ".join(f"(b % {len(masks)} == {index}) & {x}" for index, x in enumerate(masks))

    q, k = problem.q, problem.k
    identity = torch.eye(KEYS, dtype=q.dtype).expand(SCORES, HEADS, -1, -1)
    score_mod = eval(f"lambda s, b, h, i, j: {score}", problem.captured)
    mask_mod = eval(f"lambda b, h, i, j: {mask}", problem.captured)
    weights, lse = flex_attention(q, k, identity, score_mod, mask_mod=mask_mod, return_lse=True)

    keep, expected = problem.evaluate(mask), problem.evaluate(score)
    found = weights.double().log() + lse[..., None]
    rounding = max(3 * torch.finfo(q.dtype).eps, 1e-5)
    faults = []
    for b, case in enumerate(scores):
        if not torch.equal(weights[b] != 0, keep[b]):
            faults.append(f"seed {seed}: mask {masks[b % len(masks)]}")
        elif not ((found - expected)[b][keep[b]].abs() <= rounding + tolerances[b]).all():
            faults.append(f"seed {seed}: score {case}")
    return SCORES + len(masks), sorted(set(faults))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30, help="at least this many")
    parser.add_argument("--first", type=int, default=0, help="the first kernel's seed")
    parser.add_argument("--target", default="cpu", help="or a chip, such as the simulator's")
    options = parser.parse_args()
    if options.target != "cpu":
        from through_gpu import compile_for

        attnc.compile = compile_for(options.target)
        _flex._shortcut = lambda *_: None
    seed, cases, wrong = options.first, 0, 0
    while cases < options.cases:
        count, faults = check(seed, options.target != "cpu")
        for fault in faults:
            print(fault, flush=True)
        seed, cases, wrong = seed + 1, cases + count, wrong + len(faults)
    print(f"{cases} cases in {seed - options.first} kernels, {wrong} wrong")
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
