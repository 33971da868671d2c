"""From a pasted line, or a few words, to the entry."""

import pytest

from tests.browser.searching import search

ROWS = "[rank1]: ValueError: Expected input batch_size (48) to match target batch_size (47)."
FRAME = '[rank1]:   File "/home/ada/job/train.py", line 88, in <module>\n[rank1]:     step()\n'


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        (ROWS, "rows-do-not-divide"),
        (f"{FRAME * 2000}{ROWS}\n[rank0]: Connection closed by peer", "rows-do-not-divide"),
        ("ValueError: Expecting 8 arg_mbs but got 5", "fewer-rows-than-microbatches"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out-of-memory"),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(", "collective-timeout"),
        ("pipeline hangs", "hang"),
        ("training is stuck", "hang"),
        ("loss is nan", "nan-from-padding"),
        ("multiple nodes", "several-machines"),
        ("NCCL timeout", "collective-timeout"),
        ("out of memory", "out-of-memory"),
        ("OOM", "out-of-memory"),
    ],
    ids=lambda value: value[-30:],
)
def test_the_first_result_is_the_entry_and_its_link_lands_on_it(page, site, text, entry):
    assert search(page, site, text)[0] == entry
    first = page.locator("article a").first
    title = first.inner_text()
    first.click()
    page.wait_for_url(f"**/troubleshooting.html#{entry}")
    heading = page.locator("h3", has_text=title).element_handle()
    page.wait_for_function("h => Math.abs(h.getBoundingClientRect().top - 75) < 80", arg=heading)


@pytest.mark.parametrize("text", ["zzzyx", "<img src=x onerror=alert(1)>", FRAME * 9 + "KeyError"])
def test_an_empty_result_points_to_troubleshooting(page, site, text):
    assert search(page, site, text) == []
    assert page.locator("#entry-results a[href='troubleshooting.html']").is_visible()
    assert page.locator("article img").count() == 0


def test_a_name_still_finds_the_pages_that_have_it(page, site):
    search(page, site, "ShapeGuard")
    page.wait_for_selector("#search-results a[href^='api.html']")


def test_a_second_traceback_replaces_the_first(page, site):
    assert search(page, site, FRAME * 9 + ROWS) == ["rows-do-not-divide"]
    search(page, site, FRAME * 9 + "KeyError: 'betas'")
    page.wait_for_selector("#entry-results a[href$='#optimizer-does-not-load']")


def test_an_empty_box_gets_advice_and_no_verdict(page, site):
    assert search(page, site, " ") == []
    assert page.locator("#entry-results p").inner_text().startswith("Paste an error")
