"""`llamita load --vary`, with real servers on a tiny model, and the comparison that it prints."""

import argparse
import json
import re
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO
from itertools import count
from pathlib import Path

import psutil
import pytest
from servers import LLAMITA, environment, wait_until

from llamita.server.cli import main
from llamita.server.commands.load import vary
from llamita.server.commands.load.command import add_arguments
from llamita.server.commands.load.variants import variants_of

SMALL = ["--requests=4", "--prompt-tokens=20", "--output-tokens=16", "--threads=1"]
RULE = "naive:24,sdpa"


def table(text):
    """The cells of each figure, for a report of one run."""
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in text.splitlines()]
    return {row[0]: row[1:] for row in rows if row}


def servers_of(process):
    return [each for each in process.children() if "--port=0" in each.cmdline()]


@pytest.fixture(scope="module")
def compared(tiny, tmp_path_factory):
    """One comparison, which fills the cache. It notes the port of the server in each measurement."""
    folder, ports, measure = tmp_path_factory.mktemp("vary"), [], vary.measure

    def noted(target, *arguments):
        ports.append(target.address.port)
        return measure(target, *arguments)

    with (
        pytest.MonkeyPatch.context() as patch,
        redirect_stdout(StringIO()) as out,
        redirect_stderr(StringIO()) as err,
    ):
        for name, value in {"PORT": "not one", "HOST": "localhost", "API_KEY": "another"}.items():
            patch.setenv(f"LLAMITA_{name}", value)  # which its servers must not take
        patch.setattr(vary, "measure", noted)
        flags = [f"--save={folder}/a.json", f"--plot={folder}/a.svg", "--concurrency=2"]
        status = main(
            ["load", f"--model={tiny}", f"--vary=attention=native,{RULE},auto", *SMALL, *flags]
        )
    assert status == 0, err.getvalue()
    assert not servers_of(psutil.Process())
    report = json.loads((folder / "a.json").read_text())
    return argparse.Namespace(
        folder=folder, report=report, out=out.getvalue(), err=err.getvalue(), ports=ports
    )


def test_each_value_gets_a_server_and_a_column(compared):
    cells = table(compared.out)
    assert cells["figure"] == ["attention=native", f"attention={RULE}", "attention=auto"]
    assert cells["attention rule"] == ["native", RULE, "native"]
    decoded = [cell.partition(" / ")[2] for cell in cells["attention (prefill / decode)"]]
    assert [set(each.split("+")) for each in decoded] == [{"native"}, {"naive", "sdpa"}, {"native"}]
    for figure in ("tokens/s", "first token, p50 ms", "total, p99 ms", "process, peak MiB"):
        assert re.fullmatch(r"[\d.,]+( [\d.,]+ \([\d.]+x\)){2}", " ".join(cells[figure]))
    assert re.fullmatch(r"- \d+ of 12 12 of 12", " ".join(cells["same replies as the first"]))
    plot = (compared.folder / "a.svg").read_text()
    assert "Peak memory" in plot and "naive+sdpa attention" in plot and "of 12 replies" in plot


def test_rounds_alternate_and_are_pooled(compared):
    order = compared.ports[:3]
    assert len(set(order)) == 3 and compared.ports == order + order[::-1] + order
    assert (compared.report["completed"], compared.report["failed"]) == (36, 0)
    for variant in compared.report["variants"]:
        [run] = variant["runs"]
        assert variant["url"].startswith("http://127.0.0.1:")
        assert [each["output_tokens"] for each in run["rounds"]] == [64] * 3
        assert (run["output_tokens"], run["prompt_tokens"], run["cached_tokens"]) == (192, 240, 0)


def test_a_server_that_converted_its_model_is_not_the_one_measured(compared):
    starts = re.findall(r"\[attention=(.*?)\] .* Serving .*:(\d+)", compared.err)
    assert [name for name, _ in starts] == ["native", "native", RULE, "auto"]
    assert [int(port) for _, port in starts[1:]] == compared.ports[:3]


def test_a_saved_comparison_opens_alone_and_beside_version_1(compared, llamita, tmp_path):
    saved, old = compared.folder / "a.json", Path(__file__).with_name("load_report_v1.json")
    assert llamita.text("load", "--compare", saved) == compared.out
    cells = table(llamita.text("load", "--compare", old, saved, "--plot", tmp_path / "a.svg"))
    assert cells["attention rule"] == ["native", "native", RULE, "native"]
    assert cells["figure"][1] == f"{saved} attention=native"
    assert "same replies as the first" not in cells and old.name in (tmp_path / "a.svg").read_text()
    assert table(llamita.text("load", "--compare", old))["process, peak MiB"] == ["459"]


def variants(*flags):
    add_arguments(parser := argparse.ArgumentParser())
    return variants_of(parser.parse_args(flags))


@pytest.mark.parametrize(
    ("texts", "names"),
    [
        (["attention=naive, sdpa,naive"], ["attention=naive", "attention=sdpa"]),
        (["linear=native,reference:1,native"], ["linear=native", "linear=reference:1,native"]),
        ([f"attention={RULE}", "attention=auto"], [f"attention={RULE}", "attention=auto"]),
        ([f"attention={RULE};native"], [f"attention={RULE}", "attention=native"]),
        (["model=a/b:Q8_0,a/b:Q4_0"], ["model=a/b:Q8_0", "model=a/b:Q4_0"]),
        (["adapter=x=a/b,y=a/c;z=a/d"], ["adapter=x=a/b,y=a/c", "adapter=z=a/d"]),
        (["LLAMITA_DRAFT_MODEL=,a/b"], ["draft_model=unset", "draft_model=a/b"]),
        (["max-batch=1,2", "isa=auto"], ["max_batch=1 isa=auto", "max_batch=2 isa=auto"]),
    ],
)
def test_values(llamita, texts, names):
    assert [each.name for each in variants(*(f"--vary={text}" for text in texts))] == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary attention", "write a setting and its values"),
        ("--vary attention=", "write a setting and its values"),
        ("--vary atention=naive", "is it attention?"),
        ("--vary zzz=1", "'zzz' is not a setting"),
        ("--vary port=1,2", "cannot set port"),
        ("--vary attention=naive,nativ", "there is no backend 'nativ'"),
        ("--vary attention=sdpa,naive:128", "the last backend takes all longer lengths"),
        ("--vary threads=1,0", "use a whole number from 1 to 1024"),
        ("--vary threads=1,2 --weights int3", "is 'int3'"),
        ("--vary threads=1,2 --threads 1", "both set threads"),
        ("--vary threads=1,2 --url 127.0.0.1:1", "--url does not go with --vary"),
        ("--vary threads=1,2 --compare a.json", "--compare does not go with --vary"),
        ("--vary threads=1,2 --texts 2", "--texts is for --embeddings"),
        ("--vary weights=fp8,int8 --config a.toml --model a", "a.toml [models.a] sets it"),
        ("--compare a.json --save b.json", "takes neither --json nor --save"),
        ("--compare a.json --rounds 2", "--rounds is for --vary"),
        ("--compare a.json --attention naive", "--attention is for --vary"),
    ],
)
def test_bad_flags_stop_before_any_server_starts(llamita, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text('[models.a]\nweights = "int8"\n')
    monkeypatch.setattr(vary, "ServerProcess", None)
    assert message in llamita.refusal("load", *flags.split())


def test_a_server_that_cannot_start_says_why_and_the_others_stop(compared, tiny, capsys):
    assert main(["load", f"--vary=model={tiny},{tiny}/missing", *SMALL]) == 2
    out, err = capsys.readouterr()
    assert not out and "Serving" in err and not servers_of(psutil.Process())
    assert re.search(r"the server with model=\S+/missing did not start: .*missing", err)


def before_measurement(monkeypatch, number, act):
    calls, measure = count(1), vary.measure

    def acting(*arguments):
        if next(calls) == number:
            act()
        return measure(*arguments)

    monkeypatch.setattr(vary, "measure", acting)


@pytest.mark.parametrize("on_sigint", [signal.default_int_handler, signal.SIG_IGN])
def test_sigterm_stops_the_servers_and_reports_whole_rounds(
    compared, tiny, monkeypatch, capsys, request, on_sigint
):
    usual = signal.signal(signal.SIGINT, on_sigint)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    before_measurement(monkeypatch, 6, lambda: signal.raise_signal(signal.SIGTERM))
    flags = ["--vary=max-batch=1,2", '--extra-body={"seed": null}', "--json"]
    assert main(["load", f"--model={tiny}", *flags, *SMALL]) == 130
    assert not servers_of(psutil.Process()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    first, second = (each["runs"][0] for each in json.loads(capsys.readouterr().out)["variants"])
    assert len(first["rounds"]) == len(second["rounds"]) == 2
    # With no seed, no two replies are alike.
    assert second["replies"] == {"same": 0, "compared": 8}
    assert any("changed from one round to the next" in note for note in first["notes"])


def test_a_server_that_dies_is_named(compared, tiny, monkeypatch, capsys):
    def kill():
        [server] = servers_of(psutil.Process())
        server.kill()
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE and server.num_threads() == 1)

    before_measurement(monkeypatch, 2, kill)
    assert main(["load", f"--model={tiny}", "--vary=log_format=json", *SMALL]) == 2
    out, err = capsys.readouterr()
    assert "tokens/s" in table(out) and "log_format=json stopped: it got signal 9" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_no_server_outlives_a_command_that_is_killed(compared, tiny):
    command = [*LLAMITA, "load", "--vary=threads=1", "--rounds=1000"]
    with psutil.Popen(command, env=environment(model=tiny), stderr=subprocess.DEVNULL) as load:
        try:
            [server] = wait_until(lambda: servers_of(load))
        finally:
            load.kill()
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
