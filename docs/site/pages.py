"""MkDocs' hooks: the README as the front page, and the reference from the code itself."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

import typer.main
from mkdocs.structure.files import File

from embertier.cli.main import app

ROOT = Path(__file__).parents[2]
MODULES = "", ".nn", ".optim", ".models", ".lightning", ".distributed", ".stream", ".plan"
MODULES += (".compat.hps",)
_LANGUAGES = {".py": "python", ".yaml": "yaml", "": "docker"}


def _call(name, thing):
    """Nothing for a class that only the library makes."""
    if name.endswith(("Error", "Store", "Table", "Index", "Hits", "_t")):
        return ""
    whole = inspect.signature(thing)
    public = [p.replace(annotation=p.empty) for n, p in whole.parameters.items() if n[0] != "_"]
    text = f"{name}{whole.replace(parameters=public, return_annotation=whole.empty)}"
    return f"```python\n{textwrap.fill(text, 88, subsequent_indent='    ')}\n```\n"


def _python():
    yield "# Python\n\nThese are all the public names. Any other may change without notice."
    for name in (f"embertier{suffix}" for suffix in MODULES):
        yield f"## {name}"
        for member in (module := importlib.import_module(name)).__all__:
            thing = getattr(module, member)
            yield f"\n### {name}.{member}\n\n{_call(member, thing)}"
            yield f"::: {thing.__module__}.{thing.__name__}\n"


def _commands(name, command):
    for word, part in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", part)
    if hasattr(command, "commands"):
        return
    yield f"\n## {name}\n\n{command.help}\n\n```sh\n{command.epilog.splitlines()[-1]}\n```\n"
    yield "| Option | Meaning | Default |\n| --- | --- | --- |"
    for given in command.params:
        is_flag = given.param_type_name == "option"
        title = ", ".join(given.opts + given.secondary_opts) if is_flag else given.metavar
        default = given.show_default if isinstance(given.show_default, str) else given.default
        yield f"| `{title}` | {given.help or ''} | {'' if default in (None, False) else default} |"


def on_files(files, config):
    options = "# Options of the commands", *_commands("embertier", typer.main.get_command(app))
    pages = {"python.md": "\n".join(_python()), "options.md": "\n".join(options)}
    pages["index.md"] = (ROOT / "README.md").read_text().replace("](docs/", "](")
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, page, config, files):
    """Files outside the manual are shown at the end of the page that links to them."""
    shown = {}

    def inward(link):
        if (path := ROOT / link[1]).is_dir():
            shown.update({file.name: file for file in sorted(path.glob("*.py"))})
            return "](#files)"
        shown[path.name] = path
        return f"](#{path.name.lower().replace('.', '')})"

    markdown = re.sub(r"\]\((?:\.\./)*((?:examples|deploy)(?:/[\w.]*)?)\)", inward, markdown)
    for name, path in shown.items():
        markdown += "\n## Files\n" * (name == next(iter(shown)))
        markdown += f"\n### {name}\n\n```{_LANGUAGES[path.suffix]}\n{path.read_text()}```\n"
    return markdown
