"""The back end of torch.compile: attention becomes calls of kernels, and Inductor gets the rest."""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

import attnc
from attnc.torch._jit.call import Modes, find_oddity, numbers_of, with_autocast
from attnc.torch._jit.capture import check_functional
from attnc.torch._jit.launch import Launch
from attnc.torch._jit.partition import pin_quantized, pin_widths
from attnc.torch._jit.plan import Planner
from attnc.torch._jit.regions import find_regions
from attnc.torch._translator.decompositions import structural_decompositions
from attnc.torch._translator.graph import expression_of, find_active, find_obstacle, is_tensor
from attnc.torch._translator.tracing import Replay, Tracer, is_write

_LOG = logging.getLogger("attnc")

#: By a hash of their text, which Inductor's caches can key on.
_LAUNCHES: dict[str, Launch] = {}


def compile_backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    inner: Callable[..., Any] | None = None,
) -> Any:
    """For `torch.compile(model, backend="attnc")`. `mode` and `options` are Inductor's.

    Args:
        inner: A back end that takes the place of Inductor.
    """
    if inner is None:
        from torch._inductor import compile as inductor
        from torch._inductor import list_mode_options

        settings = (list_mode_options(mode) if mode else {}) | (options or {})
        inner = functools.partial(inductor, options=settings)
    if _rewrite_checkpoints(module) or not (rewritten := _try_to_rewrite(module, example_inputs)):
        return inner(module, example_inputs)
    # The new graph has the conversions.
    casts = Modes.now().autocast
    return _without(casts, with_autocast(casts, False, lambda: inner(rewritten, example_inputs)))


def _without(casts: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    def without_autocast(*inputs: Any) -> Any:
        return with_autocast(casts, False, lambda: run(*inputs))

    return without_autocast


def _try_to_rewrite(module: fx.GraphModule, inputs: Sequence[Any] | None) -> fx.GraphModule | None:
    try:
        return _rewrite(module, inputs)
    except Exception as error:  # Dynamo accepts much that make_fx does not.
        _LOG.info("attnc leaves a graph to Inductor: %s", error, exc_info=True)
        return None


def _rewrite_checkpoints(module: fx.GraphModule) -> bool:
    """A new trace would lose them, so each is rewritten by itself. Says whether there are any."""
    found, autocasts, has_gradients = False, 0, torch.is_grad_enabled()
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "").strip("_")
        autocasts += (name == "enter_autocast") - (name == "exit_autocast")
        has_gradients = node.args[0] if name == "set_grad_enabled" else has_gradients
        if name != "tag_activation_checkpoint" or not torch.is_grad_enabled():
            continue
        found, body = True, getattr(module, node.args[0].target)
        if has_gradients and not autocasts and (rewritten := _try_to_rewrite(body, None)):
            graph = fx.Graph()
            inputs = [graph.node_copy(x) for x in body.graph.find_nodes(op="placeholder")]
            run = _without(Modes.now().autocast, rewritten.forward)
            graph.output(graph.call_function(run, tuple(inputs)))
            body.graph = graph
    return found


def unwrap_floats(graph: fx.Graph) -> dict[int, torch.SymFloat]:
    """Dynamo wraps Python's floats in tensors. Makes the graph take them bare, at these places."""
    floats = {}
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        values = [user.meta.get("example_value") for user in node.users if user.target == "item"]
        is_wrapped = len(values) == len(node.users) > 0 and isinstance(values[0], torch.SymFloat)
        if is_wrapped and not has_free_unbacked_symbols(values[0]):
            floats[place] = values[0]
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)
    return floats


def _rewrite(module: fx.GraphModule, example_inputs: Sequence[Any] | None) -> fx.GraphModule:
    """Raises if the graph is best left as it is. The body of a checkpoint has no real inputs."""
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    trains = any(isinstance(x, Tensor) and x.grad_fn for x in values)
    has_bodies = any(isinstance(x, fx.GraphModule) for x in module.children())
    if trains and (has_bodies or not torch.is_grad_enabled()):
        raise NotImplementedError("it turns gradients on, or has an autograd.Function or a branch")
    tensors = [x for x in example_inputs or () if isinstance(x, Tensor)]
    if oddity := next(filter(None, map(find_oddity, tensors)), None):
        raise NotImplementedError(oddity)

    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    floats = unwrap_floats(graph)
    examples = [node.meta["example_value"] for node in graph.find_nodes(op="placeholder")]
    tracer = Tracer(next(x for x in examples if isinstance(x, Tensor)).fake_mode.shape_env, trains)
    if trains:
        tracer.table = structural_decompositions()
    stand_ins = [
        floats.get(place, tracer.alike(x) if isinstance(x, Tensor) else x)
        for place, x in enumerate(examples)
    ]
    modes, replay = Modes.now(), Replay(fx.GraphModule(module, graph))

    def run(*inputs: Any) -> Any:
        results = replay(*inputs)
        if Modes.now() != modes:
            raise NotImplementedError("it leaves a setting changed")
        return results

    traced = tracer.trace(run, stand_ins)
    check_functional(traced.graph)
    places = traced.graph.find_nodes(op="placeholder")
    inputs = dict(zip(places, example_inputs or examples, strict=True))
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    for write in filter(is_write, traced.graph.nodes):
        if storages.count(inputs[write.args[0]].untyped_storage().data_ptr()) > 1:
            raise NotImplementedError("it changes a tensor that shares memory with another")

    parameters = [node for node, x in inputs.items() if isinstance(x, torch.nn.Parameter)]
    is_ours = functools.cache(lambda node: not find_obstacle(node, tracer.sizes))
    learned = [node for node, x in inputs.items() if trains and getattr(x, "requires_grad", False)]
    active, launches = find_active(traced.graph.nodes, learned), []
    pin_quantized(list(filter(is_tensor, traced.graph.nodes)))
    for part in list(find_regions(traced.graph, parameters, is_ours)):
        pin_widths(part)
        try:
            launch = Launch("attention", part, tracer.sizes, require_fusion=True, active=active)
            launch.kernels()  # The backward one must fuse too.
            launches.append(launch)
        except attnc.CompileError as error:
            _LOG.info("attnc leaves a part of a graph to Inductor: %s", error)
    if not launches:
        raise NotImplementedError("it has no attention that fuses")

    def numbers(values: Sequence[Any]) -> list[Any]:
        return numbers_of([x.item() if i in floats else x for i, x in enumerate(values)])

    symbols = [expression_of(x) for x in numbers_of(stand_ins)]
    return Planner(symbols, launches, _as_op).rewrite(traced, numbers)


def _as_op(launch: Launch) -> Callable[..., Any]:
    if launch.derivative:  # It is made of ops already.
        return launch
    key = hashlib.sha256(f"{launch.signature}{launch.text}".encode()).hexdigest()
    _LAUNCHES.setdefault(key, launch)

    def call(*arguments: Any, shapes: Sequence[Sequence[int]]) -> Any:
        tensors = [x.detach() for x in arguments if isinstance(x, Tensor)]
        numbers = list(zip(arguments[len(tensors) :], launch.scalars, strict=True))
        integers = [x for x, size in numbers if size.is_integer]
        # In a tensor, a float is not specialised.
        one = functools.partial(torch.ones, (), dtype=torch.float64, device="cpu")
        floats = [one() * x for x, size in numbers if not size.is_integer]
        return _OP(key, tensors, integers, floats, [size for shape in shapes for size in shape])

    return call


def _shapes(launch: Launch, sizes: Sequence[int]) -> list[list[int]]:
    ahead = iter(sizes)
    return [list(islice(ahead, len(output.shape))) for output in launch.kernel.outputs]


def _run(
    key: str, tensors: list[Tensor], integers: list[int], floats: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    launch, whole, real = _LAUNCHES[key], iter(integers), iter(floats)
    numbers = [next(whole) if x.is_integer else next(real).item() for x in launch.scalars]
    return launch(*tensors, *numbers, shapes=_shapes(launch, sizes))


def _run_fake(key: str, *arguments: Any) -> list[Tensor]:
    return _LAUNCHES[key].allocate(_shapes(_LAUNCHES[key], arguments[-1]))


_LIBRARY = torch.library.Library("attnc", "FRAGMENT")
_LIBRARY.define(
    "kernel(str key, Tensor[] tensors, SymInt[] integers, Tensor[] floats, SymInt[] sizes)"
    " -> Tensor[]",
    tags=[torch.Tag.flexible_layout],
)
_OP = torch.ops.attnc.kernel.default
_LIBRARY.impl(_OP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_OP, _run_fake)
