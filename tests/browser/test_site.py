"""Every page of the built site, as a reader meets it."""

import json
import re
import zipfile
from pathlib import Path
from urllib.parse import unquote, urldefrag

import pytest

from sitebuild.lessons import ROOT, lessons
from sitebuild.repository import wheel_name

LESSON_PAGES = [f"tutorials/{lesson.key}" for lesson in lessons()]
PAGES = [
    *sorted(path.stem for path in (ROOT / "source").glob("*.rst")),
    "tutorials/index",
    *dict.fromkeys(f"tutorials/{lesson.part}/index" for lesson in lessons()),
    *LESSON_PAGES,
    "search",
    "genindex",
]
SCROLLING_TABLES = """[...document.querySelectorAll(".table-wrapper")]
    .filter(table => table.scrollWidth > table.clientWidth).length"""
each_lesson = pytest.mark.parametrize("lesson", lessons(), ids=lambda lesson: lesson.key)


def serious_violations(page, contrast):
    axe = pytest.importorskip("axe_playwright_python.sync_playwright")
    options = {"resultTypes": ["violations"], "rules": {"color-contrast": {"enabled": contrast}}}
    if not contrast:  # then the coloured words of the code have nothing to check, and cost seconds
        page.evaluate(
            "for (const p of document.querySelectorAll('pre:not(:has(a))')) p.textContent += ''"
        )
    page.evaluate(axe.Axe().axe_script)
    found = page.evaluate("options => axe.run(options).then(all => all.violations)", options)
    return [
        (violation["id"], node["html"][:150], node.get("failureSummary"))
        for violation in found
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"][:3]
    ]


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize(("scheme", "width"), [("light", 1366), ("dark", 375)])
def test_a_page_loads_cleanly_fits_and_is_accessible(page, listen, site, name, scheme, width):
    problems = []
    listen("console", lambda message: message.type == "error" and problems.append(message.text))
    listen("pageerror", lambda error: problems.append(str(error)))
    # 304 confirms a file that the tab has from an earlier test.
    listen("response", lambda reply: reply.ok or reply.status == 304 or problems.append(reply.url))
    listen("request", lambda request: request.url.startswith(site) or problems.append(request.url))
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{site}{name}.html")
    page.evaluate("document.querySelectorAll('details').forEach(fold => { fold.open = true })")
    assert problems == []
    broken = "[...document.images].filter(image => !image.naturalWidth).map(image => image.src)"
    assert page.evaluate(broken) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(SCROLLING_TABLES) == 0
    # Contrast is slow to check on each word of code, and all lessons share one style sheet.
    other_lesson = name in LESSON_PAGES and not name.endswith("ddp_pipeline")
    assert serious_violations(page, contrast=not other_lesson) == []
    for other in (768, 1024, 1440, 1920) if scheme == "light" else ():
        page.set_viewport_size({"width": other, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= other


def test_every_internal_link_leads_somewhere(page, site, site_folder):
    links, anchors = set(), {}
    for name in PAGES:
        page.goto(f"{site}{name}.html")
        links.update(page.evaluate("[...document.links].map(link => link.href)"))
        anchors[page.url] = page.evaluate("[...document.querySelectorAll('[id]')].map(e => e.id)")
    origin = site.removesuffix("course/")
    for url, anchor in (urldefrag(link) for link in links if link.startswith(origin)):
        assert url.startswith(site), "an absolute link would break under a sub-path"
        assert (site_folder / unquote(url.removeprefix(site).partition("?")[0])).is_file()
        if anchor and url in anchors:
            assert unquote(anchor) in anchors[url], url


@each_lesson
def test_a_lesson_says_what_ran_it_describes_its_figures_and_folds_its_solution(page, site, lesson):
    page.goto(f"{site}tutorials/{lesson.key}.html")
    header = page.locator(".what-ran").inner_text()
    if lesson.skip_reason:
        assert lesson.skip_reason in header
        return
    assert header.startswith(f"Lesson {lessons().index(lesson) + 1} · ")
    assert f'pip install "./{wheel_name()}[lessons]"' in header
    assert f"python {lesson.name}.py" in header
    assert "terminate called" not in page.locator("article").inner_text()
    assert re.search(r"Ran in \d+ s · device: .+ · transport: .+ · torch \d.+ · \w+", header)
    texts = page.locator("article img").evaluate_all("images => images.map(image => image.alt)")
    assert texts
    for text in texts:
        assert re.search(r"\(.*(measured|simulated|computed|diagram).*\)", text)
    solution = page.locator("details.solution pre").first
    assert not solution.is_visible()
    page.get_by_text("Show the solution").click()
    assert solution.is_visible()


@each_lesson
def test_a_lessons_first_screen_has_a_picture_and_its_drawing_code_is_folded(page, site, lesson):
    if lesson.skip_reason:
        pytest.skip(lesson.skip_reason)
    page.set_viewport_size({"width": 1366, "height": 768})
    page.goto(f"{site}tutorials/{lesson.key}.html")
    assert page.locator("article img").first.bounding_box()["y"] < 768 - 250
    assert "plt." not in page.locator("article").inner_text()
    page.locator("details.folded summary").first.click()
    assert "plt." in page.locator("article").inner_text()


def download(page, word):
    with page.expect_download() as started:
        page.locator(".what-ran").get_by_role("link", name=word).click()
    return started.value.suggested_filename, Path(started.value.path())


@each_lesson
def test_a_lessons_downloads_work(page, site, lesson):
    page.goto(f"{site}tutorials/{lesson.key}.html")
    assert download(page, "script")[1].read_text("utf-8") == lesson.source
    cells = json.loads(download(page, "notebook")[1].read_text("utf-8"))["cells"]
    assert "%pip install" in "".join(cells[1]["source"])
    name, wheel = download(page, "package")
    assert name == wheel_name()
    assert zipfile.is_zipfile(wheel)
