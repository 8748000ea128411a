"""Programs rely on all that `surface.txt` lists. Add to it; never change or remove an entry."""

import importlib
import inspect
from pathlib import Path

import typer.main

import embertier
from embertier import errors
from embertier.api import index
from embertier.cli.main import app

_MODULES = "", ".nn", ".optim", ".models", ".distributed", ".stream", ".compat.hps", ".plan"
_MODULES += (".lightning",)


def _signature(function):
    part = inspect.signature(function)
    public = [p.replace(annotation=p.empty) for n, p in part.parameters.items() if n[0] != "_"]
    return part.replace(parameters=public, return_annotation=part.empty)


def _entries(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{_signature(thing)}" if inspect.isfunction(thing) else name
        return
    if issubclass(thing, Exception):
        yield f"{name}({', '.join(part.__name__ for part in thing.__bases__)})"
        return
    ours = [vars(part) for part in thing.__mro__ if part.__module__.startswith("embertier")]
    is_given = thing.__name__.endswith(("Store", "Table", "Index", "Hits", "_t"))
    yield name if is_given else f"{name}{_signature(thing)}"
    for member in sorted({n for part in ours for n in part if n[0] != "_"}):
        part = getattr(thing, member)
        yield from _entries(f"{name}.{member}", getattr(part, "__func__", part))


def _commands(name, command):
    if hasattr(command, "commands"):
        for word, part in sorted(command.commands.items()):
            yield from _commands(f"{name} {word}", part)
    else:
        yield " ".join(
            [name, *("/".join(part.opts + part.secondary_opts) for part in command.params)]
        )


def surface():
    for suffix in _MODULES:
        module = importlib.import_module(f"embertier{suffix}")
        for name in module.__all__:
            yield from _entries(f"{module.__name__}.{name}", getattr(module, name))
    yield from _commands("embertier", typer.main.get_command(app))


def test_the_public_surface_stays():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_classes_and_errors_that_calls_give_are_exported():
    for module in (errors, index):
        classes = inspect.getmembers(module, inspect.isclass)
        for name in (name for name, kind in classes if kind.__module__ == module.__name__):
            assert getattr(embertier, name) is getattr(module, name)
