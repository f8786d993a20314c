"""Getting a model from the hub, and start-ups that fail with one message and no traceback."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json, random_llama, save_sentencepiece
from hub import serving_hub
from peft import LoraConfig, get_peft_model
from servers import LLAMITA, environment

from llamita.model.sources.hub import _gguf_file
from llamita.server.cli import main

LOCATE_NAME = (
    sys.executable,
    "-c",
    "import sys, llamita.model.sources.hub as hub; print(hub.locate(sys.argv[1]))",
)
LOCATE = (*LOCATE_NAME, "tiny/llama")


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    random_llama().save_pretrained(folder, max_shard_size="300KB")
    save_sentencepiece(folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "repository")


@pytest.fixture
def hub(folder, tmp_path):
    with serving_hub({"tiny/llama": folder}) as hub:
        ours = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
        }
        ours |= {
            "NO_PROXY": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
        }
        variables = {
            name: value for name, value in environment(port=0).items() if not name.startswith("HF_")
        } | ours
        hub.run = lambda *command: subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=300
        )
        yield hub


def fetched(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_a_mirror_may_name_a_commit_that_it_has_not_copied_yet(hub):
    hub.newest = "2" * 40
    downloaded = hub.run(*LOCATE)
    assert downloaded.returncode == 0, downloaded.stderr
    hub.requests.clear()
    assert hub.run(*LOCATE).stdout == downloaded.stdout and not hub.requests


def test_a_repository_with_no_model_is_refused(hub, folder):
    (folder / "config.json").unlink()
    assert "tiny/llama has no config.json" in hub.run(*LOCATE).stderr and not fetched(hub)


def test_a_download_takes_only_what_is_read_and_resumes_and_then_needs_no_network(hub, folder):
    needed = {file.name for file in folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (folder / name).write_text("never fetched")
    hub.failing = {max(file.name for file in folder.glob("model-*.safetensors"))}
    assert "the download failed" in hub.run(*LOCATE).stderr
    hub.failing = set()
    downloaded = hub.run(*LOCATE)
    assert downloaded.returncode == 0, downloaded.stderr
    assert fetched(hub) == needed
    hub.requests.clear()
    assert hub.run(*LOCATE).stdout == downloaded.stdout
    assert hub.requests == []


def test_a_download_that_lacks_a_small_file_is_not_whole(hub, folder):
    edit_json(folder / "tokenizer_config.json", chat_template="hello")
    fetched_file = Path(hub.run(*LOCATE).stdout.strip(), "tokenizer_config.json")
    fetched_file.unlink()
    assert hub.run(*LOCATE).returncode == 0 and fetched_file.exists()


def test_a_single_file_beats_a_stale_index(hub, folder):
    min(folder.glob("*.safetensors")).rename(folder / "model.safetensors")
    assert hub.run(*LOCATE).returncode == 0
    assert {name for name in fetched(hub) if name.startswith("model")} == {"model.safetensors"}


def test_a_quantization_is_chosen_as_in_llama_cpp(hub, folder):
    for file in folder.glob("model*"):
        file.unlink()
    parts = {f"tiny-q8_0-0000{number}-of-00002.gguf" for number in (1, 2)}
    for name in (
        *parts,
        "tiny.Q4_K_M.gguf",
        "tiny.UD-Q4_K_M.gguf",
        "tiny.IQ4_K_M.gguf",
        "mmproj-Q8_0.gguf",
    ):
        (folder / name).write_text(name)
    assert hub.run(*LOCATE).stdout.endswith("/tiny.Q4_K_M.gguf\n")
    found = hub.run(*LOCATE_NAME, "tiny/llama:Q8_0").stdout
    assert found.endswith(f"/{min(parts)}\n") and fetched(hub) == {*parts, "tiny.Q4_K_M.gguf"}
    hub.requests.clear()
    assert hub.run(*LOCATE_NAME, "tiny/llama:Q8_0").stdout == found and hub.requests == []
    assert (
        "has no GGUF file in Q4_K: it has tiny-q8_0"
        in hub.run(*LOCATE_NAME, "tiny/llama:Q4_K").stderr
    )


def test_an_adapter_on_the_hub_finds_its_base(hub, folder, tmp_path):
    hub.repositories["tiny/adapter"] = adapter = tmp_path / "adapter"
    get_peft_model(random_llama(), LoraConfig("CAUSAL_LM")).save_pretrained(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="tiny/llama")
    result = hub.run(
        *LLAMITA, "pack", "tiny/adapter", "--weights=bf16", f"--out={tmp_path / 'packed'}"
    )
    assert result.returncode == 0, result.stderr
    of_base = {file.name for file in folder.iterdir()}
    assert fetched(hub) == {"adapter_config.json", "adapter_model.safetensors", *of_base}


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, folder):
    edit_json(folder / "config.json", architectures=["GPT2LMHeadModel"])
    assert "the model is GPT2LMHeadModel" in hub.run(*LOCATE).stderr
    assert "config.json" in fetched(hub) and not any(
        name.endswith(".safetensors") for name in fetched(hub)
    )


def test_a_repository_of_pickles_is_refused_by_name(hub, folder):
    for file in folder.glob("model*"):
        file.unlink()
    (folder / "pytorch_model.bin").write_text("never fetched")
    result = hub.run(*LLAMITA, "serve", "--model=tiny/llama")
    assert result.returncode == 2 and "never pickled" in result.stderr.splitlines()[-1]
    assert "pytorch_model.bin" not in fetched(hub)


def test_a_model_that_the_hub_lacks_gives_one_message(hub):
    result = hub.run(*LLAMITA, "serve", "--model=tiny/typo")
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(
        "llamita: LLAMITA_MODEL is 'tiny/typo': no such folder"
    )


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        (
            "--weights=fp4",
            "LLAMITA_WEIGHTS (--weights) is 'fp4': use one of fp8, bf16, int8, fp6, int5, int4",
        ),
        (
            "--attention=flash",
            "LLAMITA_ATTENTION is 'flash': there is no backend 'flash'. Use auto, one of naive",
        ),
        (
            "--linear=native:8",
            "LLAMITA_LINEAR is 'native:8': the last backend takes all longer lengths",
        ),
        (
            "--attention=cublaslt",
            "LLAMITA_ATTENTION asks for cublaslt, which cannot run here: it needs a GPU",
        ),
        ("--max-context=257", "LLAMITA_MAX_CONTEXT is 257: this model allows 1 to 256"),
        ("--kv-cache-mb=0", "LLAMITA_KV_CACHE_MB is 0: use from"),
        ("--kv-cache-mb=1e12", "which is the device's memory"),
        ("--model=./nowhere", "LLAMITA_MODEL is './nowhere', which is not a folder"),
        (f"--model={__file__}", "which is not a folder"),
        ("--model=not a/hub/id", "LLAMITA_MODEL is 'not a/hub/id': no such folder"),
        pytest.param(
            "--device=cuda",
            "sees no GPU; use cpu or auto",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_bad_setting_gives_one_message(pristine, capsys, flag, words):
    assert main(["serve", f"--model={pristine}", "--port=0", "--device=cpu", flag]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("llamita: ") and words in message


@pytest.mark.parametrize(("own", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "passive"}, "0")])
def test_openmp_spins_briefly_unless_the_user_says_otherwise(own, spins):
    variables = {
        name: value
        for name, value in environment(model="./none", port=0).items()
        if "OMP_" not in name
    }
    variables |= {"OMP_DISPLAY_ENV": "verbose", **own}
    result = subprocess.run([*LLAMITA, "serve"], env=variables, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr


def test_it_tells_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"llamita \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_a_corrupt_checkpoint_gives_one_message(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    result = subprocess.run(
        [*LLAMITA, "serve"], env=environment(model=folder, port=0), capture_output=True, text=True
    )
    (message,) = result.stderr.splitlines()
    assert (
        result.returncode == 2
        and f"cannot read {shard}, which may be corrupt or cut short" in message
    )


@pytest.mark.parametrize(
    "name", ["m-Q4_K_M-imat.gguf", "m.i1-Q4_K_M.gguf", "m-q4_k_m-imatrix.gguf"]
)
def test_a_quantization_made_with_an_importance_matrix_is_found(name):
    assert _gguf_file("a/b", "Q4_K_M", ["imatrix.gguf", "m-Q4_K_S-imat.gguf", name]) == name
