import os

import pytest

from fedwarden_common.proxy import find_proxy, format_proxy_advice

URL, HOST = "http://proxy.test:3128", "fl.example.org"


@pytest.mark.parametrize(
    ("environment", "host", "expected_variable"),
    [
        ({}, HOST, None),
        ({"http_proxy": URL}, HOST, "http_proxy"),
        ({"http_proxy": URL, "https_proxy": URL}, HOST, "https_proxy"),
        ({"https_proxy": URL, "grpc_proxy": URL}, HOST, "grpc_proxy"),
        ({"https_proxy": URL, "grpc_proxy": ""}, HOST, None),
        ({"https_proxy": URL}, "localhost", None),
        ({"https_proxy": URL, "no_proxy": "other.test, .Example.org"}, HOST, None),
        ({"https_proxy": URL, "no_proxy": "*"}, HOST, None),
        ({"https_proxy": URL, "no_proxy": ""}, HOST, "https_proxy"),
        ({"https_proxy": URL, "no_proxy": HOST, "no_grpc_proxy": "a.test"}, HOST, "https_proxy"),
        ({"https_proxy": URL, "no_proxy": "192.0.2.0/25"}, "192.0.2.7", None),
        ({"https_proxy": URL, "no_proxy": "192.0.2.0/25"}, "192.0.2.200", "https_proxy"),
        ({"https_proxy": URL, "no_proxy": "192.0.2.0/25,2001:db8::/32"}, "2001:db8::1", None),
    ],
)
def test_the_proxy_is_selected_by_the_rules_of_grpc(
    monkeypatch, environment, host, expected_variable
):
    monkeypatch.setattr(os, "environ", environment)
    proxy = find_proxy(host)
    assert (proxy and proxy.variable) == expected_variable


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HTTPS_PROXY", URL),
        ("https_proxy", "proxy.test:3128"),
        ("https_proxy", "socks5://proxy.test:1080"),
        ("https_proxy", "http://proxy.test:port"),
    ],
)
def test_an_ignored_variable_is_named_in_the_advice(monkeypatch, variable, value):
    monkeypatch.setattr(os, "environ", {variable: value})
    assert find_proxy(HOST) is None
    assert f"${variable} is not used" in format_proxy_advice(HOST)
    assert format_proxy_advice("localhost") == ""
