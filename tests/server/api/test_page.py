"""The page at /, in Chromium, against real servers."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import serving

CAT = {"logit_bias": {"2644": 100}}  # forces " cat"
NO_BACKGROUND_TRAFFIC = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_TRAFFIC)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def run(page, prompt="Hello", max_tokens=4, **fields):
    """`fields` are added to the page's request, to make the real model's reply predictable."""
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
        times=1,
    )
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_role("button", name="Run").click()


def number(locator):
    return float(locator.inner_text().split()[0].replace(",", ""))


def test_a_reply_comes_with_the_servers_figures(page, server):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text(server.http.get("/stats").json()["model"])
    run(page, **CAT)
    expect(page.locator("#progress")).to_have_text("4 tokens · reached the token limit")
    assert page.locator("#output").text_content() == " cat cat cat cat"

    id = page.locator("#request-id").inner_text()
    record = server.http.get(f"/stats/requests/{id}").json()
    widths = [page.locator(f"#bar .{name}").bounding_box()["width"] for name in ("queue", "prefill", "decode")]
    times = [record["timings"][name] for name in ("queue_ms", "prompt_ms", "predicted_ms")]
    assert [width / sum(widths) for width in widths] == pytest.approx([time / sum(times) for time in times], abs=0.02)
    cells = page.locator("#phases tr", has_text="decode").locator("td").all_inner_texts()
    assert cells[3:] == [*record["backends"]["decode"]["attention"], *record["backends"]["decode"]["linear"]]
    for name, size in record["memory"].items():
        assert number(page.locator(f"#{name}")) == pytest.approx(size / 2**20, abs=0.06, rel=0.005)
    expect(page.locator("#recent tr").first).to_have_attribute("data-id", id)
    assert all(url.startswith(server.url) for url in fetched)


def test_output_is_text_and_never_html(page, server):
    markup = '<img src=x onerror="document.title=1"><b>llama</b> &amp; 🦙\n<script>document.title=2</script>'
    page.goto(server.url)
    page.get_by_label("Mode").select_option("Completion")
    run(page, markup, max_tokens=1, echo=True, **CAT)
    expect(page.locator("#progress")).to_contain_text("token limit")
    assert page.locator("#output").text_content() == f"{markup} cat"
    assert (page.locator("#output p *").count(), page.title()) == (0, "llamita")


def test_it_streams_shows_live_kv_and_stops(page, server):
    page.goto(server.url)
    run(page, max_tokens=8000, ignore_eos=True)
    expect(page.locator("#output")).not_to_be_empty()
    expect(page.locator("#running")).to_have_text("1")
    assert number(page.locator("#kv-now")) > 0

    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#recent tr[aria-current=true]")).to_contain_text("cancelled")
    expect(page.locator("#kv-now")).to_have_text("0.0 MiB")
    assert number(page.locator("#kv_bytes")) > 0  # from the history, since the stream never got to its figures
    expect(page.locator("#error")).to_be_empty()


def test_another_clients_request_is_listed_and_fits_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    id = server.http.post("/v1/completions", json={"prompt": [5] * 7, "max_tokens": 3, **CAT}).json()["id"]
    row = page.locator(f"#recent tr[data-id='{id}']")
    row.get_by_role("button").press("Enter")
    assert row.locator("td").all_text_contents()[1:3] == ["7", "3"]
    expect(page.locator("#request-id")).to_have_text(id)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_refusal_is_shown_and_the_prompt_kept(page, server):
    page.goto(server.url)
    run(page, "word " * 9000)
    expect(page.locator("#error")).to_contain_text("maximum context length is")
    assert page.get_by_label("Prompt").input_value() == "word " * 9000
    run(page, **CAT)
    expect(page.locator("#output")).to_have_text("cat cat cat cat")
    expect(page.locator("#error")).to_be_empty()


def test_an_api_key_and_then_a_server_that_dies(page, model_folder):
    with serving(api_key="sésame") as server:
        page.goto(server.url)
        key = page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(page.locator("#key-error")).to_have_text("The server refused that key.")
        key.fill(" sésame ")
        key.press("Enter")
        expect(page.locator("#health")).to_have_text("live")

        page.reload()
        expect(page.locator("#health")).to_have_text("live")
        run(page, max_tokens=8000, ignore_eos=True)
        expect(page.locator("#progress")).to_have_text(re.compile(r"\d+ tokens"))
        server.process.kill()
        expect(page.locator("#error")).to_have_text("Failed: the server is out of reach")
        expect(page.locator("#health")).to_have_text("the server is out of reach")
        expect(page.locator("#output")).not_to_be_empty()
