"""The JSON document of one server's runs."""

import argparse
from dataclasses import asdict

from llamita.server.commands.load.options import Run
from llamita.server.commands.load.summary import Measurement, caveats, summarize
from llamita.server.commands.load.target import Json, Target
from llamita.server.commands.output import FORMAT_VERSION


def report_of(
    target: Target, runs: list[Run], measurements: list[Measurement], args: argparse.Namespace
) -> Json:
    lengths_vary = len({each.lengths() for each in runs}) > 1
    return {
        "format_version": FORMAT_VERSION,
        "url": target.url,
        "model": target.model,
        "llamita": target.setup,
        "options": {
            name: getattr(args, name)
            for name in ("seed", "temperature", "allow_eos", "warmup", "extra_body")
        }
        | {"chat": target.chat, "embeddings": target.embeddings}
        | {"prompts": args.prompts and args.prompts.name},
        "runs_planned": len(runs),
        **summarize(measurements),
        "runs": [
            {
                "name": f"{each.run.load()}, {each.run.lengths()}"
                if lengths_vary
                else each.run.load(),
                "asked": asdict(each.run),
                **summarize([each]),
                "notes": caveats(each, ignore_eos=not args.allow_eos),
            }
            for each in measurements
        ],
    }
