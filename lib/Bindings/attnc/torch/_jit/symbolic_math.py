"""Stand-ins for `math` and its functions, so that `math.log(length)` holds for every length."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch.fx.experimental import proxy_tensor

from attnc.torch._translator.graph import expression_of

_NAMES = ("sqrt", "exp", "log", "log2", "log10", "log1p", "pow", "tanh", "sin", "cos")


def _on_symbols(function: Callable[..., float]) -> Callable[..., Any]:
    def fold(_: type, *operands: Any) -> Any:
        is_known = all(x.is_number for x in operands)
        return sympy.Float(function(*map(float, operands))) if is_known else None

    # It prints as the call that evaluates it.
    attributes = {"eval": classmethod(fold), "is_real": True}
    applied = type(f"math.{function.__name__}", (sympy.Function,), attributes)

    def call(*operands: Any) -> Any:
        symbols = [x for x in operands if isinstance(x, (torch.SymInt, torch.SymFloat))]
        if not symbols:
            return function(*operands)
        example = function(*(x.node.hint if hasattr(x, "node") else x for x in operands))
        expression = applied(*map(expression_of, operands))
        result = symbols[0].node.shape_env.create_symfloatnode(expression, hint=example)
        if (mode := proxy_tensor.get_proxy_mode()) and isinstance(result, torch.SymFloat):

            def again() -> Any:
                return call(*operands)

            # A plan evaluates its expression, and only a second trace runs the node.
            proxy = mode.tracer.create_proxy("call_function", again, (), {})
            proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=mode.tracer)
        return result

    return call


_FUNCTIONS = {name: _on_symbols(getattr(math, name)) for name in _NAMES}

#: By the id of what each stands for.
STAND_INS: dict[int, Any] = {id(getattr(math, name)): x for name, x in _FUNCTIONS.items()}
STAND_INS[id(math)] = SimpleNamespace(**vars(math) | _FUNCTIONS)
