"""The report page, in a real browser."""

import dataclasses
import importlib
import random
import shutil

import pytest

from graph_protocol import EdgeRow, Finding, TensorRow
from report_samples import (
    AWKWARD_NAMES,
    EMPTY,
    Builder,
    flat,
    long_names,
    named,
    profiled,
    transformer,
    whole,
)

CHROMIUM = ["chromium", "chromium-browser", "google-chrome"]
FIREFOX = ["firefox-esr", "firefox"]
# Without these, Chromium calls home.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]

DESKTOP = {"width": 1280, "height": 960}
PHONE = {"width": 390, "height": 800}

OPEN_ALL = "() => { scopeBoxes.forEach((scope) => (scope.open = true)); drawGraph(); }"
# Samples every edge, and lists the closed boxes that one runs through.
CROSSED_BOXES = """() => picture.edges.flatMap(({element}) => {
  const length = element.getTotalLength();
  const points = Array.from({length: 40}, (_, i) => element.getPointAtLength(length * i / 39));
  return picture.boxes.filter((box) => !box.open && points.some(({x, y}) =>
    x > box.x + 1 && x < box.x + box.width - 1 && y > box.y + 1 && y < box.y + box.height - 1
  )).map(boxName);
})"""
OVERLAPS = """() => picture.boxes.filter((a) => a.parent.children.some((b) => a !== b &&
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height
)).map(boxName)"""


@pytest.fixture(scope="module")
def tab(pytestconfig):
    """In Chromium, or with `--firefox` in the system's Firefox, through WebDriver BiDi."""
    is_firefox = pytestconfig.getoption("--firefox")
    load = importlib.import_module if is_firefox else pytest.importorskip
    playwright = load("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, FIREFOX if is_firefox else CHROMIUM)), None)
    if executable is None:
        if is_firefox:
            pytest.fail("--firefox needs Firefox on PATH")
        pytest.skip("needs Chromium or Chrome on PATH")
    with playwright.sync_playwright() as driver:
        if is_firefox:
            browser = driver.firefox.launch(channel="moz-firefox", executable_path=executable)
            yield browser.new_page(viewport=DESKTOP)
        else:
            browser = driver.chromium.launch(executable_path=executable, args=QUIET)
            yield browser.new_page(viewport=DESKTOP, offline=True, has_touch=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Open a page from a file. The test fails if the page errs, logs or fetches anything."""
    path = tmp_path / "report.html"
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error.stack),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: (
            request.url.startswith(path.as_uri()) or problems.append(request.url)
        ),
    }

    def open_page(text, viewport=DESKTOP):
        path.write_text(text, encoding="utf-8")
        tab.set_viewport_size(viewport)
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
    assert "attn 33.55 M 1.00 MiB 512.00 KiB" in rows(page, "#costs")
    page.get_by_role("tab", name="Operators").click()
    assert rows(page, "#costs")[:2] == ["MatMul 21 377.49 M", "Attention 4 33.55 M"]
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
    page.evaluate(OPEN_ALL)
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
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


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
    page.evaluate(OPEN_ALL)
    assert page.locator(".box.node").count() == 50
    assert page.locator(".edge").count() == len(builder.edges)
    assert page.evaluate(OVERLAPS) == []
    assert page.evaluate(CROSSED_BOXES) == []


def test_a_model_inside_one_wrapper_opens_on_its_layers(show):
    builder = Builder()
    body = builder.scope("body")
    last = builder.node("Embed", scope=body)
    for scope in [body] * 48 + [builder.scope("layer", body)] * 8:
        last = builder.node("Add", last, scope=scope)
    page = show(builder.report().to_html())
    assert box(page, "layer").count() == 1
    assert page.locator("#costs .link").all_inner_texts() == ["main", "body", "layer"]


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
        frame.locator(".box.node").first.click()
        assert frame.locator("#details h3").text_content() == title


def items(page, heading):
    found = page.locator("#details").get_by_role("group", name=heading).locator(".item")
    return [" ".join(text.split()) for text in found.all_inner_texts()]


def test_a_node_shows_its_attributes_and_inputs(show):
    page = show(whole().to_html())
    find(page, "dense")
    assert items(page, "Attributes") == ["transB 1"]
    expected = ["x float32[2, 4]", "dense.weight float32[2, 4]", "omitted", "axes int64[1] = [1]"]
    assert items(page, "Inputs") == expected
    page.locator("#details").get_by_role("button", name="x", exact=True).click()
    assert items(page, "Used by") == ["dense Gemm", "big Conv, capture"]
    assert page.inner_text("#given").split("\n") == ["Given", "x float32[2, 4]", "batch = 2"]


def test_weights_inputs_and_outputs_are_drawn_and_found(show):
    page = show(whole().to_html())
    titles = {
        kind: page.locator(f".box.{kind} > title").all_text_contents()
        for kind in ("input", "output", "weight")
    }
    assert titles == {
        "input": ["x", "flag", "state"],
        "output": ["p", "next", "y"],
        "weight": ["spare"],
    }
    lines = box(page, "dense").locator(".embedded text")
    assert lines.all_text_contents() == ["weight ⟨2\N{MULTIPLICATION SIGN}4⟩", "= [1]"]
    lines.first.click()
    assert [item.split()[0] for item in items(page, "Used by")] == ["dense", "small", "step"]
    for name, kind in [
        ("spare", "weight"),
        ("flag", "input"),
        ("y", "output"),
        ("list", "Constant"),
    ]:
        find(page, name)
        assert page.inner_text("#details dd") == kind
        assert selection_is_in_view(page)
    find(page, "then")
    assert items(page, "Captures") == ["hidden float32[2, 4]", "x float32[2, 4]"]
    assert page.evaluate(CROSSED_BOXES) == []


def test_captures_are_listed_once_from_edges_alone(show):
    builder = Builder()
    outer, body = builder.node("A", name="outer"), builder.scope("body", kind="loop")
    for _ in range(2):
        builder.node("B", scope=body, captures=[outer])
    builder.own(builder.node("Loop"), body)
    page = show(builder.report().to_html())
    find(page, "body")
    assert items(page, "Captures") == ["outer"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["Gemm and 1 not run 2 3.03 k", "Conv 1 100", "Loop 1 0"]),
        ({"taken": False, "iterations": 1}, ["Gemm 3 1.04 k", "Conv and 1 not run 0 0"]),
        ({"taken": None}, ["Gemm 3 3.03 k", "Conv 1 100", "If 1 0"]),
        ({"loop_macs": 2000}, ["Gemm and 1 not run 2 2.03 k", "Loop 1 0"]),
        ({"iterations": None}, ["Gemm and 1 not run 2 unknown", "Conv 1 100"]),
    ],
)
def test_operator_totals_look_inside_branches_and_loops(show, options, expected):
    page = show(whole(**options).to_html())
    page.get_by_role("tab", name="Operators").click()
    assert set(expected) <= set(rows(page, "#costs"))


def test_a_branch_that_does_not_run_is_marked(show):
    page = show(whole().to_html())
    find(page, "small")
    assert page.locator(".box.idle > title").all_text_contents() == ["else", "small", "q"]
    assert "does not run" in page.inner_text("#details")
    page.get_by_role("tab", name="Nodes").click()
    assert rows(page, "#costs")[-1].startswith("small Gemm does not run")


PLACES = {
    "main": "main",
    "main/choose/else": "else",
    "main/repeat/body/step": "step",
    "main/repeat/body/gone": "body",
    "then/big": "big",
    "main/list": "list",
    "uncalled/dense": "main",
    "model.py:12": "main",
}


def test_every_finding_leads_somewhere_and_errors_are_counted_first(show):
    findings = [Finding("error" if "/" in at else "warning", "code", "text", at) for at in PLACES]
    page = show(dataclasses.replace(whole(), findings=tuple(findings)).to_html())
    assert page.locator("header button").all_inner_texts() == ["6 errors", "2 warnings"]
    for location, name in PLACES.items():
        page.locator("#findings").get_by_role("button", name=location, exact=True).click()
        assert page.inner_text("#details h3") == name
        assert location in page.inner_text("#details")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_long_names_keep_the_part_that_differs(show, viewport):
    report = long_names()
    page = show(report.to_html(), viewport)
    page.get_by_role("tab", name="Nodes").click()
    assert page.locator("#costs .link").all_inner_texts() == [node.name for node in report.nodes]
    clipped = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.tagName)"
    assert page.locator("html, section:not(#graph), .scroll, td").evaluate_all(clipped) == []
    captions = page.locator(".box > .caption").all_text_contents()
    assert all(f".{index}…" in caption for index, caption in enumerate(captions))
    assert len(captions) == 12


def test_a_selection_has_an_address_and_back_returns_to_it(show):
    page = show(transformer().to_html())
    title = page.locator("#details h3")
    find(page, "Mul_42")
    first = page.url
    assert first.endswith("#node=Mul_42")
    page.get_by_role("button", name="main/choose/else_branch/result").click()
    page.reload()
    assert "Identity" in page.locator("#details:visible").inner_text()
    page.evaluate("history.back()")
    title.filter(has_text="Mul_42").wait_for()
    assert selection_is_in_view(page)
    page.evaluate("history.back()")
    title.wait_for(state="detached")
    page.evaluate("history.forward()")
    title.filter(has_text="Mul_42").wait_for()
    page.goto(first.replace("Mul_42", "missing"))
    title.wait_for(state="detached")


def test_the_graph_works_by_keyboard(show):
    page = show(transformer().to_html())
    page.click("#collapse")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.getAttribute('aria-label')")

    assert press("Tab") == "embed"
    assert press("ArrowDown", "ArrowDown") == "blocks.1"
    assert press("Enter", "ArrowDown", "Enter") == page.inner_text("#details h3") == "LayerNorm_12"
    assert press("ArrowUp") == "blocks.0"
    assert press("Tab") == "Close"
    assert press("Escape") == "blocks.0"
    assert page.is_hidden("#details")
    assert press(*"++++", "End", "Space") == "choose"
    assert selection_is_in_view(page)
    before = box(page, "choose").bounding_box()
    assert press("Shift+ArrowLeft") == "choose"
    assert box(page, "choose").bounding_box()["x"] == pytest.approx(before["x"] + 80)
    assert press("/") == "Find a node, module, tensor or kernel"


def test_the_graph_works_by_touch(show, pytestconfig):
    if pytestconfig.getoption("--firefox"):
        pytest.skip("only Chromium's own protocol has fingers")
    page = show(transformer().to_html(), PHONE)
    page.tap("#collapse")
    box(page, "blocks.0").locator(".toggle").tap()
    assert box(page, "blocks.0").get_attribute("aria-expanded") == "true"
    screen = page.context.new_cdp_session(page)
    before = box(page, "embed").bounding_box()
    x, y = before["x"] + before["width"] / 2, before["y"] + before["height"] / 2

    def swipe(*moments):
        for index, fingers in enumerate([*moments, []]):
            kind = "touchMove" if index and fingers else "touchStart" if fingers else "touchEnd"
            points = [{"x": x + dx, "y": y + dy, "id": n} for n, (dx, dy) in enumerate(fingers)]
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        return box(page, "embed").bounding_box()

    assert swipe([(0, 0)], [(0, 20)], [(0, 60)])["y"] == pytest.approx(before["y"] + 60, abs=1)
    pinched = swipe([(-40, 60), (40, 60)], [(-50, 60), (50, 60)], [(-60, 60), (60, 60)])
    assert pinched["width"] == pytest.approx(before["width"] * 1.5, rel=0.02)
    assert page.is_hidden("#details")
    box(page, "embed").tap()
    assert page.inner_text("#details h3") == "embed"


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_profile_shows_each_kernel_and_leads_to_its_nodes(show, viewport):
    page = show(profiled().to_html(), viewport)
    assert page.locator(".figure").all_inner_texts()[-3:] == ["1", "2.40 ms", "1.60 ms"]
    assert rows(page, "#costs") == [
        "K1 MatMul_Relu layer/dense 1.05 M 2.00 KiB 2.00 ms 1.20 ms",
        "Sort torch sort 0 2.00 KiB 400.0 µs 400.0 µs",
        "K0 pack layer/dense 0 2.00 KiB 100.0 µs \N{EN DASH}",
    ]
    assert page.locator("#costs .slower").all_inner_texts() == ["1.20 ms"]
    page.get_by_role("button", name="K1 MatMul_Relu").click()
    assert page.locator(".box.related > title").all_text_contents() == ["dense", "view", "act"]
    assert page.url.endswith("#kernel=K1+MatMul_Relu")
    assert items(page, "Nodes")[0] == "layer/dense MatMul · 1.05 M MACs · 2.10 ms"
    page.locator("#details").get_by_role("button", name="F0").click()
    assert [item.split()[0] for item in items(page, "Kernels")] == ["K0", "K1"]
    find(page, "dense")
    assert [item.split()[0] for item in items(page, "Kernels")] == ["K0", "K1"]
    find(page, "k0")
    assert page.inner_text("#details h3") == "K0 pack"
    page.get_by_role("tab", name="Scopes").click()
    assert rows(page, "#costs")[1].endswith("2.10 ms 1.20 ms")
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    find(page, "sort")
    assert "no kernel" in page.inner_text("#details")
    assert page.locator(".box.fallback > title").all_text_contents() == ["sort"]


def test_unused_weights_share_one_box(show):
    spare = tuple(TensorRow(name=f"norm{n}.count", shape=(), id=100 + n) for n in range(90))
    page = show(dataclasses.replace(whole(), weights=spare).to_html())
    assert (page.locator(".box.weight").count(), box(page, "90 unused weights").count()) == (0, 1)
    find(page, "norm70.count")
    assert selection_is_in_view(page)


def test_formulas_stand_for_unknown_costs_and_add_up_by_operator(show):
    report, texts = whole(), {"dense": "8*B*S", "step": "2*B*S", "big": "(H + 1)//2"}
    nodes = tuple(
        dataclasses.replace(node, macs=None, formulas={"macs": texts[node.name]})
        if node.name in texts
        else node
        for node in report.nodes
    )
    report = dataclasses.replace(report, nodes=nodes, macs=None, formulas={"macs": "14*B*S + H"})
    page = show(report.to_html())
    assert page.inner_text("#totals div").split("\n") == ["MACs", "symbolic", "14*B*S + H"]
    page.get_by_role("tab", name="Operators").click()
    assert rows(page, "#costs")[:2] == ["Gemm and 1 not run 2 14*B*S", "Conv 1 ((H + 1)//2)"]
    find(page, "step")
    assert "2*B*S" in page.inner_text("#details")


def test_each_tab_starts_at_its_costliest_rows(show):
    page = show(transformer().to_html())
    page.get_by_role("tab", name="Nodes").click()
    assert page.evaluate("byId('cost-table').scrollTop = 500, byId('cost-table').scrollTop") > 0
    page.get_by_role("tab", name="Operators").click()
    assert page.evaluate("byId('cost-table').scrollTop") == 0


def test_long_tables_and_lists_say_what_they_leave_out_and_expand(show):
    report, text = whole(), str(list(range(20)))
    nodes = [dataclasses.replace(node, attributes={"pads": text}) for node in report.nodes]
    alive = tuple(TensorRow(name=f"t{n}", nbytes=n) for n in range(12))
    page = show(dataclasses.replace(report, nodes=tuple(nodes), peak_tensors=alive).to_html())
    page.locator("#peak-tensors").get_by_role("button", name="Show more (7 left)").click()
    assert len(rows(page, "#peak-tensors")) == 12
    find(page, "dense")
    assert items(page, "Attributes") == ["pads [0, 1, 2, 3, 4, 5, 6, 7, 12 more]"]
    page.get_by_role("button", name="12 more").click()
    assert items(page, "Attributes") == [f"pads {text}"]


def test_search_ranks_exact_words_first_and_knows_classes(show):
    builder = Builder()
    layer = builder.scope("head", note="Classifier")
    for name in "If_0/then/Add", "shift":
        builder.node("Add", name=name, scope=layer)
    builder.node("If", name="choose")
    page = show(builder.report().to_html())
    page.fill("#search", "if")
    expected = ["choose If", "If_0/then/Add Add", "head Classifier", "shift Add"]
    assert rows(page, "#matches") == expected


def test_an_operator_leads_to_its_nodes(show):
    page = show(whole().to_html())
    page.get_by_role("tab", name="Operators").click()
    page.locator("#costs").get_by_role("button", name="Gemm").click()
    assert [item.split()[0] for item in items(page, "Nodes")] == ["step", "dense", "small"]
    page.reload()
    page.locator("#details").get_by_role("button", name="dense").click()
    assert selection_is_in_view(page)


def test_a_finding_on_a_weight_or_an_output_leads_to_it(show):
    places = {"spare": "main", "p": "main/choose/then", "y": "main"}
    findings = [Finding("error", "code", f"about {name!r}", at) for name, at in places.items()]
    page = show(dataclasses.replace(whole(), findings=tuple(findings)).to_html())
    for position, name in enumerate(places):
        page.locator("#findings .link").nth(position).click()
        assert page.inner_text("#details h3") == name
        assert selection_is_in_view(page)


def test_search_is_the_first_stop_and_one_key_away_from_anywhere(show):
    page = show(whole().to_html())
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "search"
    page.get_by_role("tab", name="Nodes").click()
    page.keyboard.type("/a/b")
    assert page.input_value("#search") == "a/b"


def test_boxes_that_do_not_run_are_legible_in_the_dark(show):
    page = show(whole().to_html().replace("(prefers-color-scheme: dark)", "all"))
    find(page, "small")
    page.keyboard.press("Escape")
    style = "(e) => [getComputedStyle(e).fill, getComputedStyle(e.closest('.box')).opacity]"

    def luminance(selector):
        fill, opacity = box(page, "small").locator(selector).first.evaluate(style)
        assert opacity == "1"
        channels = [((int(x) / 255 + 0.055) / 1.055) ** 2.4 for x in fill[4:-1].split(",")]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05

    # This is WCAG's least contrast for text.
    assert min(luminance("text"), luminance(".caption")) / luminance(".body") > 4.5
