"""Prints the lowest version that the package allows of each direct dependency, as requirements."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in map(Requirement, project["dependencies"]):
    floors = [each.version for each in requirement.specifier if each.operator == ">="]
    if not floors:
        raise SystemExit(f"pyproject.toml gives {requirement.name} no lowest version")
    print(f"{requirement.name}=={floors[0]}")
