"""The Python names that the manual calls public."""

import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

SECTION = (
    (Path(__file__).parents[1] / "docs/architecture.md").read_text().partition("## Public names")[2]
)
ROWS = re.findall(r"^\| `(llamita[\w.]*)` \| (.*) \|$", SECTION, re.MULTILINE)
PUBLIC = {module: re.findall(r"`(\w+)`", names) for module, names in ROWS}


@pytest.mark.parametrize("module", PUBLIC)
def test_each_name_imports(module):
    if module.endswith("replicas") and not find_spec("ray"):
        pytest.skip("it needs the ray extra, and `make ray-check` deploys it")
    assert [name for name in PUBLIC[module] if not hasattr(import_module(module), name)] == []
