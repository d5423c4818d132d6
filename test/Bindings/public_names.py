# RUN: %pytest %s
"""The package uses no private name of PyTorch, nor of any other library."""

import ast
import re
from pathlib import Path

import pytest

BINDINGS = Path(__file__).parents[2] / "lib/Bindings"
MODULES = sorted(BINDINGS.rglob("*.py"))
#: The public methods of a named tuple.
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    """The attributes that classes give themselves."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (x.name for x in node.body if isinstance(x, ast.FunctionDef))


def foreign_names(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).split(".")
            # An operator of ATen is named by its schema, which exported programs hold too.
            is_ours = owner[0] in ("self", "attnc") or owner[-1] == "aten"
            if not is_ours and (owner[0] == "torch" or node.attr not in own):
                yield node.attr
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                yield from path if path[0] != "attnc" else ()
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("getattr", "hasattr", "setattr", "attrgetter", "import_module")
        ):
            texts = [x.value for x in node.args if isinstance(x, ast.Constant)]
            yield from (name for text in texts for name in str(text).split(".") if name not in own)


def private_names(source, own):
    return sorted(filter(is_private, foreign_names(ast.parse(source), own)))


def test_python():
    own = NAMED_TUPLE.union(*[defined_in(ast.parse(path.read_text())) for path in MODULES])
    found = {path.name: private_names(path.read_text(), own) for path in MODULES}
    assert "_sdpa.py" in found
    # The back end of torch.compile hands the rest of a graph to Inductor, which has no other name.
    assert set(found.pop("backend.py", [])) <= {"_inductor"}
    assert {name: names for name, names in found.items() if names} == {}


def test_the_extension():
    sources = "".join(path.read_text() for path in BINDINGS.glob("*.cpp"))
    names = re.findall(r'(?:attr|import_|InternFromString)\("([\w.]+)"', sources)
    assert "is_neg" in names
    assert [x for name in names for x in name.split(".") if is_private(x)] == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._subclasses import FakeTensor",
        "from torch.utils import _pytree as pytree",
        "torch._C.Graph",
        "torch.autograd._ours",
        "tensor._version",
        "getattr(tensor, '_base')",
    ],
)
def test_the_scan_finds(source):
    assert private_names(source, {"_ours"})
