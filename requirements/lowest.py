"""Print the lowest version of each package that pyproject.toml accepts, but for torch's extra."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name] for name in ("serve", "redis", "kafka", "plot")]
for needs in (project["dependencies"], *extras):
    print(*(need.replace(">=", "==") for need in needs), sep="\n")
