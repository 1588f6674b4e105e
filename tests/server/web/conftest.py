import os
import shutil

import pytest
from selenium import webdriver


@pytest.fixture(scope="session")
def find_program():
    def find_executable(name):
        if not (path := shutil.which(name)):
            abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            abort_test(f"needs {name}: apt-get install chromium chromium-driver prometheus")
        return path

    return find_executable


@pytest.fixture(scope="session")
def chromium(find_program, tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        *("--disable-dev-shm-usage", "--window-size=1440,1200"),
        f"--user-data-dir={tmp_path_factory.mktemp('chromium')}",
        # Only this name resolves, so the browser stays on loopback.
        "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    for flag in flags:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    chromium.get_log("browser")
    yield chromium
    chromium.get("about:blank")


@pytest.fixture
def resize_viewport(browser):
    def set_size(width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    yield set_size
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
