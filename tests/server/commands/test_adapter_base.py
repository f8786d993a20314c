"""The base that an adapter names."""

import pytest
from checkpoints import edit_json, random_llama
from peft import LoraConfig, get_peft_model


@pytest.mark.parametrize("copy", ["bnb-4bit", "unsloth-bnb-4bit"])
def test_unsloths_4_bit_copy_gives_the_base_to_name(llamita, tiny, tmp_path, monkeypatch, copy):
    get_peft_model(random_llama(), LoraConfig("CAUSAL_LM")).save_pretrained(lora := tmp_path / "a")
    edit_json(lora / "adapter_config.json", base_model_name_or_path=f"unsloth/Llama-3.2-1B-{copy}")
    monkeypatch.delenv("LLAMITA_MODEL")
    pack = "pack", "--weights=bf16", f"--out={tmp_path / 'packed'}"
    for named in (lora, f"--adapter={lora}"):
        assert llamita.refusal(*pack, named).endswith("and unsloth/Llama-3.2-1B as LLAMITA_MODEL")
    assert llamita.run(*pack, tiny, f"--adapter={lora}")[0] == 0
