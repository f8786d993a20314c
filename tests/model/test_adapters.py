"""LoRA adapters, against peft."""

import shutil

import pytest
import torch
from checkpoints import edit_json, random_llama, save_sentencepiece
from ggufs import write_gguf
from logits import TOKENS, assert_agree, load, our_logits, refusal, served_logits, their_logits
from peft import LoraConfig, PeftModel, get_peft_model
from test_families import DENSE_GRANITE_4
from texts import encode_chat
from transformers import AutoModelForCausalLM, AutoTokenizer

from llamita.model.sources.model_files import ModelFiles
from llamita.server.cli import main
from llamita.server.engine import Engine
from llamita.server.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 6, "proj": 9},
    "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 1, "v_proj": 20},
}
FORMS = {
    "plain": {},
    "patterns and rsLoRA": {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
    "one layer": {"layers_to_transform": 0},
    "trained biases": {"bias": "all"},
    "a saved head and norms": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "a saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved tables that stay tied": {
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
    "LoRA on the embedding": {"target_modules": ["embed_tokens", "k_proj"]},
    "LoRA on the head": {"target_modules": ["lm_head"]},
    "LoRA on tied tables": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
}


def save_base(folder, **config):
    random_llama(attention_bias=True, **config).save_pretrained(folder)
    save_sentencepiece(folder)
    return folder


def save_adapter(base, folder, vocab=None, **options):
    """Returns the model that peft runs, with every trainable tensor moved."""
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = get_peft_model(model, LoraConfig("CAUSAL_LM", r=4, lora_alpha=6, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def adapter(base, tmp_path):
    save_adapter(base, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_agrees_with_peft(tmp_path, form, tied):
    base = save_base(tmp_path / "base", tie_word_embeddings=tied)
    theirs = their_logits(save_adapter(base, tmp_path / "adapter", **FORMS[form]))
    assert (theirs - their_logits(base)).norm() > 0.01 * theirs.norm()
    assert_agree(our_logits(base, adapter=tmp_path / "adapter"), theirs)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_brings_its_added_tokens_and_its_template(tmp_path, tied):
    base, adapter = save_base(tmp_path / "base", tie_word_embeddings=tied), tmp_path / "adapter"
    assert_agree(their_logits(save_adapter(base, adapter, vocab=410)), our_logits(adapter))
    assert ModelFiles(str(adapter), None).source.config.tied == tied
    tokenizer = AutoTokenizer.from_pretrained(base, chat_template="{{ eos_token }}")
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(adapter)
    text = load(adapter, weights="bf16").text
    assert (encode_chat(text, []), text.end_tokens) == ([398], (398, 2))


def test_an_adapter_merges_into_a_gguf(base, adapter, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    ours = our_logits(write_gguf(tmp_path / "other.gguf", model), adapter=adapter)
    assert_agree(ours, their_logits(PeftModel.from_pretrained(model, adapter)))
    assert f"The adapter was trained on {base}" in caplog.text


def test_an_adapter_alone_goes_on_its_own_base(base, adapter, caplog):
    edit_json(adapter / "adapter_config.json", unsloth_fixed=True)
    engine = Engine.load(Settings(adapter=adapter, device="cpu", threads=1, kv_cache_mb=1))
    assert engine.name == str(base) and "trained on" not in caplog.text
    assert torch.equal(served_logits(engine), served_logits(load(base, adapter=adapter)))


def test_a_base_whose_name_only_contains_the_adapters_gets_the_warning(
    base, adapter, tmp_path, caplog
):
    ModelFiles(str(shutil.copytree(base, tmp_path / f"{base.name}-Instruct")), str(adapter))
    assert f"The adapter was trained on {base}" in caplog.text


def test_an_adapter_for_granite_4(tmp_path):
    random_llama("granitemoehybrid", **DENSE_GRANITE_4).save_pretrained(tmp_path / "base")
    theirs = their_logits(
        save_adapter(tmp_path / "base", tmp_path / "adapter", target_modules="all-linear")
    )
    assert_agree(our_logits(tmp_path / "adapter"), theirs)


def test_the_cache_and_a_packed_folder_follow_the_adapter(base, adapter, tmp_path):
    plain, first = (
        served_logits(load(base, weights="int8", adapter=each)) for each in (None, adapter)
    )
    theirs = their_logits(save_adapter(base, adapter), TOKENS[:32])
    second = served_logits(load(base, weights="int8", adapter=adapter))
    assert (second - theirs).norm() < 0.2 * min((each - theirs).norm() for each in (plain, first))
    packed = tmp_path / "packed"
    assert (
        main(
            [
                "pack",
                str(base),
                f"--adapter={adapter}",
                "--weights=int8",
                "--device=cpu",
                f"--out={packed}",
            ]
        )
        == 0
    )
    assert "an adapter needs the model that it was made from" in refusal(packed, adapter=adapter)
    shutil.rmtree(adapter)
    assert torch.equal(served_logits(load(packed)), second)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora is set; supported is plain LoRA"),
        ({"lora_bias": True}, "lora_bias is set"),
        ({"layer_replication": [[0, 2]]}, "layer_replication is set"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices is set"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant is set"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type is 'SEQ_CLS'"),
        ({"r": 8}, "has rank 4, but adapter_config.json says 8"),
        ({"lora_alpha": "6"}, "lora_alpha must be a positive number"),
        ({"use_rslora": "false"}, "use_rslora must be true or false"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern must map regular expressions"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone"}, "is '/gone', which is not a folder"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(adapter, changes, words):
    edit_json(adapter / "adapter_config.json", **changes)
    assert words in refusal(adapter)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"hidden_size": 48}, "has shape [4, 72], and it needs [4, 48]"),
        ({"num_hidden_layers": 1}, "has no place for it"),
        ({"num_hidden_layers": 3}, "it has nothing for model.layers.2."),
    ],
)
def test_an_adapter_for_another_base_is_refused(base, adapter, tmp_path, other, words):
    message = refusal(save_base(tmp_path / "other", **other), adapter=adapter)
    assert f"the adapter, made for {base}, does not fit this model" in message and words in message


def test_wrong_names_and_files_are_refused(base, adapter):
    assert "only one is merged" in refusal(adapter, adapter=adapter)
    assert "is not a PEFT adapter" in refusal(base, adapter=base)
    assert "LLAMITA_ADAPTER is './nowhere'" in refusal(base, adapter="./nowhere")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "never pickled" in refusal(adapter)
