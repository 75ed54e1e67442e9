"""Size, load time and filter time of the report of a natural run with over 5,000 failures, in Chromium.

The images are real photos at 224 px. The model is a random linear one with 1,000 classes, which fails at once: what
a page costs does not depend on the model. The failures are barely shrunk, so their descriptions are long.
It exits with status 1 if a target is missed.
"""

import argparse
import math
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import Page, sync_playwright

import advattack
from advattack.experiment.analysis import write_report

MIN_FAILURES = 5_000
MAX_MEGABYTES, MAX_LOAD_MS, MAX_FILTER_MS = 15, 2_000, 100
LOAD_COUNT = 3
# Each resolves after a paint: the first with every card's images, the second with those of the top cards.
AWAIT_CARDS = """async () => {
    const images = [...document.querySelectorAll(".card img")];
    while (!images.every((image) => image.naturalWidth)) await new Promise((resolve) => setTimeout(resolve, 10));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now();
}"""
CHANGE_SELECT = """async (select, index) => {
    const start = performance.now();
    select.selectedIndex = index;
    select.dispatchEvent(new Event("change"));
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return performance.now() - start;
}"""


def build_model() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.AvgPool2d(16), torch.nn.Flatten(), torch.nn.LayerNorm(588), torch.nn.Linear(588, 1000)
    return torch.nn.Sequential(*layers)


def run_search(photos: Path, output_directory: Path) -> advattack.Result:
    """Search a flat directory of links to `photos`. Without labels, the model's clean predictions count as correct."""
    (links := output_directory / "images").mkdir(parents=True, exist_ok=True)
    paths = sorted(path for path in photos.rglob("*") if path.is_file())
    for path in paths:
        if not (link := links / f"{path.parent.name}-{path.name}").exists():
            link.symlink_to(path.absolute())
    return advattack.run(
        *(
            "space=natural",
            "space.strength=2",
            "search.budget=2",
            "search.shrink=1",
            "control=0",
            "survey=0",
            "audit=false",
        ),
        dataset={"kind": "images", "path": links},
        classifier={"kind": "torch", "factory": "benchmark_report:build_model", "resize": 256, "crop": 224},
        seeds=math.ceil(1.05 * MIN_FAILURES / len(paths)),
        check=False,
        chunk=50,
        output=output_directory / "run",
    )


def time_tab(page: Page, url: str) -> list[tuple[float, float]]:
    """Return (elapsed ms, CPU ms of the page's main thread) for loading, then for each change of a filter or sort."""
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def read_cpu_time() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return 1000 * next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

    page.goto(url)
    times = [(page.evaluate(AWAIT_CARDS), read_cpu_time())]
    for select in page.query_selector_all(".filters select"):
        for index in (1, 0):
            page.evaluate(AWAIT_CARDS)
            start = read_cpu_time()
            times.append((select.evaluate(CHANGE_SELECT, index), read_cpu_time() - start))
    return times


def measure_page(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return (elapsed, CPU) ms of loading and of the slowest change, as medians over `LOAD_COUNT` fresh tabs."""
    times = []
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        for _ in range(LOAD_COUNT):
            with browser.new_page() as page:
                times.append(time_tab(page, f"{path.as_uri()}#failures"))
                coverage = page.inner_text(".explorer > .note")
    print(coverage.partition(". ")[0])
    medians = np.median(times, axis=0)
    return medians[0], medians[1:].max(axis=0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a directory of a few hundred photos")
    parser.add_argument("--output", type=Path, help="keeps the run there, so that a repeat only measures")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        result = run_search(arguments.photos, arguments.output or Path(temporary))
        if (failure_count := result.summary["misclassified"]) < MIN_FAILURES:
            sys.exit(f"The run has {failure_count:,} failures, expected {MIN_FAILURES:,} or more.")
        start = time.process_time()
        page = write_report(result)
        print(
            f"{failure_count:,} failures. Writing the report took {time.process_time() - start:.1f} s of CPU time."
        )
        megabytes, (load_times, filter_times) = page.stat().st_size / 1e6, measure_page(page)
    print(f"Size: {megabytes:.1f} MB (limit {MAX_MEGABYTES})")
    print(
        "Usable after {:,.0f} ms, with {:,.0f} ms of main-thread CPU (limit {:,})".format(
            *load_times, MAX_LOAD_MS
        )
    )
    print(
        "Slowest filter: {:,.0f} ms, with {:,.0f} ms of main-thread CPU (limit {})".format(
            *filter_times, MAX_FILTER_MS
        )
    )
    return int(megabytes >= MAX_MEGABYTES or load_times[0] >= MAX_LOAD_MS or filter_times[0] >= MAX_FILTER_MS)


if __name__ == "__main__":
    sys.exit(main())
