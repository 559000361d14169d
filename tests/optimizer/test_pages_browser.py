"""The pages in headless Chromium, with markup in every name."""

import shutil

import pytest

from kernelwright.optimizer.bench import summarize
from kernelwright.optimizer.pages import bench_page, optimize_page, profile_page, write_page
from kernelwright.optimizer.pages.text import visible
from tests.optimizer.page_samples import HOSTILE, plans, profile, region, report

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FOLDER = 'javascript:<b> "a" #1?x=%41 & 卷积'
STRAY = "script, img, marquee, iframe, link, object, [onmouseover]"
CLIPPED = """[...document.querySelectorAll('section, .tile')]
    .filter(box => box.scrollWidth > box.clientWidth).length"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def tab(browser):
    with browser.new_page() as page:
        yield page


def optimized(_):
    target = {"name": HOSTILE, "regions": [region(HOSTILE, 0)], "left_to_pytorch": [HOSTILE]}
    others = [report(HOSTILE, 1) | {"case": HOSTILE}]
    given = report(HOSTILE, 110) | {"device": HOSTILE, "target": target, "others": others}
    return optimize_page(given, plans(HOSTILE))


def profiled(_):
    given = profile(HOSTILE)
    given["kernels"][0]["arithmetic"] = name = "_$x$</svg><img>卷积\0"  # it labels a ceiling
    return profile_page(given | {"ceilings": given["ceilings"] | {name: 1e14}})


def benched(out):
    done = {"status": "done", "verified": True, "plan": HOSTILE, "summary": HOSTILE}
    ms = {"best_peer": "eager", "ms": {"eager": 2, "kernelwright": 1}, "floor_ms": None}
    rows = [
        done | ms | {"problem": FOLDER, "speedup": 2},
        done | ms | {"problem": HOSTILE[:-5], "speedup": 0.9},
        done | {"problem": "untimed", "speedup": None, "evidence": "interpreted"},
        {"problem": HOSTILE, "status": "failed", "summary": HOSTILE},
        {"problem": "late", "status": "pending", "summary": "not reached"},
    ]
    write_page(out / FOLDER, lambda: optimize_page(report("linked", 0), []))
    return bench_page(summarize(rows), HOSTILE, "CPU", out)


@pytest.mark.parametrize(("make", "plots"), [(optimized, 4), (profiled, 1), (benched, 1)])
def test_a_page_is_offline_fits_its_window_and_keeps_markup_as_text(tab, tmp_path, make, plots):
    write_page(tmp_path, lambda: make(tmp_path))
    address, requests, complaints = (tmp_path / "report.html").as_uri(), [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("pageerror", lambda error: complaints.append(error.message))
    tab.goto(address)
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert tab.text_content("h1") == visible(HOSTILE)
    assert tab.locator(STRAY).count() == 0
    assert "default-src 'none'" in tab.get_attribute("meta[http-equiv]", "content")
    for width in (1280, 400):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.evaluate(CLIPPED) == 0
        boxes = [plot.bounding_box() for plot in tab.locator("figure > svg").all()]
        assert [box["width"] > 300 and box["height"] > 200 for box in boxes] == [True] * plots
    assert (requests, complaints) == ([address], [])
    if make is optimized:
        assert (
            tab.text_content("pre").strip()
            == visible(plans(HOSTILE)[0].operators[0].program.kernels[0].source).strip()
        )
    if make is profiled:
        assert "_$x$</svg><img>卷积\\x00" in tab.text_content("svg")


def test_a_row_links_to_its_page_whatever_its_name(tab, tmp_path):
    write_page(tmp_path, lambda: benched(tmp_path))
    tab.goto((tmp_path / "report.html").as_uri())
    assert tab.locator("a").all_text_contents() == [FOLDER]
    tab.click("a")
    assert tab.text_content("h1") == "linked"
