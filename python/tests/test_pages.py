"""The pages of `plan`, `soak` and `watch`, in a real browser."""

import json
import re
import sys

import onnx
import pytest
from browser import CHROMIUM, Browser
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from support import python

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")

MARKUP = "\"'><img src=x onerror=document.title='run'>&amp;<script>document.title='run'<\\script>"
LAYER = MARKUP + "</script></svg>"
LEAK = "import time\nkept = []\nfor _ in range(100): kept.append(b'1' * 200_000); time.sleep(0.02)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Each command's page, and its JSON."""
    folder = tmp_path_factory.mktemp("pages")
    model = folder / f"{MARKUP}.onnx"
    nodes = [make_node("Softmax", ["x"], ["a"], LAYER), make_node("MatMul", ["a", "a"], ["y"], "product")]
    x, y = (make_tensor_value_info(name, onnx.TensorProto.FLOAT, [256, 256]) for name in "xy")
    onnx.save(make_model(make_graph(nodes, "graph", [x], [y]), opset_imports=[make_opsetid("", 17)]), model)
    commands = {
        "plan": [model],
        "soak": [model, "--calls", "20", "--reloads", "3"],
        "watch": ["--", sys.executable, "-c", LEAK, MARKUP],
    }
    made = {}
    for command, words in commands.items():
        page = folder / f"{command}.html"
        made[command] = page, json.loads(python("-m", "lowtide", command, "--json", "--html", page, *words).stdout)
    return made


def brightness(browser, selector, part):
    colour = browser.evaluate(f"getComputedStyle(document.querySelector('{selector}')).{part}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("command", ["plan", "soak", "watch"])
def test_a_page_stands_alone_and_keeps_names_as_text(browser, pages, command, scheme):
    page, _ = pages[command]
    browser.open(page, scheme)
    assert [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")] == [page.as_uri()]
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    assert browser.evaluate("document.title").startswith(f"lowtide {command}: ")
    assert browser.evaluate("[document.images.length, document.scripts.length]") == [0, 1]
    assert "><img src=x onerror=document.title=" in browser.evaluate("document.getElementById('subject').innerText")
    assert "NaN" not in page.read_text()

    paper, ink = brightness(browser, "body", "backgroundColor"), brightness(browser, "svg text", "fill")
    assert (paper > 128) == (scheme == "light") and abs(paper - ink) > 100
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_arena_map_names_a_block_on_hover(browser, pages):
    page, plan = pages["plan"]
    browser.open(page)
    assert any(tensor["layer"].startswith(LAYER) for tensor in plan["peak"]["tensors"])
    tip = browser.hover(".block.peak")
    assert tip.startswith(LAYER) and "256.0 KiB" in tip and "offset" in tip
    assert browser.evaluate("document.images.length") == 0
    assert browser.hover("h1") is None


@pytest.mark.parametrize("command", ["soak", "watch"])
def test_memory_is_stacked_over_time(browser, pages, command):
    page, report = pages[command]
    browser.open(page)
    assert browser.evaluate("document.querySelector('h1').innerText") == report["summary"]
    assert browser.evaluate("document.querySelectorAll('svg .band').length") >= 4
    tip = browser.hover(".wide .column:last-of-type")
    assert "main heap" in tip and tip.endswith(f"{report['timeline']['resident_bytes'][-1] / 2**20:.1f} MiB")
