"""The routes that describe the server, and those of the web page."""

import re

import pytest

from tests.kit.processes import raw

pytestmark = pytest.mark.quick


def test_the_status_routes_describe_the_model(tiny_server):
    assert raw(tiny_server, "GET", "/health") == (200, {"status": "ok"})
    (card,) = raw(tiny_server, "GET", "/v1/models")[1]["data"]
    assert raw(tiny_server, "GET", f"/v1/models/{card['id']}") == (200, card)
    assert raw(tiny_server, "GET", "/v1/models/other")[0] == 404
    assert raw(tiny_server, "GET", "/plan")[1]["name"] == card["id"]
    assert raw(tiny_server, "GET", "/props")[1]["total_slots"] == 2


def test_every_file_that_the_page_loads_is_served(tiny_server):
    pending = ["/"]
    served = set()
    while pending:
        status, text = raw(tiny_server, "GET", pending.pop())
        assert status == 200
        names = set(re.findall(r'"(?:page|\.)/(\w+\.\w+)"', text))
        pending += [f"/page/{name}" for name in names - served]
        served |= names
    assert {"style.css", "chat.js", "markdown.js"} <= served
