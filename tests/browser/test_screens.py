"""The site on a phone, by keyboard, and from one page to the next."""

import re

import pytest

from sitebuild.lessons import lessons

SCHEDULES = "tutorials/speed/schedules.html"


@pytest.fixture
def phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    return page


def test_aligned_output_keeps_its_lines_on_a_phone(phone, site):
    phone.goto(site + SCHEDULES)
    table = phone.locator(".sphx-glr-script-out pre", has_text="DualPipeV").first
    height = table.bounding_box()["height"]
    phone.set_viewport_size({"width": 800, "height": 700})
    assert height == pytest.approx(table.bounding_box()["height"], abs=20)


def test_a_timeline_opens_at_full_size(phone, site):
    phone.goto(site + SCHEDULES)
    phone.get_by_role("link", name="Open the picture at full size").first.click()
    phone.wait_for_url("**/*.png")
    assert phone.evaluate("document.images[0].naturalWidth") >= 1600


def test_a_wide_table_shows_every_column_on_a_phone(phone, site):
    phone.goto(site + SCHEDULES)
    cell = phone.locator("td[data-column='Choose it when']").first.bounding_box()
    assert 0 <= cell["x"] < cell["x"] + cell["width"] <= 375
    phone.goto(f"{site}from_pipe.html")  # a table whose columns have given widths
    assert phone.locator("td[data-column='Today']").first.bounding_box()["width"] > 300


@pytest.mark.parametrize("name", ["install", "cluster", "contributing", "measurements"])
def test_no_sentence_is_squeezed_into_a_narrow_column_on_a_phone(phone, site, name):
    phone.goto(f"{site}{name}.html")
    cells = phone.locator("article td").evaluate_all(
        "cells => cells.map(cell => [cell.innerText, cell.clientWidth])"
    )
    assert min(width for text, width in cells if len(text.split()) >= 10) >= 170


@pytest.mark.parametrize("width", [1280, 1366, 1440, 1920])
def test_the_longest_lines_of_code_fit_on_a_laptop(page, site, width):
    page.set_viewport_size({"width": width, "height": 768})
    page.goto(f"{site}tutorials/start/ddp_pipeline.html")
    boxes = page.locator("article pre").evaluate_all(
        "boxes => boxes.map(box => [box.innerText, box.scrollWidth > box.clientWidth])"
    )
    assert max(len(line) for text, _ in boxes for line in text.splitlines()) >= 99
    assert [text for text, scrolls in boxes if scrolls] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_keyboard_opens_the_menu_and_shuts_it(phone, site):
    phone.goto(site + SCHEDULES)
    box, menu = phone.locator("input.sidebar-search"), phone.get_by_role("button", name="Menu")
    assert not box.is_visible()
    for key in ("Tab", "Tab", "Enter", "Tab"):
        phone.keyboard.press(key)
    assert box.evaluate("box => box === document.activeElement")
    assert menu.get_attribute("aria-expanded") == "true"
    phone.keyboard.press("Escape")
    assert not box.is_visible()


def test_the_copy_button_shows_when_it_has_the_focus(page, site):
    page.goto(f"{site}install.html")
    page.keyboard.press("Tab")
    page.locator("button.copybtn").first.focus()
    page.wait_for_function("getComputedStyle(document.activeElement).opacity === '1'")


def test_the_menu_numbers_the_lessons_and_the_last_leads_on_to_a_real_job(page, site):
    page.goto(f"{site}tutorials/{lessons()[-1].key}.html")
    numbered = page.locator(".sidebar-tree .toctree-l3 > a").all_text_contents()
    assert [int(text.partition(". ")[0]) for text in numbered] == [*range(1, len(lessons()) + 1)]
    for following in ("template", "cluster"):
        page.locator("a.next-page").click()
        page.wait_for_url(f"{site}{following}.html")


def test_every_entry_of_the_api_links_to_a_lesson(page, site):
    page.goto(f"{site}api.html")
    entries = page.locator("section > dl.py")
    assert entries.count() > 30
    lacking = entries.filter(has_not=page.locator(".used-in a[href^='tutorials/']"))
    assert lacking.locator("> dt").all_inner_texts() == []


def test_no_start_of_a_docstring_is_taken_for_a_type(page, site):
    page.goto(f"{site}api.html")
    types = page.locator("dl.field-list > dt:text-matches('^Type') + dd").all_inner_texts()
    assert types
    assert [text for text in types if re.search(r"\w \w", text)] == []


def test_the_landing_page_shows_the_recipe_and_what_goes_wrong_without_it(page, site):
    page.goto(f"{site}index.html")
    assert "undo_average(module, mesh)" in page.locator("article pre").first.inner_text()
    assert page.locator("article table a[href^='tutorials/']").count() >= 4
