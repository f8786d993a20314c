"""`llamita quality`."""

from pathlib import Path

import pytest
import torch
from texts import load_text
from transformers import LlamaForCausalLM

from llamita.kernels.formats import NAMES
from llamita.server.commands.quality import compare

LICENSE = Path(__file__).parents[3] / "LICENSE"
# On the licence's text. Those of docs/formats.md are for WikiText-2, which is not in the repository.
MOST_KL = {"bf16": 0.001, "int8": 0.0045, "fp8": 0.023, "fp6": 0.021, "int5": 0.08, "int4": 0.145}
ONE_FORMAT = "quality", "--weights", "int8", "--length", 64, "--windows", 2, "--text"


def test_each_format_is_within_its_limit_on_the_real_model(llamita, model_folder):
    arguments = "--model", model_folder, "--text", LICENSE, "--windows", 1, "--length", 256
    formats = llamita.json("quality", *arguments, "--threads", 2)["formats"]
    for name in NAMES:
        assert 0 < formats[name]["mean_kl"] < MOST_KL[name], name
    layers, table, rows = 106_168_320, 28_311_552, 204_672
    rough_head = table / 4 + 28 * 49_152
    expected = layers * 6 / 8 + table + 4 * rows + rough_head
    assert formats["fp6"]["weights_bytes"] == pytest.approx(expected, rel=0.01)


def test_perplexity_is_that_of_transformers(llamita, tiny):
    document = llamita.json(*ONE_FORMAT, LICENSE)
    tokenizer = load_text(tiny).tokenizer
    tokens = tokenizer.encode(LICENSE.read_text(), add_special_tokens=False)
    windows = torch.tensor([tokenizer.encode("") + tokens[start : start + 63] for start in (0, 63)])
    with torch.no_grad():
        loss = LlamaForCausalLM.from_pretrained(tiny)(windows, labels=windows).loss
    assert document["tokens_scored"] == 126
    assert document["formats"]["f32"]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_the_figures_of_a_worked_example():
    p, q = torch.tensor([[0.75, 0.25], [0.75, 0.25]]), torch.tensor([[0.75, 0.25], [0.25, 0.75]])
    figures = compare([p.log()], iter([q.log()]), torch.tensor([1, 0]))
    assert figures["mean_kl"] == pytest.approx(0.27465, abs=1e-5)  # half of 0.5 ln 3
    assert (figures["top1_agreement"], figures["perplexity"]) == (0.5, pytest.approx(4))


def test_a_file_saved_on_windows_scores_the_same(llamita, tmp_path):
    (tmp_path / "windows.txt").write_text(LICENSE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert llamita.text(*ONE_FORMAT, tmp_path / "windows.txt") == llamita.text(*ONE_FORMAT, LICENSE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "too short"),
        ("café".encode("cp1252"), "save it as UTF-8"),
        ("some text".encode("utf-16"), "save it as UTF-8"),
        ("some text".encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_a_text_that_cannot_be_scored_is_refused(llamita, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert cause in llamita.refusal(*ONE_FORMAT, tmp_path / "text")
