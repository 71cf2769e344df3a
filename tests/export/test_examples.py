"""The examples that export: a C program, and a page in headless Chromium."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from drivers import run

EXAMPLES = Path(__file__).parents[2] / "examples"
TURN = np.linspace(0, 2 * np.pi, 30)
STROKES = {
    0: list(zip(140 - 55 * np.sin(TURN), 140 - 100 * np.cos(TURN), strict=True)),
    2: [(90, 70), (130, 40), (175, 60), (175, 110), (90, 235), (200, 235)],
    7: [(80, 50), (200, 50), (120, 240)],
}


def test_c_fits_a_pendulum(tmp_path):
    run(sys.executable, EXAMPLES / "pendulum.py", tmp_path)
    libraries, program = tmp_path.glob("*.a"), tmp_path / "pendulum"
    flags = "-std=c99", "-fsanitize=address", "-I", tmp_path
    run("cc", *flags, EXAMPLES / "pendulum.c", *libraries, "-lm", "-o", program)
    assert "stiffness 9.8100, friction 0.3500" in run(program).splitlines()[-1]


@pytest.fixture
def page(tmp_path):
    from playwright.sync_api import sync_playwright

    command = sys.executable, EXAMPLES / "digits.py", tmp_path, "--serve", "0"
    flags = ["--disable-background-networking", "--disable-component-update"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if "http" in line).split()[-1]
            with sync_playwright() as tools:
                browser = tools.chromium.launch(
                    executable_path=shutil.which("chromium"), args=flags
                )
                page, errors = browser.new_page(viewport={"width": 700, "height": 600}), []
                page.on("pageerror", errors.append)
                page.goto(address)
                yield page
                assert not errors
        finally:
            server.terminate()


def draw(page, digit):
    page.click("#clear")
    box = page.locator("canvas").bounding_box()
    for at, (x, y) in enumerate(STROKES[digit]):
        page.mouse.move(box["x"] + x, box["y"] + y)
        if at == 0:
            page.mouse.down()
    page.mouse.up()
    return page.inner_text("#status")


def test_the_page_classifies_and_learns(page):
    page.get_by_text("Ready.").wait_for()
    assert [draw(page, digit) for digit in STROKES] == [f"That looks like {x}." for x in STROKES]
    if path := os.environ.get("PULLBACK_TEST_SCREENSHOT"):
        page.screenshot(path=path)
    for _ in range(2):
        page.get_by_role("button", name="1", exact=True).click()
    assert [draw(page, digit) for digit in (0, 7)] == ["That looks like 0.", "That looks like 1."]
    page.click("#forget")
    assert page.inner_text("#status") == "That looks like 7."
