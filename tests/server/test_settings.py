"""Settings, the page that lists them, and the default thread count."""

import argparse
import os
import re
from dataclasses import fields
from pathlib import Path

import pytest

from llamita.kernels.dispatch.rules import Rule
from llamita.kernels.errors import LlamitaError
from llamita.kernels.registry import BACKENDS
from llamita.kernels.system import fast_cores, usable_cores, usable_memory
from llamita.model.sources.random_weights import SHAPES
from llamita.server.loading.engines import device_for
from llamita.server.settings import FIELDS, HOSTS, ORIGINS, Settings, add_flags, flag, variable

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "settings.md").read_text()


def read(*flags, **variables):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return Settings.read(
        {variable(name): value for name, value in variables.items()}, parser.parse_args(flags)
    )


def test_the_page_lists_every_setting_as_the_code_has_it():
    rows = []
    for name, each in FIELDS.items():
        text = str(each.default).lower() if isinstance(each.default, bool) else each.default
        default = "unset" if each.default in (None, ()) else f"`{text}`"
        rows.append(f"| `{variable(name)}` | {default} | {each.title} | {each.description} |")
    assert re.findall(r"^\| `LLAMITA_.*", PAGE, re.MULTILINE) == rows, (
        "The rows should be:\n" + "\n".join(rows)
    )


def test_the_page_lists_every_backend():
    listed = re.findall(r"^\| (attention|linear) \| `(\w+)`", PAGE, re.MULTILINE)
    assert listed == [(kind, name) for kind, names in BACKENDS.items() for name in names]


def test_the_manual_and_the_deployment_files_name_only_settings_and_rules_that_exist():
    known = {variable(each.name) for each in fields(Settings)}
    for file in (
        *ROOT.glob("docs/*.md"),
        ROOT / "README.md",
        ROOT / "Dockerfile",
        ROOT / "server/replicas.yaml",
    ):
        assert set(re.findall(r"LLAMITA_[A-Z_]+", file.read_text())) <= known, file
    for kind, rule in re.findall(
        r"(?:--|LLAMITA_)(attention|linear)[ =]([\w:,]+)", PAGE, re.IGNORECASE
    ):
        assert Rule.parse(kind.lower(), rule).names


def test_a_flag_beats_its_variable_and_a_variable_the_default():
    settings = read(
        "--max-batch", "3", "--prefix-cache", max_batch="nonsense", port="81", prefix_cache="off"
    )
    assert (settings.max_batch, settings.port, settings.prefix_cache, settings.max_queue) == (
        3,
        81,
        True,
        256,
    )


def test_names_ignore_case_and_surrounding_spaces():
    settings = read(
        weights=" BF16 ", device="CPU", prefix_cache="False\r", cors_origins="http://a, http://b,"
    )
    assert (settings.weights, settings.device, settings.prefix_cache) == ("bf16", "cpu", False)
    assert settings.cors_origins == ("http://a", "http://b")


def test_an_empty_variable_is_unset():
    assert (
        read(**{each.name: "" for each in fields(Settings) if each.name != "api_key"}) == Settings()
    )
    assert read(weights=" ").weights is None


def test_origins_are_read_as_browsers_send_them():
    origins = read(
        cors_origins="http://localhost:3000/, HTTPS://A:443, http://b:80, https://c:80, *"
    ).cors_origins
    assert origins == ("http://localhost:3000", "https://a", "http://b", "https://c:80", "*")


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("weights", "f32", "one of fp8, bf16, int8, fp6, int5, int4"),
        ("threads", "0", "a whole number from 1 to 1024"),
        ("max_batch", "2.5", "a whole number from 1 to 1024"),
        ("max_queue", "-1", "a whole number from 0 up"),
        ("kv_cache_mb", "1G", "a number from 0 up"),
        ("kv_cache_mb", "nan", "a number from 0 up"),
        ("shutdown_seconds", "inf", "a number from 0 up"),
        ("prefix_cache", "maybe", "true or false"),
        ("port", "127.0.0.1:8000", "a whole number from 0 to 65535"),
        ("cors_origins", "localhost:3000", ORIGINS.description),
        ("cors_origins", "http://a/chat", ORIGINS.description),
        ("cors_origins", "https://*.a", ORIGINS.description),
        ("allowed_hosts", "https://a.example", HOSTS.description),
        ("api_key", "", "text that is not empty"),
        (
            "api_key",
            " ",
            "text that is not empty",
        ),  # a secret that failed to load must not open the server
    ],
)
def test_a_bad_value_names_the_setting_and_the_valid_values(name, value, valid):
    with pytest.raises(LlamitaError) as error:
        read(**{name: value})
    assert str(error.value) == f"{variable(name)} ({flag(name)}) is {value!r}: use {valid}"


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *(
            (key, "api_key")
            for key in (
                *("LLAMITA_APIKEY", "LLAMITA_API-KEY", "LLAMITA_API_KEYS", "LLAMITA_API_KEY_FILE"),
                *("LLAMITA_KEY", "llamita_api_key", "LAMITA_API_KEY", "LLAMITAAPI_KEY"),
            )
        ),
        ("LLAMITA_MAX_BACTH", "max_batch"),
        ("LLAMITA_PROT", "port"),
        ("LLAMITA_WEIGHT", "weights"),
    ],
)
def test_a_near_miss_of_a_name_is_an_error(key, meant):
    with pytest.raises(LlamitaError, match=f"{key} is not a setting; is it {variable(meant)}"):
        Settings.read({key: "1"})


@pytest.mark.parametrize("name", ["dependent_launch", "tuning_dir", "version", "home", "url"])
def test_a_former_setting_or_an_unrelated_name_gets_a_warning(caplog, name):
    assert read(**{name: "true"}) == Settings()
    assert caplog.messages == [f"{variable(name)} is not a setting and is ignored"]


@pytest.mark.parametrize("service", ["LLAMITA", "LLAMITA_API", "LLAMITA_MODEL"])
def test_the_variables_of_kubernetes_and_other_programs_are_passed_over(caplog, service):
    address = "tcp://127.0.0.1:80"
    links = {"PORT": address, "PORT_80_TCP": address, "PORT_80_TCP_PORT": "80"}
    links |= {"SERVICE_HOST": "127.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    variables = {f"{service}_{name}": value for name, value in links.items()}
    others = {"LLAMA_API_KEY": "k", "OLLAMA_HOST": "a", "_": "b"}
    assert Settings.read(variables | others) == Settings() and not caplog.messages


def test_the_help_has_no_markdown():
    parser = argparse.ArgumentParser()
    add_flags(parser)
    text = " ".join(parser.format_help().split())
    assert "unset, as many as help" in text and not re.search(r"\]\(|\.md|`", text)


V1_QUOTA, V1_PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        (
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
            {V1_QUOTA: "400000", V1_PERIOD: "100000"},
            4,
        ),
        ("4:cpu,cpuacct:/", {V1_QUOTA: "-1", V1_PERIOD: "100000"}, 64),
    ],
)
def test_threads_follow_the_cgroup_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    write_cgroups(monkeypatch, tmp_path, membership, files)
    assert usable_cores() == cores


def topology(siblings, capacities=()):
    files = {f"cpu{cpu}/topology/thread_siblings_list": each for cpu, each in enumerate(siblings)}
    files |= {f"cpu{cpu}/cpu_capacity": str(each) for cpu, each in enumerate(capacities)}
    return {f"system/cpu/{name}": content for name, content in files.items()}


HYBRID = topology(["0-1", "0-1", "2-3", "2-3", "4", "5", "6"]) | {"cpu_atom/cpus": "4-5,6"}


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (topology(["0,2", "1,3", "0,2", "1,3"]), range(4), 2),
        (topology(["0,2", "1,3", "0,2", "1,3"]), [0, 2], 1),
        (HYBRID, range(7), 2),
        (HYBRID, [4, 5, 6], 3),
        (topology("012345", [380, 380, 380, 870, 870, 1024]), range(6), 3),
        ({}, range(5), 5),
    ],
)
def test_threads_leave_out_siblings_and_efficiency_cores(
    tmp_path, monkeypatch, files, allowed, cores
):
    write_cgroups(monkeypatch, tmp_path, "", files)
    assert fast_cores(allowed) == cores


def test_default_threads_stop_at_what_the_model_can_use(monkeypatch):
    monkeypatch.setattr("llamita.kernels.device.usable_cores", lambda: 64)
    counts = [
        device_for(Settings(threads=threads), SHAPES[shape]).threads
        for threads, shape in [(None, "smollm2-135m"), (None, "llama-3.2-1b"), (40, "smollm2-135m")]
    ]
    assert counts == [18, 64, 40]


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, 9000),
        ("0::/pod/app", {"pod/memory.max": "500", "pod/app/memory.max": "700"}, 500),
        ("5:memory:/docker/a\n4:cpu:/docker/a", {"memory/memory.limit_in_bytes": "300"}, 300),
        ("5:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 9000),
    ],
)
def test_memory_follows_the_cgroup_limit(tmp_path, monkeypatch, membership, files, limit):
    write_cgroups(monkeypatch, tmp_path, membership, files)
    assert usable_memory(9000) == limit


def write_cgroups(monkeypatch, root, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    for name, path in (("CGROUPS", root), ("DEVICES", root), ("MEMBERSHIP", root / "membership")):
        monkeypatch.setattr(f"llamita.kernels.system.{name}", path)


def test_a_file_of_a_key_is_not_to_be_renamed_into_the_key():
    with pytest.raises(LlamitaError, match="Put the file's text there"):
        Settings.read({"LLAMITA_API_KEY_FILE": "/run/secrets/key"})
