"""The public names and signatures are a promise: change one only with a step in the changelog."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jax_relax as rx

MODULES = ["jax_relax", "jax_relax.nnx", "jax_relax.linen"]
LAYERS = ["_core", "_kernels", "_methods", "_selection", "_losses", "_elementwise", "_order"]
LAYERS += ["_structures", "_attention", "_transforms", "_layers", "linen", "nnx"]
PACKAGE = Path(rx.__file__).parent

pytestmark = pytest.mark.quick


def signature(function):
    """Without annotations, which may be refined, or the addresses of default functions."""
    parameters = [
        p.replace(annotation=p.empty, default=... if is_opaque(p) else p.default)
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def is_opaque(parameter):
    return re.search(r" at 0x|<factory>", repr(parameter.default)) is not None


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield title + signature(value)
                continue
            yield title + signature(value.__init__) if value is not rx.Method else title
            ours = [c for c in value.__mro__ if c.__module__.startswith("jax_relax")]
            inherited = set() if value is rx.Method else {"setup", *vars(rx.Method)}
            inherited.update(getattr(value, "__dataclass_fields__", ()))
            for member in sorted({member for c in ours for member in vars(c)} - inherited):
                attribute = inspect.getattr_static(value, member)
                if member == "__call__" or (member[0] != "_" and inspect.isfunction(attribute)):
                    yield f"{title}.{member}{signature(attribute)}"
                elif member[0] != "_" and isinstance(attribute, property):
                    yield f"{title}.{member}"


def test_names_and_signatures_are_as_promised():
    promised = Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    assert list(surface()) == promised


@pytest.mark.parametrize("module", [*map(importlib.import_module, MODULES)], ids=MODULES)
def test_everything_public_is_meant_and_documented(module):
    assert {n for n in vars(module) if n[0] != "_"} - {"nnx", "linen"} == set(module.__all__)
    reference = "".join(page.read_text() for page in PACKAGE.parent.glob("docs/api*.md"))
    for name in module.__all__:
        assert ">>>" in getattr(module, name).__doc__, name
        assert f".{name}\n" in reference, name


def test_flax_and_optax_are_imported_only_when_they_are_first_used():
    code = "import sys, jax_relax as rx; assert not {'flax', 'optax'} & {*sys.modules}; rx.nnx.Gate"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_version_is_the_cited_one():
    assert f"\nversion: {rx.__version__}\n" in (PACKAGE.parent / "CITATION.cff").read_text()


def test_imports_run_one_way():
    for depth, layer in enumerate(LAYERS):
        for path in (PACKAGE / layer).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            imported = {m.split(".")[1] for m in modules if m.startswith("jax_relax")}
            assert imported <= set(LAYERS[: depth + 1]), path


def test_the_transforms_share_what_lies_below_them_and_nothing_of_each_other():
    shared = ["graph", "primitives", "tracing", "analysis", "following"]
    for depth, folder in enumerate([*shared, "diagnose", "relax", "expectation"]):
        for path in (PACKAGE / "_transforms" / folder).rglob("*.py"):
            imported = set(re.findall(r"from jax_relax\._transforms\.(\w+)", path.read_text()))
            assert imported <= {*shared[:depth], folder, "straight_through"}, path


def test_only_the_table_knows_a_primitive_by_name():
    for path in (PACKAGE / "_transforms").rglob("*.py"):
        assert not re.search(
            r'\.name(\.\w+\(| (==|!=|in|not in) )|\bname [=!]= "', path.read_text()
        ), path
