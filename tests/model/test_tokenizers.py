"""Tokenizers and chat templates, held against transformers."""

import json
import shutil
from datetime import datetime

import pytest
import sentencepiece
import tokenizers
from checkpoints import edit_json, save_sentencepiece
from texts import encode_chat, load_text
from transformers import AutoTokenizer

from llamita.kernels.errors import LlamitaError
from llamita.model.tokenizer.chat_template import ChatTemplate

PLAIN_TEXTS = [
    "The capital is",
    "two  spaces,   three ",
    "\nline\n\n\ttab",
    "naïve 日本語 🦙👩‍👩‍👧",
    "1234567",
    "\0\u2028",
]
TEXTS = [
    *PLAIN_TEXTS,
    *(
        "",
        " ",
        " leading",
        "  two leading",
        "<s>The work</s>\nand",
        "a</s> b</s></s>",
        "a <tool> b<tool>c",
    ),
    "<|im_start|>user\nHi<|im_end|>\n",
]
MESSAGES = [
    {"role": "system", "content": "Be <brief> & say é."},
    {"role": "user", "content": " Hello {{ there }} "},
    {"role": "assistant", "content": "Hi 🦙"},
    {"role": "user", "content": "The work?"},
]
WRITES_BOS = """{{ bos_token }}{% for message in messages %}
  {% if message.role == 'user' %}
[INST] {{ message.content | trim }}
  {% else %}
{{ message.content + eos_token }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}[OUT]{% endif %}
"""
USES_HELPERS = (
    "{% set seen = namespace(n=0) %}{% for m in messages %}{% if m.role == 'system' %}{{ m | tojson }}"
    "{{ m | tojson(indent=1, sort_keys=true) }}{% continue %}{% endif %}{% set seen.n = seen.n + 1 %}"
    "{% generation %}{{ m['content'] }}{% endgeneration %}{% if seen.n == 2 %}{% break %}{% endif %}{% endfor %}"
    "{{ tools is none }}{{ documents is none }}{{ pad_token is defined }}{{ unk_token }}{{ strftime_now('%%') }}"
)
PREPEND = (
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
)
FORMS = ("model", "model, legacy", "model, no space", "json", "old json", "old json, legacy")


def load_tokenizer(folder):
    return load_text(folder).tokenizer


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model_folder):
    """The real byte-level tokenizer, and one SentencePiece vocabulary in each form that checkpoints have."""
    made = {form: tmp_path_factory.mktemp("tokenizer") for form in FORMS}
    source = made["model"]
    save_sentencepiece(source)
    names = {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    edit_json(
        source / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        add_bos_token=True,
        **names,
    )
    edit_json(source / "added_tokens.json", **{"<tool>": 398})
    converted = AutoTokenizer.from_pretrained(source)
    for form, folder in made.items():
        if "json" in form:
            converted.save_pretrained(folder)
        elif folder != source:
            shutil.copytree(source, folder, dirs_exist_ok=True)
        if "old" in form:  # as TinyLlama's and Llama 2's
            normalizer = {"type": "Sequence", "normalizers": PREPEND}
            edit_json(folder / "tokenizer.json", pre_tokenizer=None, normalizer=normalizer)
        spaces = {
            "legacy": "legacy" in form,
            "add_prefix_space": False if "no space" in form else None,
        }
        edit_json(folder / "tokenizer_config.json", chat_template=WRITES_BOS, **spaces)
        edit_json(folder / "config.json", model_type="llama")
    return made | {"byte-level": model_folder}


@pytest.fixture(scope="module", params=["byte-level", *FORMS])
def pair(request, folders):
    return load_text(folders[request.param]), AutoTokenizer.from_pretrained(folders[request.param])


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders["json"], tmp_path / "copy")


def test_encoding_and_decoding_agree_with_transformers(pair):
    ours, theirs = pair[0].tokenizer, pair[1]
    for text in TEXTS:
        for special in (True, False):
            tokens = ours.encode(text, special)
            assert tokens == theirs.encode(text, add_special_tokens=special), text
            assert ours.decode(tokens) == theirs.decode(tokens), text


def test_pieces_spell_a_continuation_with_its_leading_space(pair):
    tokenizer = pair[0].tokenizer
    prompt = tokenizer.encode("The capital is")
    for text in PLAIN_TEXTS:
        new = tokenizer.encode(f"The capital is {text}")[len(prompt) :]
        assert b"".join(map(tokenizer.piece, new)).decode() == f" {text}"
    # A model's vocabulary may be padded past its tokenizer's.
    assert tokenizer.piece(100_000) == b""


def test_special_and_end_tokens_are_those_of_transformers(pair):
    ours, theirs = pair
    assert ours.tokenizer.special == {
        token for token, added in theirs.added_tokens_decoder.items() if added.special
    }
    assert ours.end_tokens == (theirs.eos_token_id,)


def test_chats_are_rendered_and_counted_as_in_transformers(pair):
    ours, theirs = pair
    for messages in (MESSAGES, MESSAGES[1:2]):
        rendered = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert ours.chat_template.render(messages) == rendered
        assert (
            encode_chat(ours, messages)
            == theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
        )


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_and_a_chat_each_get_one_bos(folders, form):
    text = load_text(folders[form])
    for tokens in (text.tokenizer.encode("The work"), encode_chat(text, MESSAGES)):
        assert tokens[0] == 1 and tokens.count(1) == 1


@pytest.mark.parametrize("space", [True, False])
def test_a_bare_tokenizer_model_encodes_as_it_was_trained(tmp_path, space):
    save_sentencepiece(tmp_path, add_dummy_prefix=space)
    ours = load_tokenizer(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    for text in PLAIN_TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text, False)) == text
    assert ours.named == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def test_truncation_and_padding_saved_in_tokenizer_json_are_ignored(folder):
    expected = load_tokenizer(folder).encode("The work of a licensor")
    saved = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    saved.enable_truncation(3)
    saved.enable_padding(length=64)
    saved.save(str(folder / "tokenizer.json"))
    assert load_tokenizer(folder).encode("The work of a licensor") == expected


def test_templates_get_the_helpers_of_transformers(folder):
    # It overrides the one in tokenizer_config.json.
    (folder / "chat_template.jinja").write_text(USES_HELPERS)
    rendered = load_text(folder).chat_template.render(MESSAGES)
    assert rendered == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, tokenize=False
    )
    assert '"Be <brief> & say é."' in rendered
    year = datetime.now().year
    assert int(ChatTemplate("{{ strftime_now('%Y') }}", {}).render([])) in (year, year + 1)


def test_the_default_of_several_templates_is_used(folder):
    templates = [
        {"name": "tool_use", "template": "tools"},
        {"name": "default", "template": "plain"},
    ]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    assert load_text(folder).chat_template.render(MESSAGES) == "plain"


def test_a_model_without_a_template_loads(folder):
    edit_json(folder / "tokenizer_config.json", "chat_template")
    assert load_text(folder).chat_template is None


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for i in range(10 ** 9) %}{% endfor %}", "Range too big"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_stays_in_its_sandbox(source, reason):
    with pytest.raises(LlamitaError, match=reason):
        ChatTemplate(source, {}).render(list(MESSAGES))


def test_end_tokens_and_sampling_defaults_come_from_the_checkpoint(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(
        folder / "generation_config.json",
        eos_token_id=[5, 2],
        temperature=0.6,
        top_p=0.9,
        top_k=None,
    )
    text = load_text(folder)
    assert (text.end_tokens, text.sampling_defaults) == ((2, 5), {"temperature": 0.6, "top_p": 0.9})
    edit_json(folder / "generation_config.json", do_sample=False)
    assert load_text(folder).sampling_defaults["temperature"] == 0
    (folder / "generation_config.json").unlink()
    assert load_text(folder).end_tokens == (2, 7)


@pytest.mark.parametrize("form", ["model", "json"])
def test_tokens_that_only_the_settings_add_or_name_are_those_of_transformers(
    folders, tmp_path, form
):
    folder = shutil.copytree(folders[form], tmp_path / "copy")
    added = {399: {"content": "<|turn|>", "special": True, "normalized": False}}
    names = {"eos_token": "<|turn|>", "extra_special_tokens": {"tool_token": "<tool>"}}
    template = "{{ eos_token }}{{ tool_token }}{{ pad_token }}"
    edit_json(folder / "special_tokens_map.json", eos_token="</s>", pad_token="<unk>")
    for more in ({}, {"added_tokens_decoder": {398: {"content": "<tool>"}} | added}):
        edit_json(folder / "tokenizer_config.json", chat_template=template, **names, **more)
        ours, theirs = load_text(folder), AutoTokenizer.from_pretrained(folder)
        assert ours.tokenizer.encode("a<|turn|>b <tool>") == theirs.encode("a<|turn|>b <tool>")
        assert ours.chat_template.render(MESSAGES) == theirs.apply_chat_template(
            MESSAGES, tokenize=False
        )
        assert ours.end_tokens == (theirs.eos_token_id,)
    assert encode_chat(ours, MESSAGES)[:2] == [399, 398]


def test_a_bare_tokenizer_model_splits_around_special_tokens_as_in_transformers(tmp_path):
    save_sentencepiece(tmp_path)
    edit_json(tmp_path / "config.json", model_type="llama")
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False), text


def test_a_byte_level_file_keeps_its_own_splitting(model_folder):
    text = "Steps:\n\n1. Add  2"
    as_trained = (
        tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json")).encode(text).ids
    )
    assert load_tokenizer(model_folder).encode(text) == as_trained


def test_files_saved_on_windows_read_the_same(folder):
    expected = encode_chat(load_text(folder), MESSAGES)
    (folder / "chat_template.jinja").write_text(WRITES_BOS, encoding="utf-8-sig", newline="\r\n")
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=1, ensure_ascii=False)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert encode_chat(load_text(folder), MESSAGES) == expected
