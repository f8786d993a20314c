"""Spares Triton's interpreter work whose result it never uses, which is about half of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up(monkeypatch):
    # It tests each integer operation for overflow, and drops the verdict unless `debug` is set.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # Each call of a helper patches `triton.language` anew, though that lasts until the launch ends.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once_for_a_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_unpatched(*arguments, **options):
        patched.clear()
        try:
            return launch(*arguments, **options)
        finally:
            patched.clear()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_for_a_module)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)
