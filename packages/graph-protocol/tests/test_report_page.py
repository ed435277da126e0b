"""The report page, in a real browser."""

import dataclasses
import random
import shutil

import pytest

from graph_protocol import EdgeRow
from report_samples import AWKWARD_NAMES, EMPTY, Builder, flat, named, transformer

# Without these, Chromium calls home.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

# Samples every edge, and lists the closed boxes that one runs through.
CROSSED_BOXES = """() => picture.edges.flatMap(({element}) => {
  const length = element.getTotalLength();
  const points = Array.from({length: 40}, (_, i) => element.getPointAtLength(length * i / 39));
  return picture.boxes.filter((box) => !box.open && points.some(({x, y}) =>
    x > box.x + 1 && x < box.x + box.width - 1 && y > box.y + 1 && y < box.y + box.height - 1
  )).map(boxName);
})"""


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    executable = next(found, None)
    if executable is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=QUIET)
        yield browser.new_page(viewport={"width": 1440, "height": 960}, offline=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Open a page from a file. The test fails if the page errs, logs or fetches anything."""
    path = tmp_path / "report.html"
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error.stack),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: request.url == path.as_uri() or problems.append(request.url),
    }

    def open_page(text):
        path.write_text(text, encoding="utf-8")
        tab.goto(path.as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []


def box(page, name):
    return page.locator("#scene").get_by_label(name, exact=True)


def find(page, text):
    page.fill("#search", text)
    page.keyboard.press("Enter")


def rows(page, selector):
    return [" ".join(row.split()) for row in page.locator(f"{selector} tbody tr").all_inner_texts()]


def selection_is_in_view(page):
    canvas, chosen = (page.locator(s).bounding_box() for s in ("#canvas", ".box.selected"))
    return all(
        canvas[start] <= chosen[start] <= canvas[start] + canvas[extent] - chosen[extent]
        for start, extent in (("x", "width"), ("y", "height"))
    )


def test_totals_and_costs(show):
    page = show(transformer().to_html())
    assert page.locator(".figure").all_inner_texts() == ["411.04 M", "12.25 MiB", "1.50 MiB", "4"]
    page.get_by_label("Scopes in blocks.1").click()
    assert "blocks.1.attn 33.55 M 1.00 MiB 512.00 KiB" in rows(page, "#costs")
    page.get_by_role("tab", name="Operators").click()
    # The MatMul in the branch counts once, under the If.
    assert rows(page, "#costs")[:3] == ["MatMul 20 369.10 M", "Attention 4 33.55 M", "If 1 8.39 M"]
    page.get_by_role("tab", name="Regions").click()
    page.locator("#costs").get_by_role("button", name="F3").click()
    assert page.locator(".box.fusible.related > title").all_text_contents() == [
        "Sigmoid_41",
        "Mul_42",
    ]


def test_timeline_leads_to_the_peak(show):
    page = show(transformer().to_html())
    assert page.inner_text("#readout") == "peak of 1.50 MiB at Mul_9"
    assert rows(page, "#peak-tensors")[0] == "MatMul_7 float32[1, 128, 1024] 512.00 KiB"
    peak = page.locator("#timeline .peak").bounding_box()
    page.mouse.click(peak["x"] + peak["width"] / 2, peak["y"] + peak["height"] / 2)
    assert page.inner_text("#details h3") == "Mul_9"
    assert selection_is_in_view(page)


def test_a_finding_leads_to_its_node_among_namesakes(show):
    page = show(transformer().to_html())
    page.get_by_role("button", name="main/choose/else_branch/result").click()
    details = page.inner_text("#details")
    assert all(text in details for text in ("Identity", "capture", "the branches differ"))
    assert page.locator(".edge.capture.related").count() == 1
    assert selection_is_in_view(page)


def test_pan_zoom_and_click(show):
    page = show(transformer(layers=1).to_html())
    node = box(page, "embed")
    node.hover()
    before = node.bounding_box()
    page.mouse.down()
    page.mouse.move(before["x"] + before["width"] / 2 + 50, before["y"] + 200, steps=2)
    page.mouse.up()
    assert node.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    assert page.is_hidden("#details")
    node.click()
    assert "float32[1, 128, 256]" in page.inner_text("#details")
    page.get_by_label("Zoom in").click()
    assert node.bounding_box()["width"] == pytest.approx(before["width"] * 1.3, rel=0.02)


def test_scopes_open_and_close(show):
    page = show(transformer().to_html())
    page.click("#collapse")
    assert page.locator(".box").count() == 9
    box(page, "blocks.1").locator(".toggle").click()
    assert page.locator(".box").count() == 14
    box(page, "blocks.1").locator(".toggle").click()
    assert page.locator(".box").count() == 9


def test_every_edge_is_drawn_and_avoids_the_boxes(show):
    report = transformer(layers=2)
    page = show(report.to_html())
    assert page.locator(".box.node").count() == len(report.nodes)
    assert page.locator(".edge:not(.result)").count() == len(report.edges)
    assert page.evaluate(CROSSED_BOXES) == []


@pytest.mark.parametrize("name", [" ".join(AWKWARD_NAMES), "__proto__"], ids=["markup", "proto"])
def test_names_stay_text(show, name):
    page = show(named(name).to_html())
    page.fill("#search", name)
    assert len(rows(page, "#matches")) == 5
    for _ in range(5):
        page.keyboard.press("Enter")
        assert page.text_content("#details h3") == name
    for heading in ("Operators", "Nodes"):
        page.get_by_role("tab", name=heading).click()
        assert name in page.text_content("#costs")
    assert page.title() == f"{name} · irloom report"
    assert page.text_content("h1") == page.text_content("#findings p") == name
    assert (page.locator("script").count(), page.locator("img").count()) == (3, 0)


SHAPES = {
    "chain": lambda index: [index - 1],
    "fan": lambda index: [0] if index < 4999 else range(1, index),
    "tangle": lambda index: {index - 1, *random.Random(index).choices(range(index), k=2)},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_5000_nodes_in_one_scope(show, shape):
    report = flat(5000, SHAPES[shape])
    page = show(report.to_html())
    assert page.locator(".box").count() <= 64
    assert report.nodes[report.peak_node].name in page.inner_text("#readout")
    find(page, "add_4999")
    assert page.inner_text("#details h3") == "add_4999"
    assert selection_is_in_view(page)
    assert page.locator(".box").count() < 100
    assert page.locator("*").count() < 4000


def test_5000_nodes_in_many_scopes(show):
    page = show(transformer(layers=455).to_html())
    assert page.locator(".box").count() <= 64
    page.locator("#costs .more").click()
    page.get_by_label("Scopes in blocks.150").click()
    page.locator("#costs").get_by_role("button", name="blocks.150.attn").click()
    assert page.inner_text("#details h3") == "blocks.150.attn"
    assert selection_is_in_view(page)


def test_cycles_empty_scopes_and_unknown_sizes(show):
    builder = Builder()
    first = builder.node("A")
    builder.own(builder.node("B", builder.node("C", first)), builder.scope("body", kind="loop"))
    builder.edges += [EdgeRow(source=2, target=0, kind="order"), EdgeRow(source=1, target=1)]
    builder.edges += [EdgeRow(source=1, target=0)]
    report = builder.report()
    nodes = (dataclasses.replace(report.nodes[0], live_bytes=None, macs=None), *report.nodes[1:])
    page = show(dataclasses.replace(report, nodes=nodes).to_html())
    assert (page.locator(".edge").count(), page.locator(".gap").count()) == (4, 1)
    find(page, "body")
    assert "B_2" in page.inner_text("#details")
    page.get_by_role("tab", name="Nodes").click()
    assert rows(page, "#costs")[-1].endswith("unknown 0 B unknown")


@pytest.mark.parametrize("seed", range(3))
def test_modules_that_interleave(show, seed):
    """A module that runs several times makes a cycle of boxes out of a graph that has none."""
    chance = random.Random(seed)
    builder = Builder()
    for index in range(1, 8):
        builder.scope(f"module{index}", parent=chance.randrange(index))
    for index in range(50):
        sources = chance.sample(range(index), min(index, chance.randrange(3)))
        builder.node("Add", *sources, scope=chance.randrange(8))
    page = show(builder.report().to_html())
    page.evaluate("() => { scopeBoxes.forEach((scope) => (scope.open = true)); drawGraph(); }")
    assert page.locator(".box.node").count() == 50
    assert page.locator(".edge").count() == len(builder.edges)


def test_a_model_inside_one_wrapper_opens_on_its_layers(show):
    builder = Builder()
    body = builder.scope("body")
    last = builder.node("Embed", scope=body)
    for scope in [body] * 48 + [builder.scope("layer", body)] * 8:
        last = builder.node("Add", last, scope=scope)
    page = show(builder.report().to_html())
    assert box(page, "layer").count() == 1
    assert [row.split()[0] for row in rows(page, "#costs")] == ["▾main", "▾body", "layer"]


def test_branches_listed_after_their_owner_in_a_folded_scope(show):
    builder = Builder()
    last = builder.node("Input")
    for index in range(80):
        source, last = last, builder.node("Add", last)
        if index == 40:
            for taken in (True, False):
                branch = builder.scope(f"branch_{taken}", kind="branch", taken=taken)
                builder.node("Neg", scope=branch, captures=[source])
                builder.own(last, branch)
    page = show(builder.report().to_html())
    assert page.evaluate("picture.edges.every(({source, target}) => source.y < target.y)")
    # Of 83 nodes, one does not run.
    assert page.inner_text("#timeline .axis").split()[-1] == "82"


def test_empty_report(show):
    page = show(dataclasses.replace(EMPTY, unknown={"peak_bytes": "no shapes"}).to_html())
    assert page.locator(".figure").all_inner_texts() == ["unknown", "unknown", "unknown"]
    assert page.inner_text("#timeline") == "No timeline: no shapes"


def test_two_reports_in_one_notebook(show):
    titles = [" ".join(AWKWARD_NAMES), "second"]
    cells = "".join(named(title)._repr_html_() for title in titles)
    page = show(f'<!doctype html><meta charset="utf-8">{cells}')
    for index, title in enumerate(titles):
        frame = page.locator("iframe").nth(index).content_frame
        frame.locator(".box.node").first.wait_for(state="attached")
        assert frame.locator("h1").text_content() == title
        assert frame.locator(".box.node").count() == 3
