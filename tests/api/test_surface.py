"""Programs rely on all that `surface.txt` lists. Add to it; never change or remove an entry."""

import importlib
import inspect
from pathlib import Path

import typer.main

from embertier.api.index import Hits, Index
from embertier.cli.main import app

_MODULES = "", ".nn", ".optim", ".models", ".distributed", ".stream", ".compat.hps", ".plan"


def _signature(function):
    own = inspect.signature(function)
    public = [p.replace(annotation=p.empty) for n, p in own.parameters.items() if n[0] != "_"]
    return own.replace(parameters=public, return_annotation=own.empty)


def _entries(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{_signature(thing)}" if inspect.isfunction(thing) else name
        return
    if issubclass(thing, Exception):
        yield f"{name}({', '.join(own.__name__ for own in thing.__bases__)})"
        return
    ours = [vars(own) for own in thing.__mro__ if own.__module__.startswith("embertier")]
    is_given = thing.__name__.endswith(("Store", "Table", "Index", "Hits", "_t"))
    yield name if is_given else f"{name}{_signature(thing)}"
    for member in sorted({n for own in ours for n in own if n[0] != "_"}):
        own = getattr(thing, member)
        yield from _entries(f"{name}.{member}", getattr(own, "__func__", own))


def _commands(name, command):
    if hasattr(command, "commands"):
        for word, own in sorted(command.commands.items()):
            yield from _commands(f"{name} {word}", own)
    else:
        yield " ".join([name, *("/".join(own.opts + own.secondary_opts) for own in command.params)])


def surface():
    for suffix in _MODULES:
        module = importlib.import_module(f"embertier{suffix}")
        for name in module.__all__:
            yield from _entries(f"{module.__name__}.{name}", getattr(module, name))
    for kind in (Index, Hits):
        yield from _entries(kind.__name__, kind)
    yield from _commands("embertier", typer.main.get_command(app))


def test_the_public_surface_stays():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
