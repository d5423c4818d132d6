"""A formula as a drop-in: one kernel, with gradients, that stays whole under torch.compile."""

import ast
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

import attnc
from attnc.torch._autograd import differentiate
from attnc.torch._custom_ops import define_drop_in
from attnc.torch._formulas import LOADED_KERNELS, Form, Formula, compile_formula
from attnc.torch._jit.function import is_being_traced
from attnc.torch._operands import refuse_tangents, run_for_each
from attnc.torch._shortcuts import Plan, shortcuts

#: Constants of a kernel: None, booleans, finite numbers and strings.
Options = tuple[Any, ...]
Tensors = Sequence[Tensor | None]
#: The form of each tensor that is given, by its name.
Forms = tuple[tuple[str, Form], ...]


def is_inlined() -> bool:
    """Under attnc.jit, a layer joins the kernel of what surrounds it."""
    return not is_compiling() and is_being_traced()


class Layer:
    """Call it with the formula's tensors, of which any but the first may be None, and its options.

    Args:
        formula: It takes those tensors and then the options one by one, and gives a list.
        results: It takes the same, and gives empty tensors like the formula's.
        leading: For each tensor, the names of its first sizes, which each call chooses.
    """

    def __init__(
        self,
        formula: Callable[..., list[Tensor]],
        results: Callable[..., list[Tensor]],
        leading: Sequence[Sequence[str]],
    ) -> None:
        self._formula, self._results = formula, results
        self._leading = dict(zip(inspect.signature(formula).parameters, leading, strict=False))
        self._compile = lru_cache(LOADED_KERNELS)(self._compile_anew)
        self._translate = lru_cache(LOADED_KERNELS)(
            lambda *key: self._specialize(*key).translate(for_gradient=True)
        )
        self._shortcut = shortcuts(self._plan)
        tensors = ", ".join(f"Tensor? {name}" for name in self._leading)
        self._op: Callable[..., Any] = define_drop_in(
            f"{formula.__name__.strip('_')}_layer({tensors}, str options) -> Tensor[]",
            partial(self._unpack, self._run),
            partial(self._unpack, self._train),
            partial(self._unpack, lambda tensors, options: results(*tensors, *options)),
            lambda *arguments: run_for_each(self._op, *arguments),
        )

    def __call__(self, tensors: Tensors, options: Options) -> Sequence[Tensor]:
        if not is_dynamo_compiling():
            if (found := self._shortcut(*tensors, options)) is not None:
                return found if isinstance(found, tuple) else (found,)
            if is_inlined():
                return self._formula(*tensors, *options)
        refuse_tangents(tensors)
        results: list[Tensor] = self._op(*tensors, _spell(options))
        return results

    @staticmethod
    def _unpack(rule: Callable[[Tensors, Options], Any], *arguments: Any) -> Any:
        return rule(arguments[:-1], _parse(arguments[-1]))

    def _forms(self, tensors: Tensors) -> Forms:
        return tuple(
            (name, Form(x.dtype, (*leading[: x.dim()], *map(int, x.shape[len(leading) :]))))
            for (name, leading), x in zip(self._leading.items(), tensors, strict=True)
            if x is not None
        )

    def _specialize(self, forms: Forms, options: Options) -> Formula:
        def function(*given: Tensor) -> list[Tensor]:
            named = dict(zip(dict(forms), given, strict=True))
            return self._formula(*map(named.get, self._leading), *options)

        function.__name__ = self._formula.__name__
        return Formula(function, options, dict(forms))

    def _compile_anew(self, forms: Forms, options: Options, device: torch.device) -> attnc.Kernel:
        return compile_formula(*self._specialize(forms, options), device)

    def _plan(self, *arguments: Any) -> Plan:
        *tensors, options = arguments
        kernel = self._compile(self._forms(tensors), options, tensors[0].device)
        return Plan(kernel, [(i, x) for i, x in enumerate(tensors) if x is not None])

    def _run(self, tensors: Tensors, options: Options) -> list[Tensor]:
        kernel, inputs, _ = self._plan(*tensors, options)
        results = self._results(*tensors, *options)
        kernel(*[x for _, x in inputs], out=results)
        return results

    def _train(self, tensors: Tensors, options: Options) -> list[Tensor]:
        graph = self._translate(self._forms(tensors), options)
        given = [x for x in tensors if x is not None]
        return differentiate(graph, given, self._results(*tensors, *options))


def _spell(options: Options) -> str:
    """Unlike repr(), this makes Dynamo take a number for a constant."""
    return "".join([f"'{x}', " if isinstance(x, str) else f"{x}, " for x in options])


@lru_cache(LOADED_KERNELS)
def _parse(options: str) -> Options:
    return tuple(ast.literal_eval(options))
