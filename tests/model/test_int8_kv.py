"""The int8 KV as the CPU's default: what it costs published models, and where conversion keeps bf16."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json, random_llama, save_sentencepiece
from safetensors.torch import load_file, save_file

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.convert.cache import cache_root
from llamita.model.convert.loader import ModelLoader
from llamita.model.runner import Runner
from llamita.server.commands import quality
from llamita.server.commands.models import capacity_for
from llamita.server.engine import Engine
from llamita.server.settings import Settings

LICENSE = Path(__file__).parents[2] / "LICENSE"


@pytest.fixture(scope="module")
def biased_folder(model_folder, tmp_path_factory):
    """SmolLM2 with biases of the size of Qwen2.5's: about a hundred, in the channels that RoPE turns slowest."""
    folder = tmp_path_factory.mktemp("biased") / "model"
    shutil.copytree(model_folder, folder)
    edit_json(folder / "config.json", attention_bias=True)
    tensors = load_file(model_folder / "model.safetensors")
    torch.manual_seed(0)
    for layer in range(30):
        for letter, heads, largest in (("q", 9, 80), ("k", 3, 130), ("v", 3, 0), ("o", 9, 0)):
            name, bias = f"model.layers.{layer}.self_attn.{letter}_proj", torch.zeros(heads, 2, 32)
            if largest and layer % 3 == 0:
                bias[..., 31] = largest * torch.tensor([1, -0.6])
                tensors[f"{name}.weight"].view(heads, 2, 32, -1)[:, :, 31] *= 0.02
                bias += torch.randn_like(bias) * 0.2
            tensors[f"{name}.bias"] = bias.flatten().bfloat16()
    save_file(tensors, folder / "model.safetensors")
    return folder


# On the licence's text, where Granite is ten times as sensitive to any rounding as on WikiText-2, and the biased
# model has 0.3 with the bf16 KV. docs/formats.md has WikiText-2's figures.
@pytest.mark.parametrize(
    ("name", "most_kl"),
    [("model_folder", 0.001), ("granite_folder", 0.011), ("biased_folder", 0.002)],
)
def test_it_is_the_default_and_is_within_its_limit(request, name, most_kl):
    """On bf16 weights, whose own error is too small to hide it."""
    loader, device = ModelLoader(str(request.getfixturevalue(name)), cache_root(None)), probe("cpu")
    calibrated = loader.load(Selection(device, "fp8"))
    assert calibrated.kv_format == "int8"
    windows = quality.cut_windows(loader.text.tokenizer, LICENSE.read_text(), 1, 512)
    capacity = capacity_for(loader.config, 512, quality.STEP_ROWS, quality.STEP_ROWS)

    def logprobs(selection):
        model = replace(loader.load(selection, keep=False), key_transform=calibrated.key_transform)
        return quality.logprobs(Runner(model, selection, capacity), windows)

    exact = list(logprobs(Selection(device, "f32", "sdpa", "reference")))
    rounded = logprobs(Selection(device, "bf16", kv_format="int8"))
    kl = quality.compare(exact, rounded, torch.tensor(windows[0][1:]))["mean_kl"]
    assert 0 < kl < most_kl


def kv_format(folder, **settings):
    return Engine.load(Settings(str(folder), "cpu", kv_cache_mb=1, **settings)).runner.kv.format


def test_auto_keeps_bf16_for_bf16_weights_and_for_other_backends(model_folder):
    assert kv_format(model_folder) == "int8"
    assert kv_format(model_folder, kv_format="bf16") == "bf16"
    assert kv_format(model_folder, weights="bf16") == "bf16"
    assert kv_format(model_folder, attention="sdpa") == "bf16"
    assert kv_format(model_folder, attention="sdpa", kv_format="int8") == "int8"


def test_auto_keeps_bf16_where_int8_would_blur_the_scores(tmp_path):
    """Large biases in channels that turn fast cannot be centred."""
    model = random_llama(attention_bias=True)
    for projection in (
        model.model.layers[1].self_attn.q_proj,
        model.model.layers[1].self_attn.k_proj,
    ):
        projection.bias.normal_(0, 10)
    model.save_pretrained(tmp_path)
    save_sentencepiece(tmp_path)
    assert kv_format(tmp_path) == "bf16"
    assert kv_format(tmp_path, kv_format="int8") == "int8"
