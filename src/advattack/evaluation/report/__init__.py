"""The report of one evaluation, or the ranking of several."""

from advattack.evaluation.report.profile import build_profile_report
from advattack.evaluation.report.ranking import build_ranking_report
from advattack.reporting.document import Report
from advattack.storage import ResultStore


def build_report(stores: list[ResultStore]) -> Report:
    return build_ranking_report(stores) if len(stores) > 1 else build_profile_report(stores[0])
