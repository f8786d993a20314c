"""Several models in one process: naming them, the config file, and telling them apart."""

import shutil
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from published import EMBEDDER
from servers import LLAMITA, serving, wait_until

from llamita import LLM
from llamita.kernels.errors import LlamitaError
from llamita.server.core import turns
from llamita.server.settings import Settings
from llamita.server.settings.model_list import list_models, split_sources

CONFIG = f"""\
threads = 1
kv_cache_mb = 2

[models.find]
model = "{EMBEDDER}"

[models.exact]
model = "./tiny"
weights = "bf16"
max_context = 64

[models."small.v2"]
model = "./tiny"
weights = "int4"
"""


def listed(tmp_path, text, **flags):
    (file := tmp_path / "llamita.toml").write_bytes(text if type(text) is bytes else text.encode())
    return list_models(Settings.read({}, Namespace(config=str(file), **flags)))


def test_names_and_sources(tmp_path):
    assert split_sources(" a/b, x = c/d:Q4_0 ,", "model") == [(None, "a/b"), ("x", "c/d:Q4_0")]
    (odd := tmp_path / "lr=1e-4,r=8").mkdir()
    found = split_sources(f"{odd},mine={odd},a/b", "model")
    assert found == [(None, str(odd)), ("mine", str(odd)), (None, "a/b")]
    with pytest.raises(LlamitaError, match="write name=source"):
        split_sources("a=", "model")


def test_a_config_file_gives_each_model_its_settings(pristine, tmp_path):
    shutil.copytree(pristine, tmp_path / "tiny")
    (tmp_path / "llamita.toml").write_text(CONFIG)
    with serving((*LLAMITA, "serve", "--config", tmp_path / "llamita.toml")) as server:
        cards = server.http.get("/v1/models").json()["data"]
        assert [(each["id"], each["task"], each["max_model_len"]) for each in cards] == [
            ("find", "embed", 256),
            ("exact", "generate", 64),
            ("small.v2", "generate", 256),
        ]

        def ask(name):
            return server.http.post("/v1/completions", json={"model": name, "prompt": "a"})

        assert [ask(name).json()["model"] for name in (None, "small.v2")] == ["exact", "small.v2"]
        for unnamed in (str(pristine), str(tmp_path / "tiny"), "HuggingFaceTB/SmolLM2-135M"):
            assert ask(unnamed).status_code == 404
        models = server.http.get("/stats").json()["models"]
        shown = [(each["weights"], each["requests"]["completed"]) for each in models]
        assert shown == [("int8", 0), ("bf16", 1), ("int4", 1)]
        pools = sum(each["memory"]["kv_pool_bytes"] for each in models[1:])
        assert 1.9 * 2**20 < pools <= 2 * 2**20
        completed = {
            sample.labels["model"]: sample.value
            for family in text_string_to_metric_families(server.http.get("/metrics").text)
            for sample in family.samples
            if family.name == "llamita_requests" and sample.labels["outcome"] == "completed"
        }
        assert completed == {"find": 0, "exact": 1, "small.v2": 1}
        assert "model=small.v2\n" in server.log.read_text()


def test_a_file_as_windows_saves_it_and_flags_over_it(tmp_path):
    saved = b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode()
    assert listed(tmp_path, saved) == listed(tmp_path, CONFIG)
    (only,) = listed(tmp_path, CONFIG, model="exact", threads=2)
    assert (only.name, only.settings.model) == ("exact", str(tmp_path / "tiny"))
    assert (only.settings.threads, only.settings.weights) == (2, "bf16")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("wieghts = 'int8'", "wieghts is not a setting; is it weights?"),
        ("[models.a]\nport = 1", "port goes above the first table"),
        ("[models.a]\nweights = 'int3'", "[models.a]"),
        ("[models.a]\nmax_batch = 'many'", "many"),
        ("[models.Qwen2.5]\nmodel = 'a/b'", "with quotes around a name"),
        ("[[models]]\nmodel = 'a/b'", "a table of its own"),
        ("[model.chat]\nmodel = 'a/b'", "not [model.NAME]"),
        ("model = ", "is not TOML"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, words):
    with pytest.raises(LlamitaError) as error:
        listed(tmp_path, text)
    assert words in str(error.value)


def test_a_fault_names_its_model(pristine):
    with pytest.raises(LlamitaError, match="2 models or adapters have the name"):
        LLM([pristine, pristine])
    with pytest.raises(LlamitaError, match=r"^second: .*nowhere"):
        LLM({"first": pristine, "second": "./nowhere"})


def test_any_name_reaches_the_first_model_that_can_do_the_job(pristine):
    llm = LLM([pristine, EMBEDDER], model_names="*", threads=1)
    assert llm.embed("a", model="text-embedding-3-small").shape == (384,)


def test_models_share_one_pool_of_threads(pristine):
    llm = LLM({"a": pristine, "b": pristine}, threads=2, kv_cache_mb=2)
    replies = [llm.generate("Hi", model=name, seed=1, max_tokens=8).text for name in "ab"]
    assert replies[0] == replies[1]
    assert len({id(each.engine.runner.selection.registry) for each in llm._models}) == 1


def test_short_steps_get_as_much_time_as_long_ones(monkeypatch):
    clock, shared, order = SimpleNamespace(now=1), turns.Turns(), []
    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work(name, seconds):
        for _ in range(30 // seconds):
            shared.begin(name)
            wait_until(lambda: order or len(shared._seconds) == 2)  # both have work
            clock.now += seconds
            order.append(name)
            shared.end(name)
        shared.leave(name)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, "Ls", (10, 1)))
    assert "".join(order) in (3 * "Lssssssssss", 3 * "sLsssssssss")
