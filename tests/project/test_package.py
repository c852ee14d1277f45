import ast
import importlib
import re

import pytest

from tests.support.programs import ROOT, python

SOURCE = ROOT / "src" / "antiloop"
LAYERS = [
    {"_errors"},
    {"_detection"},
    {"_core"},
    {"_formats"},
    {"_drivers"},
    {"rules", "testing", "http", "otel", "langchain", "proxy"},
    {"_cli"},
]
PUBLIC = [
    "antiloop",
    "antiloop.langchain",
    "antiloop.http",
    "antiloop.otel",
    "antiloop.proxy",
    "antiloop.rules",
    "antiloop.testing",
]


def layer_of(name):
    return next(rank for rank, names in enumerate(LAYERS) if name in names)


def test_imports_point_one_way():
    upwards = []
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        if own.startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("antiloop."):
                other = node.module.split(".")[1]
                if other != own and layer_of(other) >= layer_of(own):
                    upwards.append((path.name, node.module))
    assert upwards == []


@pytest.mark.parametrize("module", PUBLIC)
def test_every_export_is_in_the_api_page(module):
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    imported = importlib.import_module(module)
    assert [name for name in imported.__all__ if not (getattr(imported, name) and re.search(rf"`{name}\b", page))] == []


def test_importing_loads_no_model_class_and_no_sdk():
    loaded = python("-c", "import sys, antiloop, antiloop.http; list(antiloop.guard_sync(['a'])); print(*sys.modules)")
    unwanted = ("langchain_core.language_models", "langchain.", "langgraph", "openai", "anthropic", "ollama", "litellm")
    assert [name for name in loaded.split() if name.startswith(unwanted)] == []


@pytest.mark.parametrize(
    ("package", "statement", "extra"),
    [
        ("langchain", "from antiloop.langchain import RepetitionMiddleware", "langchain"),
        ("opentelemetry", "import antiloop.otel", "otel"),
    ],
)
def test_a_missing_extra_names_the_install_command(package, statement, extra):
    program = (
        f"import sys; sys.modules[{package!r}] = None\ntry: {statement}\nexcept ImportError as error: print(error)"
    )
    assert f'pip install "antiloop[{extra}]"' in python("-c", program)
