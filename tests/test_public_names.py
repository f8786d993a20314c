"""The Python names that the manual calls public."""

import inspect
import re
from dataclasses import fields, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from llamita.server.engine import Engine
from llamita.server.settings import Settings

SECTION = (Path(__file__).parents[1] / "docs/architecture.md").read_text().partition("## Public names")[2]
ROWS = re.findall(r"^\| `(llamita[\w.]*)` \| (.*) \|$", SECTION, re.MULTILINE)
PUBLIC = {module: re.findall(r"`(\w+)`", names) for module, names in ROWS}
RELEASED = {
    "llamita.server.engine": "Engine RequestError SamplingParams Sequence",
    "llamita.server.settings": "Settings",
    "llamita.server.cli": "main",
    "llamita.server.replicas": "app",
    "llamita.kernels.errors": "LlamitaError",
    "llamita.kernels.cpu.library": "load",
    "llamita.kernels.ops": "Backend Op Launch Norm Embed Linear RopeStore Attention Gather Sample",
    "llamita.kernels.registry": "BACKENDS",
    "llamita.kernels.torch_attention": "GatheredAttention Naive Sdpa causal_mask",
}
RELEASED_SETTINGS = """model device weights attention linear isa threads max_context max_batch max_queue kv_cache_mb
    prefix_cache speculate tuning_dir host port api_key cors_origins stream_interval_ms shutdown_seconds
    stall_seconds"""


@pytest.mark.parametrize("module", RELEASED)
def test_the_manual_keeps_every_released_name(module):
    assert set(RELEASED[module].split()) <= set(PUBLIC[module])


@pytest.mark.parametrize("module", PUBLIC)
def test_each_name_imports(module):
    if module.endswith("replicas") and not find_spec("ray"):
        pytest.skip("it needs the ray extra, and `make ray-check` deploys it")
    assert [name for name in PUBLIC[module] if not hasattr(import_module(module), name)] == []


def test_released_arguments_keep_their_places():
    released = RELEASED_SETTINGS.split()
    assert [each.name for each in fields(Settings)][: len(released)] == released
    assert list(inspect.signature(Engine).parameters)[:4] == ["runner", "text", "prefix_cache", "speculate"]


def test_weights_read_fp8_whether_or_not_they_were_given():
    unset, given = replace(Settings(), port=1), replace(Settings(weights="fp8"), port=1)
    assert unset == given and (unset.weights_for("int4"), given.weights_for("int4")) == ("int4", "fp8")
