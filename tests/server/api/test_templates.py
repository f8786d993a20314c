"""Named chat templates and the `tojson` filter, against transformers."""

import shutil

import pytest
from checkpoints import edit_json
from texts import load_text
from transformers import AutoTokenizer

from api.calls import HELLO, function

NAMED = {
    "default": "{{ messages | tojson(true, 1) }} é",
    "tool_use": "{{ tools | tojson(false, none, (';', '='), true) }}",
}


@pytest.mark.parametrize("form", ["dict", "list", "files"])
def test_tools_choose_the_tool_use_template(tiny_model, tmp_path, form):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    listed = [{"name": name, "template": source} for name, source in NAMED.items()]
    edit_json(folder / "tokenizer_config.json", chat_template=NAMED if form == "dict" else listed)
    theirs = AutoTokenizer.from_pretrained(folder)
    if form == "files":
        theirs.save_pretrained(folder)
        assert (folder / "additional_chat_templates").is_dir()
    ours = load_text(folder).chat_template
    for tools in (None, [function("café")]):
        assert ours.render(HELLO, tools) == theirs.apply_chat_template(
            HELLO, tools=tools, tokenize=False
        )
