"""Stand-ins for `math` and NumPy, so that `math.log(length)` holds for every length."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental import proxy_tensor

from attnc.torch._translator.graph import expression_of

_NAMES = ("sqrt", "exp", "log", "log2", "log10", "log1p", "tanh", "sin", "cos")


def _on_symbols(function: Callable[..., float], original: Callable[..., Any]) -> Callable[..., Any]:
    def fold(_: type, *operands: Any) -> Any:
        is_known = all(x.is_number for x in operands)
        return sympy.Float(function(*map(float, operands))) if is_known else None

    # It prints as the call that evaluates it.
    attributes = {"eval": classmethod(fold), "is_real": True}
    applied = type(f"math.{function.__name__}", (sympy.Function,), attributes)

    def call(*operands: Any, **options: Any) -> Any:
        symbols = [x for x in operands if isinstance(x, (torch.SymInt, torch.SymFloat))]
        if not symbols:
            return original(*operands, **options)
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


class _Module:
    """Has all that a module has, but for some functions."""

    def __init__(self, module: ModuleType, functions: dict[str, Callable[..., Any]]) -> None:
        self._module = module
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


#: By the id of what each stands for.
STAND_INS: dict[int, Any] = {}
for _module in math, np:
    _functions = {x: _on_symbols(getattr(math, x), getattr(_module, x)) for x in _NAMES}
    STAND_INS |= {id(getattr(_module, name)): x for name, x in _functions.items()}
    STAND_INS[id(_module)] = _Module(_module, _functions)
