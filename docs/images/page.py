"""Takes page.png from a freshly started server: python docs/images/page.py URL"""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

url = sys.argv[1]
load = [sys.executable, "-m", "llamita.server.cli", "load", "--url", url]

with sync_playwright() as playwright:
    flags = ["--disable-background-networking", "--disable-component-update"]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
    page = browser.new_page(viewport={"width": 1140, "height": 600}, device_scale_factor=1)
    page.goto(url)
    # Real traffic, for the chart and the list.
    subprocess.run([*load, "--rate", "1", "--requests", "10", "--output-tokens", "32"], check=True)
    subprocess.run(
        [*load, "--concurrency", "6", "--requests", "6", "--output-tokens", "64"], check=True
    )
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("128")
    for turn, prompt in enumerate(("What is the capital of Peru?", "And the capital of Spain?"), 1):
        page.get_by_label("Prompt").fill(prompt)
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#subject")).to_contain_text(f"turn {turn}", timeout=60_000)
        expect(page.locator("#recent tr[aria-current=true]")).to_be_visible(timeout=60_000)
    page.screenshot(path=Path(__file__).with_suffix(".png"), full_page=True)
