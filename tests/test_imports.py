"""What may import what. Imports inside functions and for type checking count too."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(["llamita", *file.with_suffix("").parts]).removesuffix(".__init__"): file
    for top in ("kernels", "model", "server")
    for file in (each.relative_to(ROOT) for each in (ROOT / top).rglob("*.py"))
}


def imported_by(file):
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (FILES.get(each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield FILES.get(f"{node.module}.{each.name}") or FILES.get(node.module)


def test_no_files_or_sibling_folders_import_each_other():
    """An import counts between the two paths where they part, so any cycle of files shows as one of siblings."""
    graph = defaultdict(set)
    for file in FILES.values():
        for other in set(imported_by(file)) - {None, file}:
            depth = 1 + next(at for at, part in enumerate(file.parts) if part != other.parts[at])
            graph["/".join(file.parts[:depth])].add("/".join(other.parts[:depth]))
    assert "kernels" in graph["model"]
    TopologicalSorter(graph).prepare()  # its error lists the cycle


def test_the_cache_command_loads_no_torch():
    script = "import sys, llamita.server.commands.cache; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
