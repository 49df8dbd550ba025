"""Everything public describes its arguments and has an example that works."""

import doctest
import inspect
import re
import runpy
import textwrap
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
from helpers import ROOT, TESTS, write
from torch import nn

from segue.config import catalog
from segue.config.loading import load

HANDED_OUT = runpy.run_path(str(ROOT / "scripts/write_surface.py"))["HANDED_OUT"]
MODULES = ["segue", "segue.toolkit", "segue.dist", *(["segue.mmengine"] if find_spec("mmengine") else [])]


def built_ins():
    for kind, entries in catalog.BUILT_IN.items():
        if kind != "experiment":  # A recipe is a YAML file, which is its own example.
            yield from ((f"{kind}:{name}", resolve_name(path)) for name, path in entries.items())


def exports():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                yield f"{module.__name__}.{name}", thing


def public():
    """Each class or function of Segue's own, under its first name."""
    labels = {}
    for label, thing in (*exports(), *built_ins()):
        if thing.__module__.startswith("segue."):
            labels.setdefault(thing, label)
    return {label: thing for thing, label in labels.items()}


PUBLIC = public()
SURFACE = (TESTS / "surface.txt").read_text()
METHODS = {name: resolve_name(name) for name in re.findall(r"^(segue\.[A-Z]\w*\.\w+)\(", SURFACE, re.MULTILINE)}


def section(thing, title):
    """The indented text under `title:` in its own docstring, never an inherited one."""
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)+)", inspect.cleandoc(thing.__doc__ or "") + "\n", re.MULTILINE)
    return textwrap.dedent(found[1]).strip() if found else ""


def arguments(thing):
    if thing.__init__ is Exception.__init__:
        return {"args"}  # `inspect` finds no signature for it.
    if thing.__init__ is nn.Module.__init__:
        return set()  # Its `*args` and `**kwargs` must be empty.
    return set(inspect.signature(thing).parameters) - {"self"}


@pytest.mark.parametrize("name", [name for name in PUBLIC | METHODS if name.removeprefix("segue.") not in HANDED_OUT])
def test_the_arguments_are_described(name):
    thing = (PUBLIC | METHODS)[name]
    described = re.findall(r"^\*{0,2}(\w+):\s+\S", section(thing, "Args"), re.MULTILINE)
    assert set(described) == arguments(thing)


@pytest.mark.parametrize("name", [*PUBLIC, *(name for name, method in METHODS.items() if section(method, "Example"))])
def test_the_example_works(name):
    thing = (PUBLIC | METHODS)[name]
    example = section(thing, "Example")
    assert example, "the docstring has no `Example:`"
    yaml, prompt, python = example.partition(">>>")
    if yaml:
        assert load(write("example.yaml", f"_base_: digits\n{yaml}\n")).stages
    if python:
        names = vars(inspect.getmodule(thing)).copy()
        test = doctest.DocTestParser().get_doctest(prompt + python, names, name, None, 0)
        report = []
        result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
        assert not result.failed, "".join(report)
