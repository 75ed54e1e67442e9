"""The explorer and the rating page in real browsers. They are in one file so that they share one Chromium."""

import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from page_data import read_page_data
from rating_samples import CLASS_NAMES, create_rated_store, make_gray_image, read_groups

from advattack.reporting.document import Bar, Ranking, Report, Section, Table
from advattack.reporting.explorer import (
    Box,
    Case,
    Explorer,
    Scores,
    View,
    encode_view,
    format_filter_link,
    format_reproduce_command,
)
from advattack.reporting.render.html import render_report
from advattack.validation import ratings

HOSTILE_CLASS = "</script><b>\"a\" & 'b' #?=+%"
HOSTILE_SOURCE = "-$(x) `y` \"<b>'.png"
CASE_COUNT, IMAGE_COUNT = 60, 50
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def find_program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


def build_case(index):
    """Every third is of the hostile class, every second involves blur, and confidence rises with `index`."""
    label = "ant" if index % 3 else HOSTILE_CLASS
    boxes = [Box((0.25, 0.5, 0.75, 1), label)]
    views = [
        View("Original", encode_view(make_gray_image(0))),
        View("Perturbed", encode_view(make_gray_image(index + 1)), boxes),
    ]
    return Case(
        id=str(index),
        title=f"{label} {index}",
        facets={"Class": [label], "Cause": ["rotate"] if index % 2 else ["rotate", "blur"]},
        measures={"Confidence": index / 100},
        views=views if index < IMAGE_COUNT else [],
        scores=[Scores("Original", [(label, 0.9)]), Scores("Perturbed", [("bee", 0.75), (label, 0.25)])],
        source=HOSTILE_SOURCE,
        command=format_reproduce_command(Path("/a run"), HOSTILE_SOURCE, [f"blur={index}"]),
    )


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    explorer = Explorer("failures", "", [*map(build_case, range(CASE_COUNT))], 70)
    table = Table(None, "Counts", pd.DataFrame({"Class": [HOSTILE_CLASS]}), "Run `advattack audit`.")
    bar = Bar(HOSTILE_CLASS, 0.5, "50%", format_filter_link("failures", {"Class": HOSTILE_CLASS}))
    sections = [Section("Failures", [explorer, table])]
    path = tmp_path_factory.mktemp("page") / "report.html"
    report = Report("Title", "Headline.", sections, overview=[[Ranking("Classes", [bar])]])
    path.write_text(render_report(report), encoding="utf-8")
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = find_program("chromium", "chromium-browser")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS) as launched,
    ):
        yield launched


@pytest.fixture
def page(browser):
    """A tab with empty storage. A script error or a request for another file fails the test."""
    problems = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        yield context.new_page()
    assert problems == []


@pytest.fixture
def store(tmp_path):
    return create_rated_store(tmp_path / "run")


def list_card_numbers(page):
    return [int(title.rpartition(" ")[2]) for title in page.locator(".card > b").all_text_contents()]


def download_answers(page, directory):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(directory / "ratings.csv")
    return pd.read_csv(directory / "ratings.csv")


def test_filters_and_sorting_are_stored_in_the_url(page, report_url):
    page.goto(report_url)
    assert "lists 60 of 70, and holds the images of 50" in page.inner_text(".explorer > .note")
    page.click(".show-more")
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth)")
    assert list_card_numbers(page) == [*range(CASE_COUNT)]

    page.click(".overview a")
    page.get_by_text("20 of 60 match").wait_for()
    assert page.locator("[name=cause] option").all_text_contents() == ["All", "blur (10)", "rotate (20)"]
    page.select_option("[name=cause]", "blur")
    page.select_option("[name=sort]", "-confidence")
    expected = [*range(48, -1, -6), 54]  # the one without an image is last
    assert list_card_numbers(page) == expected

    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    assert list_card_numbers(other_tab) == expected
    assert other_tab.input_value("[name=class]") == HOSTILE_CLASS
    page.go_back()
    page.wait_for_function("document.querySelector('[name=sort]').value === ''")
    assert list_card_numbers(page) == sorted(expected)


def test_viewer_works_by_keyboard_and_keeps_names_as_text(page, report_url):
    page.goto(report_url)
    page.locator(".card").first.focus()
    for key in ("ArrowRight", "ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    assert page.text_content(".viewer h3") == f"{HOSTILE_CLASS} 3"
    scores = page.locator(".viewer .bars span").all_text_contents()
    assert scores == [HOSTILE_CLASS, "90.0%", "bee", "75.0%", HOSTILE_CLASS, "25.0%"]
    assert page.locator("b b, h3 *, .bars b, dd *, td *, .box *").count() == 0

    page.keyboard.press("c")
    page.get_by_text("Copied.").wait_for()
    assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == [
        *("advattack", "reproduce", "/a run", "--to", "failure.png", f"--image={HOSTILE_SOURCE}", "blur=3")
    ]
    stage, box = (page.locator(selector).bounding_box() for selector in (".stage", ".stage .box"))
    assert stage["width"] > 400
    assert (box["x"] - stage["x"], box["y"] - stage["y"]) == pytest.approx(
        (stage["width"] / 4, stage["height"] / 2), abs=1
    )

    for key in ("Tab", "Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    assert (
        page.evaluate("getComputedStyle(document.querySelector('.before')).clipPath")
        == "inset(0px 1% 0px 0px)"
    )
    assert page.url.endswith("#failures?case=3")
    page.keyboard.press("Escape")
    page.wait_for_url("**#failures")
    assert page.text_content(":focus > b") == f"{HOSTILE_CLASS} 3"


def test_page_reads_on_a_dark_phone_without_scripts(browser, report_url):
    options = {
        "viewport": {"width": 390, "height": 800},
        "color_scheme": "dark",
        "java_script_enabled": False,
    }
    with browser.new_page(**options) as page:
        page.goto(report_url)
        assert page.inner_text("td") == page.inner_text(".overview a") == HOSTILE_CLASS
        assert page.inner_text(".note code") == "advattack audit"
        assert page.is_hidden(".filters")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 28)"


def test_rating_keeps_answers_through_back_reload_and_other_tabs(page, store, tmp_path):
    url = (store.path / ratings.PAGE).as_uri()
    older_tab = page.context.new_page()
    older_tab.add_init_script("addEventListener('storage', (event) => event.stopImmediatePropagation())")
    older_tab.goto(url)
    page.goto(url)
    for key in ("y", "N", "u", "Backspace", "Backspace", "Backspace"):
        page.keyboard.press(key)
    assert page.inner_text("#count") == "Image 1. 3 of 11 answered"
    for key in ("ArrowRight", "y", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    page.reload()
    assert page.inner_text("#count") == "Image 4. 3 of 11 answered"

    older_tab.keyboard.press("n")  # it still displays the first image, like a tab that the browser froze
    assert older_tab.inner_text("#count") == "Image 4. 3 of 11 answered"
    page.dblclick("#no")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#new-rater")
    page.keyboard.press("u")
    answers = download_answers(page, tmp_path).groupby("rater", sort=False)["answer"].agg(list)
    assert answers.tolist() == [["yes", "yes", "unsure", "no"], ["unsure"]]


def test_downloaded_answers_are_imported_into_their_groups(page, store, tmp_path):
    groups, (data,) = read_groups(store), read_page_data(store.path / ratings.PAGE)
    page.goto((store.path / ratings.PAGE).as_uri())
    for item in data["items"]:
        assert page.get_attribute("#image", "src") == item["src"]
        assert page.text_content("#asked")[1:-1] == item["asked"] in CLASS_NAMES
        page.keyboard.press("y" if groups[item["image"]] in (ratings.CONFIRMED, ratings.REAL) else "n")
    assert page.is_visible("#done")
    assert page.title() == "Rate these images"
    download_answers(page, tmp_path)
    ratings.add_ratings(store, tmp_path / "ratings.csv")
    accepted = {group: count.accepted for group, count in ratings.count_ratings(store).groups.items()}
    assert accepted == {ratings.CONFIRMED: 4, ratings.REJECTED: 0, ratings.REAL: 2, ratings.DECOY: 0}


def test_rating_storage_and_download_in_firefox(store, tmp_path):
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    options = webdriver.FirefoxOptions()
    options.binary_location = find_program("firefox-esr", "firefox")
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)  # the directory below
    options.set_preference("browser.download.dir", str(tmp_path))
    url, saved = (store.path / ratings.PAGE).as_uri(), tmp_path / "ratings.csv"
    with webdriver.Firefox(options, webdriver.FirefoxService(find_program("geckodriver"))) as firefox:

        def press_keys(keys):
            firefox.find_element("tag name", "body").send_keys(keys)

        def wait_for_count(text):
            wait.until(lambda _: firefox.find_element("id", "count").text == text)

        wait, first_tab = WebDriverWait(firefox, 30, 0.05), firefox.current_window_handle
        firefox.get(url)
        press_keys("yn")
        firefox.switch_to.new_window("tab")
        firefox.get(url)
        wait_for_count("Image 3. 2 of 11 answered")
        press_keys("u" + webdriver.Keys.BACKSPACE)
        firefox.switch_to.window(first_tab)
        wait_for_count("Image 3. 3 of 11 answered")
        firefox.refresh()
        press_keys("s")
        wait.until(lambda _: saved.exists() and saved.stat().st_size)
    assert pd.read_csv(saved)["answer"].tolist() == ["yes", "no", "unsure"]
    ratings.add_ratings(store, saved)
