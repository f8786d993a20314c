"""The page at /, in Chromium, against real servers."""

import json
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright
from published import EMBEDDER
from servers import LLAMITA, serving, wait_until

CAT = {"logit_bias": {"2644": 100}}  # forces " cat"
NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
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


def add_fields(page, **fields):
    """To the page's next request, to make the real model's reply predictable."""
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
        times=1,
    )


def run(page, prompt="Hello", max_tokens=4, **fields):
    """Returns the body that the page sent."""
    add_fields(page, **fields)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Max tokens").fill(str(max_tokens))
    with page.expect_request("**/completions") as sent:
        button(page, "Run").click()
    return sent.value.post_data_json


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def finish(page):
    expect(button(page, "Run")).to_be_enabled()


def roles_and_texts(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def number(locator):
    return float(locator.inner_text().split()[0].replace(",", ""))


def test_a_reply_comes_with_the_servers_metrics(page, server):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text(server.http.get("/stats").json()["model"])
    run(page, **CAT)
    metrics = r"4 tokens · first in [\d.]+ m?s · [\d.,]+ tokens/s · reached the token limit"
    expect(page.locator(".metrics")).to_have_text(re.compile(metrics))
    finish(page)
    assert page.locator(".reply").text_content() == " cat cat cat cat"

    id = page.locator("#request-id").inner_text()
    record = server.http.get(f"/stats/requests/{id}").json()
    widths = [
        page.locator(f"#bar .{name}").bounding_box()["width"]
        for name in ("queue", "prefill", "decode")
    ]
    times = [record["timings"][name] for name in ("queue_ms", "prompt_ms", "predicted_ms")]
    assert [width / sum(widths) for width in widths] == pytest.approx(
        [time / sum(times) for time in times], abs=0.02
    )
    cells = page.locator("#phases tr", has_text="decode").locator("td").all_inner_texts()
    assert cells[3:] == [
        *record["backends"]["decode"]["attention"],
        *record["backends"]["decode"]["linear"],
    ]
    for name, size in record["memory"].items():
        assert number(page.locator(f"#{name}")) == pytest.approx(size / 2**20, abs=0.06, rel=0.005)
    expect(page.locator("#recent tr").first).to_have_attribute("data-id", id)
    assert all(url.startswith(server.url) for url in fetched)


def test_output_is_text_and_never_html(page, server):
    markup = '<img src=x onerror="document.title=1"><b>llama</b> &amp; 🦙\n<script>document.title=2</script>'
    page.goto(server.url)
    page.get_by_label("Mode", exact=True).select_option("Completion")
    run(page, markup, max_tokens=1, echo=True, **CAT)
    expect(page.locator(".metrics")).to_contain_text("token limit")
    assert page.locator(".turn > p").all_text_contents() == [markup, f"{markup} cat"]
    assert (page.locator(".turn p *").count(), page.title()) == (0, "llamita")


def test_it_streams_shows_live_kv_and_stops(page, server):
    page.goto(server.url)
    run(page, max_tokens=8000, ignore_eos=True)
    expect(page.locator(".reply")).not_to_be_empty()
    expect(page.locator("#running")).to_have_text("1")
    assert number(page.locator("#kv-now")) > 0

    button(page, "Stop").click()
    expect(page.locator("#recent tr[aria-current=true]")).to_contain_text("cancelled")
    expect(page.locator("#kv-now")).to_have_text("0.0 MiB")
    # From the history, since the stream never got to its metrics.
    assert number(page.locator("#kv_bytes")) > 0
    expect(page.locator(".metrics")).to_have_text(re.compile("first in .* stopped"))
    expect(page.locator("#error")).to_be_empty()


def test_a_follow_up_has_the_turns_before_it_until_a_new_chat(page, server):
    page.goto(server.url)
    run(page, "One", 2, **CAT)
    finish(page)
    follow_up = run(page, "Two", 3, **CAT)
    finish(page)
    assert roles_and_texts(follow_up) == [
        ("user", "One"),
        ("assistant", " cat cat"),
        ("user", "Two"),
    ]
    expect(page.locator(".turn > p")).to_have_text(["One", "cat cat", "Two", "cat cat cat"])
    expect(page.locator(".metrics")).to_contain_text(["2 tokens · first in", "3 tokens · first in"])
    expect(page.get_by_label("Prompt")).to_be_empty()

    run(page, "Three", 8000, ignore_eos=True)
    expect(page.locator(".reply").nth(2)).not_to_be_empty()
    button(page, "New chat").click()
    expect(page.locator("#recent tr").first).to_contain_text("cancelled")
    assert roles_and_texts(run(page, "Four", 1, **CAT)) == [("user", "Four")]
    expect(page.locator(".turn > p")).to_have_text(["Four", "cat"])


def test_reasoning_is_set_apart_and_not_sent_back(page, server):
    deltas = (
        {"role": "assistant", "reasoning_content": "Let me"},
        {"reasoning_content": " see."},
        {"content": "Yes."},
    )
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    reply = {"body": f"{events}data: [DONE]\n\n", "headers": {"x-request-id": "scripted"}}
    page.goto(server.url)
    # The default model never reasons.
    page.route("**/completions", lambda route: route.fulfill(**reply), times=1)
    page.get_by_label("Prompt").fill("One")
    button(page, "Run").click()
    expect(page.locator(".reply")).to_have_text("Yes.")
    assert page.locator("details .reasoning").inner_text() == "Let me see."
    assert run(page, "Two")["messages"][1] == {"role": "assistant", "content": "Yes."}
    finish(page)
    expect(page.locator("details").last).to_be_hidden()


def test_a_double_click_acts_once(page, server):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    page.goto(server.url)
    # It keeps its prompt, so that Run could run again.
    page.get_by_label("Mode", exact=True).select_option("Completion")
    page.get_by_label("Max tokens").fill("8000")
    add_fields(page, ignore_eos=True)
    button(page, "Run").dblclick(delay=60)
    expect(page.locator(".metrics")).to_have_text(re.compile(r"^\d\d+ tokens$"))
    button(page, "Stop").dblclick(delay=60)
    expect(page.locator("#recent tr[aria-current=true]")).to_contain_text("cancelled")
    assert len(posts) == 1

    page.get_by_label("Max tokens").fill("1")
    button(page, "Run").click()
    expect(page.locator(".metrics").nth(1)).to_contain_text("first in")
    finish(page)
    page.mouse.down(click_count=2)  # the second half, after the reply has ended
    page.mouse.up(click_count=2)
    assert page.locator(".turn").count() == 2


def click_twice(page, target):
    """As a hand does it: on one point, whatever has moved there."""
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    page.mouse.click(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] - 2)
    page.wait_for_timeout(250)
    page.mouse.click(x, y)


@pytest.mark.parametrize("width", [390, 1000, 1280])
def test_two_clicks_on_one_point_act_once(page, tiny, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(tiny.url)
    page.get_by_label("API key").fill("sesame")
    button(page, "Connect").click()
    run(page, "One")
    finish(page)
    page.evaluate("document.getElementById('key-form').hidden = false")
    page.get_by_label("API key").fill("sesame")
    click_twice(page, button(page, "Connect"))
    expect(page.locator(".turn")).to_have_count(1)

    page.route("**/completions", lambda route: None)  # so that the reply never ends
    page.get_by_label("Prompt").fill("Two")
    # Whatever the fonts and the layout, Stop is then under the pointer.
    page.evaluate("""document.getElementById("ask").addEventListener("submit", () => {
        const [run, stop] = ["run", "stop"].map((id) => document.getElementById(id));
        const shift = run.getBoundingClientRect().bottom - stop.getBoundingClientRect().bottom;
        stop.style.transform = `translateY(${shift}px)`;
    })""")
    click_twice(page, button(page, "Run"))
    expect(page.locator(".turn")).to_have_count(2)
    expect(button(page, "Stop")).to_be_enabled()
    button(page, "Stop").press("Enter")
    expect(page.get_by_label("Prompt")).to_be_focused()


def test_a_full_conversation_goes_on_and_a_completion_stands_apart(page, server):
    page.goto(server.url)
    for prompt in ("word " * 200, "Again"):
        run(page, prompt, max_tokens=8100 if prompt == "Again" else 1, stop=[" "], **CAT)
        finish(page)
    expect(page.locator(".metrics").last).to_contain_text("2 early messages left out")
    page.get_by_label("Mode", exact=True).select_option("Completion")
    run(page)
    expect(page.get_by_text("not part of the chat").filter(visible=True)).to_have_count(1)


def test_on_a_phone_a_tap_shows_the_metrics(page, server):
    page.set_viewport_size({"width": 390, "height": 600})
    server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
    page.goto(server.url)
    page.locator("#recent tr").first.click()
    expect(page.locator("#ttft")).to_be_in_viewport()


def test_the_status_and_the_chart_follow_a_server_that_goes(page, tiny_model):
    with serving(model=tiny_model, threads=1, api_key="sesame") as server:
        page.goto(server.url)
        expect(page.locator("#health")).to_have_text("the API key is needed")
        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#health")).to_have_text("the server is not answering")
        server.process.send_signal(signal.SIGCONT)
        page.get_by_label("API key").fill("sesame")
        button(page, "Connect").click()
        expect(page.locator("#kv-line")).not_to_have_attribute("points", "")
    expect(page.locator("#kv-line")).to_have_attribute("points", "")


def test_the_chart_has_the_peak_of_requests_that_last_one_step(page, server):
    # Of an earlier test.
    wait_until(lambda: not server.http.get("/stats").json()["kv"]["blocks_recent_peak"])
    page.goto(server.url)
    expect(page.locator("#health")).to_have_text("live")
    body = {"prompt": [[token] for token in range(40)], "max_tokens": 1}
    held = server.http.post("/v1/completions", json=body).json()["memory"]["kv_bytes"]
    expect(page.locator("#kv-peak")).to_have_text(f"peak {held / 2**20:.1f} MiB")
    heights = page.locator("#kv-line").evaluate("line => [...line.points].map(point => point.y)")
    assert max(heights) - min(heights) == pytest.approx(0.9)


def test_each_line_runs_in_its_own_direction(page, server):
    text = "שלום עולם!\nHello, world! This line is the longer one."
    page.goto(server.url)
    page.get_by_label("Mode", exact=True).select_option("Completion")
    run(page, text, max_tokens=1, echo=True, **CAT)
    finish(page)
    assert page.get_by_label("Prompt").evaluate("box => getComputedStyle(box).direction") == "rtl"
    left_edges = """(p, offsets) => offsets.map(offset => {
        const range = new Range();
        range.setStart(p.firstChild, offset), range.setEnd(p.firstChild, offset + 1);
        return range.getBoundingClientRect().left })"""
    offsets = [0, text.index("!"), text.index("H"), text.index(".")]
    for part in (".prompt", ".reply"):
        shin, exclamation, h, period = page.locator(part).evaluate(left_edges, offsets)
        assert h < exclamation < shin and h < period


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_each_mode_has_an_example_that_gets_a_reply(page, server, mode):
    page.goto(server.url)
    page.get_by_label("Mode", exact=True).select_option(mode)
    add_fields(page, temperature=0, max_tokens=6)
    button(page, "Run").click()
    expect(page.locator(".metrics")).to_contain_text("6 tokens · first in")
    assert len(page.locator(".reply").inner_text().split()) >= 3


def test_a_clicked_row_is_tied_to_its_own_text_or_to_none(page, server):
    page.goto(server.url)
    for max_tokens in (2, 3):
        run(page, max_tokens=max_tokens, **CAT)
        finish(page)
    id = server.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).json()["id"]
    page.locator(f"#recent tr[data-id='{id}']").click()
    expect(page.locator("#subject")).to_have_text("Time and memory of a request outside this chat")
    expect(page.locator(".turn[aria-current=true]")).to_have_count(0)

    page.locator("#recent tr").nth(2).click()
    expect(page.locator("#subject")).to_have_text("Time and memory of turn 1")
    expect(page.locator(".turn[aria-current=true] .reply")).to_have_text("cat cat")
    page.locator(".metrics").last.click()
    expect(page.locator("#phases tr", has_text="decode").locator("td").nth(2)).to_have_text(
        re.compile("^3")
    )


def test_a_row_keeps_a_key_press_and_a_selection_while_other_requests_end(page, server):
    def listed_request():
        id = server.http.post("/v1/completions", json={"prompt": [5] * 7, "max_tokens": 1}).json()[
            "id"
        ]
        expect(page.locator("#recent tr").first).to_have_attribute("data-id", id)
        return id

    page.goto(server.url)
    id = listed_request()
    row = page.locator(f"#recent tr[data-id='{id}']")
    row.locator("td").nth(1).select_text()
    listed_request()
    assert page.evaluate("getSelection().toString()").strip() == "7"

    row.get_by_role("button").focus()
    page.keyboard.down("Space")
    listed_request()
    page.keyboard.up("Space")
    assert page.locator("#request-id").text_content() == id

    ids = [listed_request() for _ in range(8)]
    assert (
        page.locator("#recent tr").evaluate_all("rows => rows.map(row => row.dataset.id)")
        == ids[::-1]
    )


def test_another_clients_request_is_listed_and_fits_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    id = server.http.post(
        "/v1/completions", json={"prompt": [5] * 7, "max_tokens": 3, **CAT}
    ).json()["id"]
    row = page.locator(f"#recent tr[data-id='{id}']")
    row.get_by_role("button").press("Enter")
    assert row.locator("td").all_text_contents()[1:3] == ["7", "3"]
    expect(page.locator("#request-id")).to_have_text(id)
    run(page, **CAT)
    finish(page)
    # The last change to the list.
    expect(page.locator("#recent tr").nth(1)).to_have_attribute("data-id", id)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert (
        min(page.get_by_role("button").evaluate_all("all => all.map(each => each.offsetHeight)"))
        >= 44
    )
    assert page.locator("#transcript").bounding_box()["height"] >= 350


def test_a_refusal_is_shown_and_keeps_the_prompt_and_the_last_reply(page, server):
    page.goto(server.url)
    run(page, "One", 2, **CAT)
    finish(page)
    id = page.locator("#request-id").inner_text()
    run(page, "word " * 9000)
    expect(page.locator("#error")).to_contain_text("maximum context length is")
    assert page.get_by_label("Prompt").input_value() == "word " * 9000
    expect(page.locator(".turn > p")).to_have_text(["One", "cat cat"])
    expect(page.locator("#request-id")).to_have_text(id)
    assert roles_and_texts(run(page, "Two", **CAT)) == [
        ("user", "One"),
        ("assistant", " cat cat"),
        ("user", "Two"),
    ]
    expect(page.locator(".reply").last).to_have_text("cat cat cat cat")
    expect(page.locator("#error")).to_be_empty()


def test_an_api_key_and_then_a_server_that_freezes_dies_and_restarts(
    page, model_folder, tiny_model
):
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
        expect(page.locator(".metrics")).to_have_text(re.compile(r"\d+ tokens"))
        expect(page.locator("#running")).to_have_text("1")
        server.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#health")).to_have_text("the server is not answering")
        expect(page.locator("#running")).to_be_empty()
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#health")).to_have_text("live")

        server.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1})
        expect(page.locator("#recent tr")).to_have_count(1)
        page.locator("#recent tr").click()
        expect(page.locator("#subject")).to_contain_text("outside this chat")
        server.process.kill()
        expect(page.locator("#error")).to_have_text("Failed: the server is out of reach")
        expect(page.locator("#health")).to_have_text("the server is out of reach")

    with serving((*LLAMITA, "serve", "--port", server.url.rpartition(":")[2]), model=tiny_model):
        expect(page.locator("#health")).to_have_text("live")
        expect(page.locator("#model")).to_have_text(str(tiny_model))
        expect(page.locator("#recent tr")).to_have_count(0)
        assert page.locator("#subject").text_content() == "Time and memory"
        expect(page.locator("#error")).to_be_empty()
        expect(page.locator(".reply")).not_to_be_empty()
        expect(page.locator(".metrics")).to_contain_text("failed")


def test_models_are_chosen_and_told_apart(page, tiny_model):
    with serving(model=f"find={EMBEDDER},one={tiny_model},two={tiny_model}", threads=1) as server:
        page.goto(server.url)
        choice = page.get_by_label("Model", exact=True)
        expect(choice.locator("option")).to_have_text(["one", "two"])
        choice.select_option("two")
        expect(page.locator("#model")).to_have_text("two")
        assert run(page)["model"] == "two"
        finish(page)
        server.http.post("/v1/embeddings", json={"input": "Hello"})
        expect(page.locator("#recent .owner")).to_have_text(["find", "two"])
        expect(page.locator("#outcomes")).to_have_text("2 completed")
        expect(page.locator(".metrics")).to_have_text(re.compile(r"^two · \d+ tokens? · "))
        expect(page.locator("#request-model")).to_have_text("two")
        page.locator("#recent tr").first.click()
        expect(page.locator("#request-model")).to_have_text("find")


def change_stats(page, change):
    def answer(route):
        stats = route.fetch().json()
        route.fulfill(json=stats | {"models": change(stats["models"])})

    page.route("**/stats", answer)


def connect(page, url):
    page.add_init_script("sessionStorage.setItem('llamita-key', 'sesame')")
    page.goto(url)
    expect(page.locator("#health")).to_have_text("live")


@pytest.mark.parametrize("width", [360, 1280])
def test_long_names_show_where_they_differ(page, tiny, width):
    names = [f"/srv/models/support/SmolLM2-Instruct/checkpoint-{step}" for step in (100, 200)]
    tiny.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
    record = tiny.http.get("/stats/requests").json()["data"][0] | {"model": names[1]}
    change_stats(page, lambda models: [models[0] | {"model": name} for name in names])
    page.route("**/stats/requests", lambda route: route.fulfill(json={"data": [record]}))
    page.route("**/tokenizer_info*", lambda route: route.fulfill(json={"chat_template": "a"}))
    page.set_viewport_size({"width": width, "height": 700})
    connect(page, tiny.url)
    expect(page.locator("#choice option")).to_have_text(["…/checkpoint-100", "…/checkpoint-200"])
    cell = page.locator("#recent .owner")
    expect(cell).to_have_text(names[1])
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    page.unroute_all(behavior="ignoreErrors")


def test_the_menu_follows_a_reload(page, tiny):
    def answer(route):
        stats = route.fetch().json()
        models = [stats["models"][0] | {"model": name} for name in ("a", "b")]
        route.fulfill(json=stats | {"models": models, "reloads": {"completed": 1}})

    connect(page, tiny.url)
    page.route("**/tokenizer_info*", lambda route: route.fulfill(json={"chat_template": "a"}))
    page.route("**/stats", answer)
    expect(page.locator("#choice option")).to_have_text(["a", "b"])
    page.unroute_all(behavior="ignoreErrors")


def test_a_server_that_cannot_generate_offers_no_run(page, tiny):
    change_stats(page, lambda models: [models[0] | {"task": "embed"}])
    connect(page, tiny.url)
    expect(page.get_by_text("No model on this server generates text")).to_be_visible()
    expect(button(page, "Run")).to_be_hidden()
    page.unroute_all(behavior="ignoreErrors")


def test_a_refusal_outlasts_the_loading_of_the_model(page, tiny):
    connect(page, tiny.url)
    loading = {"status": 503, "json": {"error": {"message": "the model is loading"}}}
    page.route("**/health", lambda route: route.fulfill(**loading))
    expect(page.locator("#health")).to_have_text("the model is loading")
    run(page, top_p=7)
    expect(page.locator("#error")).to_contain_text("top_p")
    page.unroute("**/health")
    expect(page.locator("#health")).to_have_text("live")
    assert "top_p" in page.locator("#error").inner_text()


def test_the_keys_form_goes_when_the_server_drops_its_key(page, tiny):
    page.goto(tiny.url)
    expect(page.get_by_label("API key")).to_be_visible()
    page.set_extra_http_headers({"x-api-key": "sesame"})  # to the page, a server with no key
    expect(page.locator("#health")).to_have_text("live")
    expect(page.get_by_label("API key")).to_be_hidden()


def test_a_double_tap_that_drifts_onto_stop_does_not_stop(browser, tiny):
    with browser.new_context(has_touch=True, viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        connect(page, tiny.url)
        page.route("**/completions", lambda route: None)  # so that the reply never ends
        # However slow the machine, the touches are then within a double tap's time.
        page.evaluate(
            """Object.defineProperty(Event.prototype, "timeStamp", {
            get() { return (this.time ??= window.now); },
        })"""
        )
        page.evaluate("window.now = 0")
        button(page, "Run").tap()
        button(page, "Stop").tap()
        expect(page.locator(".turn")).to_have_count(1)
        assert button(page, "Stop").is_enabled()
        page.evaluate("window.now = 1000")
        button(page, "Stop").tap()
        finish(page)


def test_enter_sends_and_shift_enter_makes_a_new_line(page, tiny):
    connect(page, tiny.url)
    page.get_by_label("Max tokens").fill("1")
    box = page.get_by_label("Prompt")
    box.fill("One")
    box.press("Shift+Enter")
    box.press("2")
    box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    with page.expect_request("**/completions") as sent:
        box.press("Enter")
    assert roles_and_texts(sent.value.post_data_json) == [("user", "One\n2")]
    finish(page)
    expect(box).to_be_empty()
