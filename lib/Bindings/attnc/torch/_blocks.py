"""One block of a large attention at a time: some of its queries against some of its keys."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnc
from attnc.torch._autograd import Derivative
from attnc.torch._capture import call, stand_ins
from attnc.torch._flex import place_captured
from attnc.torch._formulas import (
    DROPOUT_FORMS,
    LOADED_KERNELS,
    Form,
    Formula,
    Operands,
    compile_formula,
    drop,
    score_dtype,
    scores_of,
    weigh,
)
from attnc.torch._operands import as_tensor, dropout_inputs
from attnc.torch._program import Program
from attnc.torch._translator.ops import mask_scores, product

#: The positions of a block's first query and first key, and a number that no other block has.
Place = tuple[int, int, int]


class Blocks(NamedTuple):
    """All that decides the kernels."""

    operands: Operands
    program: str
    has_dropout: bool

    @staticmethod
    def of(
        query: Tensor,
        value: Tensor,
        is_causal: bool,
        score_mod: Any,
        mask_mod: Any,
        rate: float,
        scale: Any,
    ) -> tuple["Blocks", list[Any]]:
        """Also gives the inputs that all blocks share."""

        def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
            return j <= i if mask_mod is None else (j <= i) & mask_mod(b, h, i, j)

        operands = Operands.of(query, value)
        scalars = stand_ins(score_dtype(query.dtype), query.device)
        score = call(score_mod, scalars[:5])
        keep = call(causal if is_causal else mask_mod, scalars[5:])
        record, dropout = scalars[0].record, dropout_inputs(rate, query)
        inputs = [as_tensor(operands.usual_scale if scale is None else scale)]
        inputs += [*place_captured(record.tensors, query), *record.integers]
        inputs += [*map(as_tensor, record.floats), *(dropout if rate else ())]
        return Blocks(operands, record.program(score, keep), bool(rate)), inputs

    def zeros(self, *shape: int) -> Tensor:
        """To sum over blocks in."""
        dtype = score_dtype(self.operands.dtype)
        return torch.zeros(shape, dtype=dtype, device=self.operands.device)

    def merge_into(
        self, out: Tensor, lse: Tensor, operands: Sequence[Tensor], inputs: list[Any], place: Place
    ) -> None:
        """Makes the output and the log-sum-exp of some queries take in more keys."""
        part, own = _compile(self)(*self._arguments(operands, inputs, place))
        total = torch.logaddexp(lse, own)
        shift = total.masked_fill(total.isneginf(), 0)
        out.mul_((lse - shift).exp()[..., None]).addcmul_(part, (own - shift).exp()[..., None])
        lse.copy_(total)

    def describe_rows(self, out: Tensor, lse: Tensor, cotangent: Tensor) -> list[Tensor]:
        """What `gradients` needs of each query, given the results over all keys."""
        projection = (out.to(lse.dtype) * cotangent).sum(-1)
        return [lse.masked_fill(lse.isneginf(), 0), cotangent, -projection]

    def gradients(
        self,
        operands: Sequence[Tensor],
        inputs: list[Any],
        place: Place,
        rows: list[Tensor],
        wrt: Sequence[int],
    ) -> Sequence[Tensor]:
        """A block's share of them.

        With the log-sum-exp L held fixed, P = exp(S - L) needs no other block. The softmax's
        dS = P (dP - dO·O) is then the gradient of P V under dO, plus that of ΣP under -dO·O.
        """
        gradient = Derivative(_translate_backward(self), self.operands.device, wrt, [0, 1]).load()
        arguments = [*self._arguments(operands, inputs, place), rows[0]]
        outputs = gradient.forward(*arguments) if gradient.saved else ()
        terms = gradient.backward(*arguments, *(outputs[i] for i in gradient.saved), *rows[1:])
        return list(terms)

    def _arguments(self, operands: Sequence[Tensor], inputs: list[Any], place: Place) -> list[Any]:
        if self.has_dropout:
            inputs = [*inputs[:-1], inputs[-1] + place[2]]
        return [*operands, *inputs, *place[:2]]

    def formula(self, is_backward: bool) -> Formula:
        operands, program = self.operands, Program(self.program)
        own, real = program.forms([]), score_dtype(operands.dtype)
        dropping = DROPOUT_FORMS if self.has_dropout else {}

        def block(query: Tensor, key: Tensor, value: Tensor, scale: float, *rest: Any) -> Any:
            captured, rest = rest[: len(own)], rest[len(own) :]
            dropout, rest = rest[: len(dropping)], rest[len(dropping) :]
            scores, keep = program.apply(scores_of(query, key, scale), captured, rest[:2])
            if is_backward:
                weights = (scores - rest[2][..., None]).exp()
                weights = weights if keep is None else torch.where(keep, weights, 0)
                return [weigh(drop(weights, dropout), value), weights.sum(-1)]
            scores = scores if keep is None else mask_scores(scores, keep)
            weights = drop(scores.softmax(-1), dropout)
            return [product(weights, value, True, real), scores.logsumexp(-1)]

        forms = operands.forms() | {"scale": float} | own | dropping
        forms |= {"first_query": int, "first_key": int}
        if is_backward:
            forms["lse"] = Form(real, (*operands.batch, "heads", "queries"))
        return Formula(block, self.program, forms)


@lru_cache(LOADED_KERNELS)
def _compile(blocks: Blocks) -> attnc.Kernel:
    return compile_formula(*blocks.formula(is_backward=False), blocks.operands.device)


@lru_cache(LOADED_KERNELS)
def _translate_backward(blocks: Blocks) -> str:
    return blocks.formula(is_backward=True).translate(for_gradient=True)
