"""Adapters that a request chooses, and that are applied at run time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import random_llama, save_sentencepiece
from logits import TOKENS, load, refusal, their_logits
from servers import LLAMITA, serving
from test_adapters import FORMS, save_adapter, save_base
from test_families import DENSE_GRANITE_4
from transformers import AutoTokenizer

from llamita import LLM
from llamita.kernels.batch import Segment
from llamita.server.engine import RequestError

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
REFERENCE = {"weights": "bf16", "attention": "sdpa", "linear": "reference"}
NAMES = ("plain", "patterns and rsLoRA", "one layer")
REQUEST = {"max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """Each one's folder and peft's logits, by name."""
    folders = {name: tmp_path_factory.mktemp("adapters") / name[:3] for name in NAMES}
    return {
        folder.name: (folder, their_logits(save_adapter(base, folder, **FORMS[name]), TOKENS[:32]))
        for name, folder in folders.items()
    }


def folders(adapters):
    return [folder for folder, _ in adapters.values()]


def one_step(engine, count):
    """The logits of the base and of each adapter."""
    segments = [Segment(TOKENS[:32], 0, [number], 32, number) for number in range(count + 1)]
    return engine.runner.logits(segments).split(32)


@pytest.mark.parametrize(
    "backends", [REFERENCE, {"weights": "bf16"}, {"weights": "bf16", "linear": "triton"}], ids=str
)
def test_adapters_in_one_step_agree_with_peft(base, adapters, backends):
    engine = load(base, adapter=folders(adapters), max_batch=128, **backends)
    expected = their_logits(base, TOKENS[:32]), *(logits for _, logits in adapters.values())
    for ours, theirs in zip(one_step(engine, 3), expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert all((each - expected[0]).norm() > 0.05 * each.norm() for each in expected[1:])


def test_an_adapter_for_granite_4s_fused_and_scaled_matrices(tmp_path):
    random_llama("granitemoehybrid", **DENSE_GRANITE_4).save_pretrained(base := tmp_path / "base")
    save_sentencepiece(base)
    theirs = save_adapter(base, tmp_path / "own", target_modules="all-linear")
    engine = load(base, adapter=f"own={tmp_path / 'own'}", max_batch=128, **REFERENCE)
    plain, ours = one_step(engine, 1)
    expected = their_logits(theirs, TOKENS[:32])
    assert (ours - expected).norm() < 0.05 * (plain - expected).norm()


def test_a_reply_is_the_same_alone_or_beside_other_adapters(base, adapters):
    def reply(llm, name):
        return llm.generate(TOKENS[:70], adapter=name, **REQUEST).logprobs

    alone = {None: reply(LLM(base, threads=1), None)}
    for name, (folder, _) in adapters.items():
        alone[name] = reply(LLM(base, adapter={name: folder}, threads=1), name)
    assert len({str(tokens) for tokens in alone.values()}) == 4
    llm, names = LLM(base, adapter=folders(adapters), threads=2), 4 * list(alone)
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(lambda name: reply(llm, name), names)) == [*map(alone.get, names)]
    with pytest.raises(RequestError, match="there is no adapter 'other'; loaded are 'pla', 'pat'"):
        reply(llm, "other")


def test_a_server_names_its_adapters_and_keeps_their_prefixes_apart(base, adapters):
    flags = f"--adapter={adapters['pla'][0]}", f"--adapter=legal={adapters['pat'][0]}"
    with serving((*LLAMITA, "serve", f"base={base}", *flags), threads=1) as server:

        def ask(name):
            body = {"model": name, "prompt": TOKENS[:70], **REQUEST}
            reply = server.http.post("/v1/completions", json=body).json()
            return reply["model"], reply["timings"]["cache_n"], reply["choices"]

        cold = [ask(name) for name in ("base", "pla", "legal")]
        assert [each[:2] for each in cold] == [("base", 0), ("pla", 0), ("legal", 0)]
        for name, (own, _, choices) in zip((None, "pla", "legal"), cold, strict=True):
            assert ask(name) == (own, 64, choices)
        cards = server.http.get("/v1/models").json()["data"]
        listed = [(card["id"], card["parent"]) for card in cards]
        assert listed == [("base", None), ("pla", "base"), ("legal", "base")]
        shown = server.http.get("/stats").json()["adapters"]
        assert [(each["name"], each["requests"]) for each in shown] == [("pla", 2), ("legal", 2)]
        stored = (adapters["pat"][0] / "adapter_model.safetensors").stat().st_size
        assert 0 < shown[1]["bytes"] < stored
        assert server.log.read_text().count("model=legal\n") == 2


def test_a_lone_adapter_is_merged_and_answers_under_both_names(base, adapters):
    llm = LLM(f"base={base}", adapter=adapters["pla"][0], threads=1)
    assert llm.engine.runner.adapters is None
    replies = [llm.generate("Hi", model=name, **REQUEST).logprobs for name in (None, "base", "pla")]
    assert replies[0] == replies[1] == replies[2] != LLM(base).generate("Hi", **REQUEST).logprobs


@pytest.mark.parametrize(
    "form",
    ["trained biases", "a saved head and norms", "LoRA on the embedding", "LoRA on the head"],
)
def test_one_that_changes_what_all_share_is_refused(base, tmp_path, form):
    save_adapter(base, tmp_path, **FORMS[form])
    message = refusal(base, adapter=f"mine={tmp_path}")
    assert "the adapter mine: it changes" in message and "Merge it" in message


def test_a_saved_tokenizer_is_refused_only_if_it_differs(base, tmp_path):
    save_adapter(base, tmp_path)
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path)
    assert torch.isfinite(one_step(load(base, adapter=f"a={tmp_path}", max_batch=128), 1)[1]).all()
    AutoTokenizer.from_pretrained(base, chat_template="{{ eos_token }}").save_pretrained(tmp_path)
    assert "it changes the chat template" in refusal(base, adapter=f"a={tmp_path}")


def test_names_must_differ(base, adapters):
    first, second, _ = folders(adapters)
    assert "have the name 'a'" in refusal(base, adapter=f"a={first},a={second}")
    assert "have the name 'a'" in refusal(f"a={base}", adapter=f"a={first}")
