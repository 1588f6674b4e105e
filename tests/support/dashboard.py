"""Reads and operates the dashboard in a browser."""

import asyncio
import threading
import time
from contextlib import contextmanager

from fedwarden_server.web.server import serve_http
from support.harness import TIMEOUT_SECONDS, wait_until

FLAGGED, LOW_SCORE = [224, 68, 62], [225, 234, 245]


def get_text(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return "\n".join(browser.execute_script(script, selector))


def wait_for_text(browser, selector, expected):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while expected not in (actual := get_text(browser, selector)):
        assert time.monotonic() < deadline, actual
        time.sleep(0.2)


def find_element(browser, selector):
    return browser.find_element("css selector", selector)


def get_cell_colour(browser, client, round_number):
    """Returns a cell's RGB value. The run must be short enough for cells of the maximum width."""
    script = "return [...arguments[0].getContext('2d').getImageData(arguments[1], 8, 1, 1).data]"
    canvas = find_element(browser, f"[data-client='{client}'] canvas")
    return browser.execute_script(script, canvas, 44 * round_number - 38)[:3]


def wait_for_cell(browser, client, round_number, colour):
    """A ban is committed before the round's scores, so the page can show it a poll earlier."""
    wait_until(lambda: get_cell_colour(browser, client, round_number) == colour, f"{client}'s cell")


def open_dashboard(browser, run):
    browser.get(f"http://127.0.0.1:{run.port + 2}/")


def assert_no_page_errors(browser):
    """No script error, no CSP violation, and nothing too wide for the window or for its box."""
    assert [e for e in browser.get_log("browser") if "getImageData" not in e["message"]] == []
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    truncated_texts = browser.execute_script("""
        return [...document.querySelectorAll("#run, #progress, #tiles p, .row button")]
            .filter((node) => node.scrollWidth > node.clientWidth)
            .map((node) => node.textContent);
    """)
    assert truncated_texts == []


@contextmanager
def serve_dashboard(browser, directory):
    """Opens the live page of `directory`, served by this process without a coordinator."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def call_on_loop(function, *arguments):
        async def call_function():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call_function(), loop).result()

    server = serve_http(directory)
    try:
        browser.get(call_on_loop(server.__enter__))
        refresh_page(browser)
        yield
    finally:
        browser.get("about:blank")
        call_on_loop(server.__exit__, None, None, None)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def refresh_page(browser):
    """Runs the page's next poll now, and waits for its render."""
    browser.execute_async_script("refreshPage().then(arguments[0])")


def read_tooltips(browser):
    """Hovers over each cell, and returns the lines of its tooltip by (client, round)."""
    tooltips = browser.execute_script("""
        const [first, last] = getElement("round-pager").textContent.match(/\\d+/g).map(Number);
        return [...document.querySelectorAll("[data-client] canvas")].flatMap((canvas) => {
            const { left, top, width } = canvas.getBoundingClientRect();
            const step = Math.min(44, width / (last - first + 1));
            return createRange(0, last - first).map((index) => {
                const position = { clientX: left + (index + 0.5) * step, clientY: top + 5 };
                canvas.dispatchEvent(new MouseEvent("mousemove", { ...position, bubbles: true }));
                return [...getElement("tooltip").children].map((line) => line.textContent);
            });
        });
    """)
    cells = {}
    for title, *lines in tooltips:
        client, _, round_number = title.rpartition(", round ")
        cells[client, int(round_number)] = lines
    return cells


def read_panel(browser, client):
    """Selects `client`, and returns the lines about its standing."""
    script = "arguments[0].click(); queue.then(arguments[1])"
    browser.execute_async_script(script, find_element(browser, f"[data-client='{client}'] button"))
    return get_text(browser, "#standing > *").split("\n")
