"""A model is converted once, and whatever happens to the cache, the answer is the first start's."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
from checkpoints import random_llama
from servers import environment

from llamita.kernels.errors import LlamitaError
from llamita.model.convert import loader, quantize
from llamita.server.engine import Engine, SamplingParams
from llamita.server.settings import Settings

PARAMS = SamplingParams(max_tokens=4, temperature=0, logprobs=3, ignore_eos=True)
START = """
import os, sys, time
from llamita.model.convert import loader
from llamita.server.logs import start_logging
from llamita.server.engine import Engine, SamplingParams
from llamita.server.settings import Settings

def save(model, file, real=loader.save_model):
    real(model, file)
    print("converted", file=sys.stderr)
    exec(sys.argv[1])

loader.save_model = save
from llamita.server.settings import Settings
start_logging(Settings())
reply = Engine.load(Settings.read(os.environ)).generate("The", %r)
print([output.logprobs for output in reply.outputs])
"""


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "source")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def settings(source, cache):
    return {
        "model": str(source),
        "cache_dir": str(cache),
        "device": "cpu",
        "threads": 1,
        "kv_cache_mb": 1,
    }


@pytest.fixture
def start(settings):
    def answer(**changes):
        reply = Engine.load(Settings(**settings | changes)).generate("The", PARAMS)
        return str([output.logprobs for output in reply.outputs])

    return answer


@pytest.fixture
def work(monkeypatch):
    """The slow steps that have run."""
    done = []
    for module, name in ((loader, "calibrated"), (quantize, "quantize")):
        step = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *given, step=step, name=name: done.append(name) or step(*given)
        )
    return done


def start_process(settings, after_writing="", **options):
    command = [sys.executable, "-c", START % PARAMS, after_writing]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment(**settings), **pipes, **options)


def forms(cache):
    return sorted(folder.name.partition("-")[2] for folder in cache.glob("converted/*/*/"))


def weights_file(cache, format="fp8"):
    (file,) = cache.glob(f"converted/*/*-{format}-rotated/weights.safetensors")
    return file


@pytest.mark.parametrize(
    "given",
    [{}, {"weights": "int4"}, {"weights": "bf16"}, {"linear": "reference", "weights": "fp6"}],
)
def test_a_later_start_converts_nothing_and_gives_the_same_bits(start, work, given):
    first = start(**given)
    work.clear()
    assert start(**given) == start(share_weights=False, **given) == first and not work
    assert (
        start(cache_dir="off", threads=3 if "linear" not in given else 1, **given) == first
        and len(work) == 1
    )


def test_shared_weights_are_the_pages_of_the_file(settings, cache):
    data = Engine.load(Settings(**settings)).runner.model.weights["head"].rotated.data
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(weights_file(cache)) in line]
    assert (
        any(int(low, 16) <= data.data_ptr() < int(high, 16) for low, high in spans)
        and data.data_ptr() % 64 == 0
    )


def test_a_conversions_bytes_do_not_depend_on_threads(start, cache, tmp_path):
    start(weights="int5")
    start(weights="int5", threads=3, cache_dir=str(tmp_path / "other"))
    assert (
        weights_file(cache, "int5").read_bytes()
        == weights_file(tmp_path / "other", "int5").read_bytes()
    )


@pytest.mark.parametrize("change", ["source", "converter"])
def test_a_change_converts_again_and_removes_what_it_outdates(
    start, work, source, cache, monkeypatch, change
):
    first, _ = start(), start(weights="int8")
    assert forms(cache) == ["about", "fp8-rotated", "int8-rotated"]
    if change == "source":  # to the same size, and with the same time of last change
        file, model = source / "model.safetensors", random_llama(attention_bias=True, mlp_bias=True)
        before = file.stat()
        model.lm_head.weight.neg_()
        model.save_pretrained(source / "new")
        file.write_bytes((source / "new/model.safetensors").read_bytes())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        monkeypatch.setattr(quantize, "VERSION", quantize.VERSION + 1)
    work.clear()
    assert (start() == first) == (change == "converter") and work == ["calibrated"]
    assert forms(cache) == ["about", "fp8-rotated"]


def test_a_source_that_changes_while_it_is_read_is_not_kept(start, source, cache, monkeypatch):
    real = loader.calibrated
    monkeypatch.setattr(
        loader, "calibrated", lambda *given: (source / "model.safetensors").touch() or real(*given)
    )
    with pytest.raises(LlamitaError, match="changed while they were being read"):
        start()
    assert "fp8-rotated" not in forms(cache)


@pytest.mark.parametrize(
    "damage", ["cut short", "a bit flipped", "no manifest", "an empty manifest"]
)
def test_damaged_entries_are_converted_again(start, work, cache, damage):
    first = start()
    for file in cache.glob("converted/*/*/weights.safetensors"):
        content, manifest = file.read_bytes(), file.with_name("llamita.json")
        {
            "cut short": partial(file.write_bytes, content[:-100]),
            "a bit flipped": partial(file.write_bytes, content[:-1] + bytes([content[-1] ^ 1])),
            "no manifest": manifest.unlink,
            "an empty manifest": partial(manifest.write_bytes, b""),
        }[damage]()
    assert start() == start() == first and work == ["calibrated"] * 2


def test_a_kill_in_mid_conversion_leaves_nothing_that_is_used(start, settings, cache):
    process = start_process(settings, "os.truncate(file, 5000); os.kill(os.getpid(), 9)")
    assert process.wait() == -signal.SIGKILL and weights_file(cache).stat().st_size == 5000
    assert start() == start(cache_dir="off") and weights_file(cache).stat().st_size > 5000


def test_a_full_disk_gives_a_warning_and_the_answer(start, settings, cache):
    process = start_process(
        settings, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000,) * 2)
    )
    out, log = process.communicate()
    assert (
        out.strip() == start(cache_dir="off")
        and "Cannot write to the cache" in log
        and "File too large" in log
    )
    assert not list(cache.glob("converted/*/*-fp8-rotated/*"))


def test_two_starts_at_once_convert_once(start, settings):
    results = [
        process.communicate()
        for process in [start_process(settings, "time.sleep(2)") for _ in range(2)]
    ]
    assert [out.strip() for out, _ in results] == [start(cache_dir="off")] * 2
    assert sum("converted" in log for _, log in results) == 1


def test_a_cache_that_cannot_be_written_gives_one_warning_and_the_answer(start, cache, caplog):
    cache.write_text("a file, so that even root cannot make a folder here")
    assert start() == start(cache_dir="off")
    assert ["Cannot write to the cache" in message for message in caplog.messages] == [True]


def test_the_cache_follows_xdg_and_off_stores_nothing(start, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.chdir(tmp_path)
    start(cache_dir="OFF")
    assert [file.name for file in tmp_path.iterdir()] == ["source"]
    start(cache_dir=None)
    assert "fp8-rotated" in forms(tmp_path / "xdg/llamita")


def test_the_command_lists_entries_and_clears_only_them(llamita, start, source, cache):
    start()
    others = [cache / "tuning-0123456789abcdef.json", cache / "converted/notes/mine.txt"]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("kept")
    (row,) = [
        line
        for line in llamita.text("cache", "--cache-dir", cache).splitlines()
        if "fp8-rotated" in line
    ]
    assert str(source) in row and f"{weights_file(cache).stat().st_size / 1e6:.1f}" in row
    assert "Removed 2 entries" in llamita.text("cache", "--clear", "--cache-dir", cache)
    assert sorted(file for file in cache.rglob("*") if file.is_file()) == sorted(others)


def test_one_model_is_removed(llamita, start, source, tiny, cache, monkeypatch):
    start()
    start(weights="int8")
    start(model=str(tiny))
    monkeypatch.chdir(source.parent)
    assert "Removed 3 entries" in llamita.text("cache", "--cache-dir", cache, "--remove", "source/")
    listing = llamita.text("cache", "--cache-dir", cache)
    assert str(tiny) in listing and str(source) not in listing
    refusal = llamita.refusal("cache", "--cache-dir", cache, "--remove", "source")
    assert refusal.endswith(f"the cache has no 'source'; it has {tiny}")
