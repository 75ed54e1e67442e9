"""What the latent-search paper published, and how it numbers its tables and figures."""

from dataclasses import dataclass, field

TITLE = "Adversarial attacks to image classification systems using evolutionary algorithms"


@dataclass(frozen=True)
class Paper:
    """Table numbers default to those for MNIST, which datasets outside the paper use too."""

    title: str
    counts_table: int = 1
    low_margin_table: int = 2
    confusion_table: int = 3
    strip_tables: tuple[int, int] = (4, 5)
    ea_mils_table: int = 11
    boxplot_figure: int = 2
    strip_labels: tuple[int, ...] = ()  # the first is also the confusion table's
    strips_cover_classes: bool = False  # a strip shows each predicted class, not only the most confident
    rates: dict[str, float] = field(default_factory=dict)  # the EA's attack rate, by fitness
    ea_over_mils: float | None = None
    ea_over_mils_by_class: tuple[float, ...] = ()
    best_parameters: tuple[int, int, float, float] | None = None  # population, generations, pR, pM


_PAPERS = {
    "mnist": Paper(
        title="MNIST",
        strip_labels=(3, 9),
        rates={"f1": 0.24, "f2": 0.35},
        ea_over_mils=0.2164,
        ea_over_mils_by_class=(0.2454, 0.0801, 0.2766, 0.1862, 0.2052, 0.1704, 0.6143, 0.258, 0.2438, 0.576),
        best_parameters=(50, 400, 0.75, 0.1),
    ),
    "cifar10": Paper(
        title="CIFAR-10",
        counts_table=6,
        low_margin_table=7,
        confusion_table=8,
        strip_tables=(9, 10),
        ea_mils_table=12,
        boxplot_figure=3,
        strip_labels=(0, 9),
        strips_cover_classes=True,
        rates={"f1": 0.58, "f2": 0.75},
        ea_over_mils=0.2665,
        ea_over_mils_by_class=(0.2741, 0.3558, 0.3314, 0.2901, 0.2334, 0.2249, 0.225, 0.2284, 0.2418, 0.2599),
        best_parameters=(100, 400, 0.9, 0.1),
    ),
}


def get_paper(dataset: str) -> Paper:
    return _PAPERS.get(dataset, Paper(title=dataset))


def format_table_heading(number: int, title: str) -> tuple[str, str]:
    """Return the file name and the title of the paper's Table `number`."""
    return f"table-{number:02d}", f"Table {number}. {title}"
