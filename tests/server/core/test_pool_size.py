"""The default KV pool fits the memory that the process may use."""

import logging

import pytest

from llamita.kernels.device import Device
from llamita.server.engine import Engine
from llamita.server.settings import Settings


@pytest.mark.parametrize(
    ("limit", "given", "megabytes"),
    [(8000, {}, 1024), (1600, {}, 787), (700, {}, 199), (700, {"kv_cache_mb": 1024}, 1024)],
)
def test_only_the_default_pool_shrinks(pristine, monkeypatch, caplog, limit, given, megabytes):
    monkeypatch.setattr(Device, "memory_budget", lambda device: (limit << 20, 300 << 20))
    pool = Engine.load(Settings(str(pristine), "cpu", **given)).runner.kv
    assert pool.blocks == (megabytes << 20) // pool.block_bytes
    assert ("LLAMITA_KV_CACHE_MB" in caplog.text) == (megabytes < 1024)


@pytest.mark.parametrize(("attention", "format"), [("auto", "int8"), ("naive:64,native", "bf16")])
def test_a_rule_that_widens_the_kv_says_so(model_folder, caplog, attention, format):
    with caplog.at_level(logging.INFO):
        assert Engine.load(Settings(attention=attention, device="cpu")).runner.kv.format == format
    assert ("is in bf16, which holds fewer tokens" in caplog.text) == (format == "bf16")
