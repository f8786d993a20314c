"""A model's text format, its chats as tokens, and grammars over its vocabulary."""

from llamita.model.grammar.compiler import GrammarCompiler
from llamita.model.grammar.spec import GrammarSpec
from llamita.model.tokenizer.resolve import resolve_text
from llamita.model.tokenizer.text_format import TextFormat


def load_text(folder):
    return TextFormat.of(resolve_text(folder))


def encode_chat(text, messages):
    return text.tokenizer.encode(text.chat_template.render(messages), add_special_tokens=False)


def grammar_of(compiler, body, kind="json", **options):
    return compiler.compile({"start": GrammarSpec(kind, body, **options)}).grammar


def engine_grammar(engine, body, kind="json"):
    return grammar_of(GrammarCompiler(engine.text, engine.runner.config.vocab), body, kind)
