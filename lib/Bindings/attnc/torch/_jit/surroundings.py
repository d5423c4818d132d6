"""What a function reads besides its arguments: closures, globals, and the attributes of objects.

A trace holds only while these stay as they are, and checking that must be far cheaper than tracing.
"""

import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnc.torch._jit.obstacles import HiddenState
from attnc.torch._jit.symbolic_math import STAND_INS
from attnc.torch._jit.trees import CONSTANTS, is_variable
from attnc.torch._translator.function import Source
from attnc.torch._translator.tracing import is_plumbing

#: These read or change the state of the process.
_IMPURE_MODULES = {"random", "_random", "numpy.random", "time", "datetime", "os", "sys", "secrets"}
_IMPURE_NAMES = {"print", "input", "open", "globals", "eval", "exec"}
#: What these do to an object does not show in the names that code uses.
_REFLECTIVE_NAMES = {"getattr", "vars", "__dict__", "__getattr__"}
#: These are called without being named.
_IMPLICIT_NAMES = {"forward", "backward", *vars(torch.nn.Module())}
_UNCALLED_NAMES = {"__init__", "__new__", "__post_init__", "__repr__", "__str__", "__del__"}
_MAX_SLOTS = 100_000
_HAS_NO_STATE = (*CONSTANTS, np.ufunc, np.dtype, torch.finfo, torch.iinfo)
_MISSING = object()


class _Attributes:
    """Shows the attributes of a cell, a class or a function as the items of a container."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner)[name]
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


class Slot(NamedTuple):
    container: Any
    key: Any
    value: Any

    @property
    def place(self) -> tuple[int, Any]:
        is_view = isinstance(self.container, _Attributes)
        return id(self.container.owner if is_view else self.container), self.key

    def read(self) -> Any:
        try:
            return self.container[self.key]
        except (LookupError, AttributeError, ValueError):
            return _MISSING


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> frozenset[str]:
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    return frozenset(names.union(*(_names_in(x) for x in code.co_consts if type(x) is CodeType)))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _instructions(inner)


class _Search:
    """Follows the names in the user's code, and all the data in the objects of libraries."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.slots: dict[tuple[int, Any], Slot] = {}
        #: The slots whose values the function can reach.
        self.reached: set[tuple[int, Any]] = set()
        #: The containers whose keys matter.
        self.containers: list[Any] = []
        self.seen: dict[int, Any] = {}
        self._own_module = getattr(roots[0], "__module__", None) or ""
        self._names = set(_IMPLICIT_NAMES)
        self._waiting: dict[str, list[Slot]] = defaultdict(list)
        self._source: Source | None = None
        self._stack = [(root, True) for root in roots]
        while self._stack:
            value, is_named = self._stack.pop()
            if not isinstance(value, (Tensor, *_HAS_NO_STATE)) and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(value, is_named)
            if len(self.slots) > _MAX_SLOTS:
                raise HiddenState("it can reach too much data to check at each call", self._source)

    def _is_library(self, module: str) -> bool:
        """Such code is taken to have no state but that of its arguments."""
        if module == self._own_module and module.partition(".")[0] not in ("torch", "attnc"):
            return False
        file = getattr(sys.modules.get(module), "__file__", None)
        if file is None:
            return module in sys.builtin_module_names or module.startswith("torch")
        return is_plumbing(file) or "-packages/" in file

    def _watch(self, container: Any, key: Any) -> Slot:
        slot = Slot(container, key, Slot(container, key, None).read())
        return self.slots.setdefault(slot.place, slot)

    def _follow(self, slot: Slot, is_named: bool = True) -> None:
        self.reached.add(slot.place)
        self._stack.append((slot.value, is_named))

    def _follow_once_named(self, slot: Slot) -> None:
        is_special = slot.key.startswith("__") and slot.key not in _UNCALLED_NAMES
        if is_special or slot.key in self._names or self._names & _REFLECTIVE_NAMES:
            self._follow(self.slots.setdefault(slot.place, slot), not is_special)
        else:
            self._waiting[slot.key].append(slot)

    def _visit(self, value: Any, is_named: bool) -> None:
        if isinstance(value, (dict, list, set)):
            self.containers.append(value)
            places = range(len(value)) if isinstance(value, list) else ()
            for key in value if isinstance(value, dict) else places:
                self._follow(self._watch(value, key), is_named)
        elif isinstance(value, (tuple, frozenset)):
            self._stack += [(x, is_named) for x in value]
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, functools.cached_property):
            self._stack.append((value.func, True))
        elif isinstance(value, (MethodType, BuiltinFunctionType)):
            parts = getattr(value, "__func__", None), value.__self__
            self._stack += [(x, is_named) for x in parts]
        elif isinstance(value, (staticmethod, classmethod)):
            self._stack.append((value.__func__, True))
        elif isinstance(value, property):
            self._stack.append((value.fget, True))
        elif isinstance(value, functools.partial):
            self._stack += [(x, is_named) for x in (value.func, value.args, value.keywords)]
        elif isinstance(value, (ModuleType, type)):
            self._visit_namespace(value, is_named)
        else:
            self._visit_object(value, is_named)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if self._is_library(function.__globals__.get("__name__", "")):
            # A decorator holds the user's function.
            for cell in function.__closure__ or ():
                inner = Slot(_Attributes(cell), "cell_contents", None).read()
                self._stack += [(inner, False)] if callable(inner) else []
            return
        self._source = Source(code.co_filename, code.co_firstlineno, code.co_name)
        self._watch(_Attributes(function), "__code__")  # A notebook may reload it.
        for step in _instructions(code):
            is_impure = step.argval in _IMPURE_NAMES if step.opname == "LOAD_GLOBAL" else False
            if is_impure or step.opname == "STORE_GLOBAL" or step.argval == "manual_seed":
                line = step.positions.lineno if step.positions else None
                source = self._source._replace(line=line or code.co_firstlineno)
                raise HiddenState(f"its use of '{step.argval}' has side effects", source)
            if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                self._follow(self._watch(function.__globals__, step.argval))
            if step.opname == "IMPORT_NAME":
                self._stack.append((sys.modules.get(step.argval), True))
        for cell in function.__closure__ or ():
            self._follow(self._watch(_Attributes(cell), "cell_contents"))
        self._stack += [(x, True) for x in (function.__defaults__, function.__kwdefaults__)]
        self._stack += [(vars(function), True)] if vars(function) else []
        self._names |= _names_in(code)
        waiting, self._waiting = self._waiting, defaultdict(list)
        for slots in waiting.values():
            for slot in slots:
                self._follow_once_named(slot)

    def _visit_namespace(self, owner: ModuleType | type, is_named: bool) -> None:
        module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        if isinstance(owner, ModuleType) and module in _IMPURE_MODULES and is_named:
            raise HiddenState(f"it uses the module '{module}', which has state", self._source)
        if module == "numpy":
            self._follow_once_named(Slot(vars(owner), "random", np.random))
        if self._is_library(module):
            return
        container = _Attributes(owner) if isinstance(owner, type) else vars(owner)
        for key, value in list(vars(owner).items()):
            if callable(value) or not key.startswith("__"):
                self._follow_once_named(Slot(container, key, value))
        self._stack += [(base, False) for base in getattr(owner, "__bases__", ())]

    def _visit_object(self, value: Any, is_named: bool) -> None:
        kind = type(value)
        module = kind.__module__
        self._stack.append((kind, False))
        if "cython" in kind.__name__ and (value.__module__ or "").startswith("numpy.random"):
            self._stack.append((np.random, is_named))
        if module.startswith(("torch._ops", "typing", "logging")) or kind is object:
            return
        if hasattr(value, "cache_info") or not hasattr(value, "__dict__") or module == "random":
            if (is_named and not hasattr(kind, "__get__")) or hasattr(value, "cache_info"):
                raise HiddenState(f"it uses a {kind.__name__}, whose state is hidden", self._source)
        elif module.startswith("attnc.") and not isinstance(value, torch.nn.Module):
            self._stack.append((vars(value).get("__wrapped__"), True))
        else:
            self.containers.append(vars(value))
            is_library = self._is_library(module)
            for key in list(vars(value)):
                slot = self._watch(vars(value), key)
                if is_library:
                    self._follow(slot, key in self._names)
                else:
                    self._follow_once_named(slot)


class Surroundings:
    """A record of them. Tensors are inputs, and so are numbers at the `varying` places."""

    def __init__(self, roots: Sequence[Any], varying: Collection[tuple[int, Any]]) -> None:
        search = _Search(roots)
        self.inputs: list[Slot] = []
        self._fixed: list[Slot] = []
        for place, slot in search.slots.items():
            is_read = isinstance(slot.value, Tensor) and place in search.reached
            if is_read or (place in varying and _is_leaf(slot.value)):
                self.inputs.append(slot._replace(value=None))
            elif slot.value is not _MISSING:
                self._fixed.append(slot)
        self._containers = [(x, _copy(x)) for x in search.containers]
        #: The objects that were there before the call, by their ids.
        self.objects = set(search.seen)

    def read(self) -> list[Any] | None:
        """The values of the inputs, or None if anything else has changed."""
        for container, contents in self._containers:
            is_set = type(contents) is set
            if container != contents if is_set else len(container) != len(contents):
                return None
        try:
            for container, key, value in self._fixed:
                if (now := container[key]) is not value and not _is_same(now, value):
                    return None
            values = [container[key] for container, key, _ in self.inputs]
        except (LookupError, AttributeError, ValueError):
            return None
        return values if all(map(_is_leaf, values)) else None

    def changed_leaves(self) -> Iterable[tuple[int, Any]]:
        """The places of the numbers and tensors that are no longer as recorded."""
        for slot in self._fixed:
            if _is_leaf(slot.value) and not _is_same(slot.read(), slot.value):
                yield slot.place

    @contextmanager
    def restored(self, inputs: Sequence[Any], symbolic_math: bool) -> Iterator[None]:
        """Puts back all as it was recorded, with these inputs. Afterwards nothing has changed."""
        stand_ins = STAND_INS if symbolic_math else {}
        wanted = [x._replace(value=stand_ins.get(id(x.value), x.value)) for x in self._fixed]
        wanted += [slot._replace(value=x) for slot, x in zip(self.inputs, inputs, strict=True)]
        present = [slot._replace(value=slot.read()) for slot in wanted]
        contents = [(container, _copy(container)) for container, _ in self._containers]
        try:
            _write(self._containers, wanted)
            yield
        finally:
            _write(contents, present)


def _is_leaf(x: Any) -> bool:
    return isinstance(x, (Tensor, torch.SymInt, torch.SymFloat)) or is_variable(x)


def _copy(container: Any) -> Any:
    return next(kind for kind in (dict, list, set) if isinstance(container, kind))(container)


def _is_same(x: Any, y: Any) -> bool:
    if x is y or x is STAND_INS.get(id(y), y):
        return True
    return type(x) is type(y) and isinstance(x, CONSTANTS) and bool(x == y)


def _write(containers: Sequence[tuple[Any, Any]], slots: Sequence[Slot]) -> None:
    for container, contents in containers:
        has_keys = not isinstance(container, list)
        if len(container) != len(contents) or (has_keys and list(container) != list(contents)):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
    for slot in slots:
        if slot.value is not _MISSING and slot.read() is not slot.value:
            slot.container[slot.key] = slot.value
