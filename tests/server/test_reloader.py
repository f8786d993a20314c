"""What a reload keeps, frees and refuses, seen from inside the process."""

import gc
import os
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from anyio.from_thread import start_blocking_portal
from checkpoints import SHAPE, edit_json
from published import EMBEDDER
from safetensors.torch import load_file, save_file
from servers import wait_until
from starlette.testclient import TestClient

from llamita.kernels.batch import Batch
from llamita.kernels.device import Device
from llamita.kernels.errors import LlamitaError
from llamita.model import self_check
from llamita.server.http import routes
from llamita.server.http.app import create_app
from llamita.server.http.reloader import PROCESS_SETTINGS, Reloader
from llamita.server.loading.engines import load_models
from llamita.server.reload.converter import Converter
from llamita.server.reload.live_models import LiveModels
from llamita.server.settings import FIELDS, Settings
from llamita.server.settings.config_file import MODEL_SETTINGS

MIB = 1 << 20
REQUEST = {
    "prompt": "The same",
    "max_tokens": 8,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 0,
}


@pytest.fixture
def start(pristine, tmp_path, monkeypatch):
    """Serves a config file's text, where TINY is a model. Conversions are made in this process, which is sooner."""
    monkeypatch.setattr(Converter, "run", lambda self, work, nbytes: work())
    file, started = tmp_path / "llamita.toml", []

    def write(text):
        file.write_text("threads = 1\n" + text.replace("TINY", f'"{pristine}"'))

    def start(text):
        def reload(text):
            write(text)
            return reloader.reload()

        def answer(**more):
            reply = http.post("/v1/completions", json=REQUEST | more).json()
            return reply["choices"][0]["logprobs"]["token_logprobs"]

        write(text)
        read = partial(Settings, config=str(file), device="cpu")
        app = create_app(models := LiveModels(load_models(read())), read())
        reloader = Reloader(models, app.state.stats, read(), read, "http://test")
        http = TestClient(app, base_url="http://localhost")
        http.portal = portal  # one event loop for all requests, as a server has
        started.append(
            SimpleNamespace(
                models=models, reloader=reloader, reload=reload, http=http, answer=answer
            )
        )
        return started[-1]

    with start_blocking_portal() as portal:
        yield start
    for each in started:
        each.reloader.stop()
        wait_until(lambda each=each: not each.reloader.is_working())
        each.models.stop()
    gc.unfreeze()


def save_lora(folder, seed):
    folder.mkdir(exist_ok=True)
    edit_json(
        folder / "adapter_config.json",
        peft_type="LORA",
        r=2,
        lora_alpha=4,
        target_modules=["layers.0.self_attn.q_proj"],
    )
    module, width = "base_model.model.model.layers.0.self_attn.q_proj", SHAPE["hidden_size"]
    down, up = torch.randn(2, 2, width, generator=torch.Generator().manual_seed(seed))
    factors = {
        f"{module}.lora_A.weight": down.clone(),
        f"{module}.lora_B.weight": up.T.contiguous(),
    }
    save_file(factors, folder / "adapter_model.safetensors")


def test_each_setting_is_a_models_or_needs_a_restart():
    assert sorted([*PROCESS_SETTINGS, *MODEL_SETTINGS, "config"]) == sorted(FIELDS)


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        ('attention = "naive:16,native"', True),
        ('linear = "native"\nkv_format = "bf16"\nmax_batch = 2', True),
        ('linear = "reference"', False),
        ('weights = "int8"', False),
    ],
)
def test_weights_are_reused_unless_their_layout_changes_and_replies_are_a_restarts(
    start, change, reused
):
    server, text = start("model = TINY\n"), f"model = TINY\n{change}"
    old = server.models.find(None).engine
    assert server.reload(text).replaced == [old.name]
    assert (server.models.find(None).engine.runner.model is old.runner.model) == reused
    assert server.answer() == start(text).answer()


def test_adapters_are_added_changed_and_removed(start, tmp_path):
    server, text = start("model = TINY"), 'model = TINY\nadapter = { own = "./own" }'
    weights, answers = server.models.find(None).engine.runner.model, [server.answer()]
    fingerprints = set(server.models.find(None).fingerprints.values())
    for seed in (1, 2):
        save_lora(tmp_path / "own", seed)
        assert server.reload(text).replaced and not server.reload(text).replaced
        answers.append(server.answer(model="own"))
        fingerprints.update(server.models.find(None).fingerprints.values())
        assert (answers[-1], answers[0]) == (start(text).answer(model="own"), server.answer())
    assert len(set(map(tuple, answers))) == len(fingerprints) == 3
    assert server.models.find(None).engine.runner.model is weights
    server.reload("model = TINY")
    assert server.http.get("/v1/models/own").status_code == 404


def test_a_draft_models_files_count(start, pristine, tmp_path):
    shutil.copytree(pristine, tmp_path / "draft")
    server, text = start("model = TINY"), 'model = TINY\ndraft_model = "./draft"\n'
    plain, drafts = server.answer(), []
    for more, touched in (("", False), ("max_batch = 2", False), ("max_batch = 2", True)):
        if touched:
            os.utime(tmp_path / "draft" / "model.safetensors", (1, 1))
        assert server.reload(text + more).replaced and not server.reload(text + more).replaced
        drafts.append(server.models.find(None).engine.draft_runner.model)
        assert server.answer() == plain
    assert drafts[0] is drafts[1] is not drafts[2]


def test_an_embedder_joins_and_changes(start):
    server = start(chat := "[models.chat]\nmodel = TINY\n")
    text, kept = (
        f'{chat}[models.find]\nmodel = "{EMBEDDER}"\nweights = "bf16"\n',
        server.models.find(None),
    )
    assert server.reload(text).added == ["find"]
    assert server.reload(text + "max_context = 8").replaced == ["find"]
    assert (
        len(server.http.post("/v1/embeddings", json={"input": "a"}).json()["data"][0]["embedding"])
        == 384
    )
    assert server.http.get("/v1/models/find").json()["max_model_len"] == 8
    assert server.models.find(None) is kept

    def vector(**more):
        return server.http.post("/v1/embeddings", json={"input": "a"} | more).json()["data"]

    plain, prompted = vector(), vector(prompt="query: ")
    assert server.reload(text + 'default_prompt = "query: "').replaced == ["find"]
    assert vector() == prompted != plain

    # This fails only once the model before it has its thread.
    threads = {each for each in threading.enumerate() if each.name == "llamita-engine"}
    bad = text.replace("TINY", "TINY\nmax_batch = 2") + 'default_prompt_name = "absent"'
    assert "absent" in server.reload(bad).error
    wait_until(
        lambda: {each for each in threading.enumerate() if each.name == "llamita-engine"} <= threads
    )
    assert server.models.find(None) is kept and vector() == prompted


def test_a_request_between_its_lookup_and_its_submission_keeps_its_model(start, monkeypatch):
    server, found, go_on = start("[models.a]\nmodel = TINY"), threading.Event(), threading.Event()
    expected, engine, real = (
        server.answer(),
        weakref.ref(server.models.find(None).engine),
        routes.prepare,
    )

    def slow(*arguments):
        started = real(*arguments)
        found.set()
        go_on.wait(60)
        return started

    monkeypatch.setattr(routes, "prepare", slow)
    gc.freeze()  # as a server does
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(server.answer, model="a")
        found.wait(60)
        assert server.reload("[models.b]\nmodel = TINY\nweights = 'int8'").removed == ["a"]
        assert server.models.drained() == []
        server.reloader.start(SimpleQueue())
        go_on.set()
        assert reply.result() == expected
    wait_until(lambda: engine() is None)


def test_the_self_check_and_the_warm_up_take_turns_and_a_failure_changes_nothing(
    start, monkeypatch
):
    server, in_turn, fill = start("model = TINY"), [], Batch.fill
    text, before = (
        "model = TINY\nself_check = true\nwarm_up = true\nmax_context = 64\n",
        server.answer(),
    )

    def watched(batch, *rows):
        in_turn.append(server.models.turns.started)
        return fill(batch, *rows)

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "fill", watched)
        assert server.reload(text).replaced
    assert all(in_turn) and len(set(in_turn)) > 2 * len(self_check.STEPS)

    model = server.models.find(None)
    monkeypatch.setattr(self_check, "_samples_right", lambda *_: False)
    assert "failed its self-check" in server.reload(text + "max_batch = 8").error
    assert (list(server.models), server.answer()) == ([model], before)


@pytest.mark.parametrize(
    ("free", "change", "words"),
    [
        (0, "weights = 'int5'", "the weights take"),
        (100, "max_batch = 2", "KV pools and steps need 128 MiB"),
        (2000, "kv_cache_mb = 3000", "KV pools and steps need 3,128 MiB"),
    ],
)
def test_too_little_memory_changes_nothing(start, monkeypatch, caplog, free, change, words):
    server = start("model = TINY")
    before = list(server.models)
    monkeypatch.setattr(Device, "memory_budget", lambda _: ((500 + free) * MIB, 500 * MIB))
    assert words in server.reload(f"model = TINY\n{change}").error
    assert (
        words in server.http.get("/stats").json()["reloads"]["last"]["error"]
        and words in caplog.text
    )
    assert list(server.models) == before and server.answer()


def test_a_new_pool_leaves_room_for_one_that_has_yet_to_fill(start, monkeypatch):
    server = start(first := "[models.a]\nmodel = TINY\n")
    monkeypatch.setattr(Device, "memory_budget", lambda _: ((1024 + 900) * MIB, 0))
    assert server.reload(first + "[models.b]\nmodel = TINY").added == ["b"]
    sizes = [each.engine.runner.capacity.kv_megabytes for each in server.models]
    assert sizes == [1024, pytest.approx(450, abs=2)]


@pytest.mark.parametrize(
    ("free", "words"),
    [(400 * MIB, "converting takes 524 MB"), (900 * MIB, "SIGKILL, as when memory runs out")],
)
def test_a_conversion_that_lacks_memory_ends_alone(free, words):
    with pytest.raises(LlamitaError, match=words):
        Converter(Settings(), lambda: free).run(partial(signal.raise_signal, signal.SIGKILL), 0)


def test_a_fingerprint_follows_what_decides_the_answers(start, pristine, tmp_path):
    def fingerprint(server):
        card = server.http.get("/v1/models/m").json()["system_fingerprint"]
        for stream in (False, True):
            reply = server.http.post("/v1/completions", json=REQUEST | {"stream": stream})
            assert reply.headers["x-system-fingerprint"] == card
        return card

    folder = shutil.copytree(pristine, tmp_path / "tuned")
    text = f'[models.m]\nmodel = "{folder}"\n'
    first = fingerprint(server := start(text))
    assert fingerprint(start(text + "max_queue = 7")) == first
    assert server.reload(text + 'attention = "naive"').replaced and fingerprint(server) != first
    assert server.reload(text).replaced and fingerprint(server) == first
    weights = folder / "model.safetensors"
    save_file({name: -each for name, each in load_file(weights).items()}, weights)
    assert server.reload(text).replaced and fingerprint(server) != first
