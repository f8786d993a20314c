"""`llamita pack`, and the folders that it writes and has written."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json
from servers import LLAMITA, serving

from llamita.kernels.batch import Segment
from llamita.kernels.errors import LlamitaError
from llamita.server.engine import Engine
from llamita.server.settings import Settings

SAMPLES = Path(__file__).parent / "packed"
ROTATED_SAMPLES = (
    "v1-int4-rotated",
    "v1-fp6-rotated",
    "v2-fp6-rotated",
    "v2-int8-calibrated",
    "v3-int4-window",
    "v4-int8-calibrated",
)


def load(model, **settings):
    return Engine.load(Settings(str(model), "cpu", threads=1, kv_cache_mb=1, **settings))


def logits(model, **settings):
    return load(model, **settings).runner.logits([Segment(range(3, 23), 0, [0], 20)])


def refusal(model, **settings):
    with pytest.raises(LlamitaError) as error:
        load(model, **settings)
    return str(error.value)


@pytest.fixture
def packed(llamita, tiny, tmp_path):
    llamita.text("pack", tiny, "--weights", "int8", "--out", tmp_path / "packed")
    return tmp_path / "packed"


def test_a_packed_folder_serves_alone_in_its_own_format(llamita, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    llamita.text("pack", source, "--weights=int5", "--cache-dir=off", "--out", tmp_path / "packed")
    shutil.rmtree(source)
    moved = (tmp_path / "packed").rename(tmp_path / "moved")
    assert torch.equal(logits(moved), logits(tiny, weights="int5"))
    with serving((*LLAMITA, "serve", str(moved)), cache_dir="off", device="cpu") as server:
        reply = server.http.post(
            "/v1/completions", json={"prompt": "The", "max_tokens": 3, "ignore_eos": True}
        )
        assert (
            reply.json()["usage"]["completion_tokens"] == 3
            and " in int5 " in server.log.read_text()
        )


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_asking_for_another_format_names_both_even_if_it_is_the_default(packed, format):
    assert f"is packed in int8, and {format} was asked for. Leave LLAMITA_WEIGHTS" in refusal(
        packed, weights=format
    )


@pytest.mark.parametrize(("format", "error"), [("int8", 0.08), ("fp8", 0.08), ("bf16", 0.03)])
def test_a_backend_repacks_the_other_layout(llamita, tiny, tmp_path, caplog, format, error):
    llamita.text("pack", tiny, "--weights", format, "--layout=rows", "--out", tmp_path / "rows")
    expected = logits(tiny, weights=format, linear="reference")
    assert (
        torch.equal(logits(tmp_path / "rows", linear="reference"), expected)
        and "Repacking" not in caplog.text
    )
    assert (
        logits(tmp_path / "rows") - expected
    ).norm() < error * expected.norm() and "Repacking" in caplog.text


def test_a_backend_that_reads_rows_gets_them_untransformed(packed, tiny, monkeypatch):
    expected = logits(tiny, weights="int8", linear="reference")
    monkeypatch.setattr("llamita.kernels.reference.Reference.layout", lambda *_: "rows")
    weights = load(packed, linear="reference").runner.model.weights.values()
    assert all(list(weight.copies) == ["rows"] and not weight.rotated for weight in weights)
    assert (logits(packed, linear="reference") - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize("name", ["llamita.json", "weights.safetensors", "text.json"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "changed"])
def test_a_damaged_file_is_named(packed, name, damage):
    content = (packed / name).read_bytes()
    (packed / name).write_bytes(
        content[: len(content) // 2] if damage == "cut short" else content[:-2] + b"x\n"
    )
    if damage == "missing":
        (packed / name).unlink()
    assert str(packed / name) in refusal(packed)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 5}, "is packed in version 5, and this llamita reads up to 4"),
        ({"files": {}}, "lacks its version or its list of files"),
        ({"weights": "int4"}, "says that the weights are int4, and they are int8"),
    ],
)
def test_a_manifest_that_cannot_be_followed_says_why(packed, changes, words):
    edit_json(packed / "llamita.json", **changes)
    assert words in refusal(packed)


def test_pack_loses_nothing_and_says_what_is_wrong(llamita, packed, tiny):
    before = {file: file.read_bytes() for file in packed.iterdir()}
    assert "is not empty" in llamita.refusal("pack", tiny, "--out", packed)
    assert "cannot write to" in llamita.refusal("pack", tiny, "--out", packed / "text.json/inside")
    assert "give one of them" in llamita.refusal("pack", tiny, "--model=other", "--out", packed)
    assert "only the rotated" in llamita.refusal(
        "pack", "--weights=int4", "--layout=rows", "--out", packed
    )
    assert {file: file.read_bytes() for file in packed.iterdir()} == before


@pytest.mark.parametrize(
    (
        "name",
        "linear",
        "error",
    ),  # the stored logits are the reference's, and native rounds activations to 8 bits
    [
        ("v1-fp6-rows", "reference", 0.0005),
        *(
            (name, *each)
            for name in ROTATED_SAMPLES
            for each in (("reference", 0.0005), ("native", 0.1))
        ),
    ],
)
def test_each_version_gives_the_logits_that_it_gave_when_it_was_written(name, linear, error):
    stored = json.loads((SAMPLES / "expected.json").read_text())
    expected = torch.tensor(stored[name])
    assert (
        load(SAMPLES / name, linear=linear).text.tokenizer.encode("The licence") == stored["tokens"]
    )
    # Native attention rounds queries to bf16 on some CPUs.
    found = logits(
        SAMPLES / name, linear=linear, attention="sdpa" if linear == "reference" else "native"
    )
    assert (found[-1, :32] - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("name", ["v2-int8-calibrated", "v4-int8-calibrated"])
def test_a_stored_rough_head_still_bounds_the_logits_and_older_folders_go_without(name):
    runner = load(SAMPLES / name).runner
    segments = [Segment([5], 0, [0], 1)]
    exact = runner.logits(segments)[0]
    runner.prepare(segments).forward.program.run()
    gaps = runner.network.logits[0] - exact
    assert runner.kv.format == "int8" and 0 < gaps.min() < gaps.max() < 2 * gaps.mean()
    older = load(SAMPLES / "v2-fp6-rotated").runner
    assert (older.kv.format, older.model.rough_head) == ("bf16", None)


def test_packing_version_1_again_gives_the_latest_with_the_same_answers(llamita, tmp_path):
    llamita.text("pack", SAMPLES / "v1-fp6-rotated", "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again/llamita.json").read_text())["version"] == 4
    assert torch.equal(logits(tmp_path / "again"), logits(SAMPLES / "v1-fp6-rotated"))


@pytest.mark.parametrize("change", ["overwritten", "cut short"])
def test_a_served_file_that_changes_leaves_the_loaded_weights_as_they_were(packed, change):
    runner, segments = load(packed).runner, [Segment(range(3, 23), 0, [0], 20)]
    before, file = runner.logits(segments), packed / "weights.safetensors"
    file.write_bytes(b"\x01" * file.stat().st_size if change == "overwritten" else b"")
    assert torch.equal(runner.logits(segments), before)


def test_a_file_that_cannot_be_leased_is_copied(packed):
    with (packed / "weights.safetensors").open("r+b") as writer:
        runner, segments = load(packed).runner, [Segment(range(3, 23), 0, [0], 20)]
        before = runner.logits(segments)
        writer.truncate(0)
    assert torch.equal(runner.logits(segments), before)
