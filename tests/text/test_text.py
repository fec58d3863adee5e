import re

from hypothesis import given
from hypothesis import strategies as st

import autoplace
from autoplace.paging.report import html_view
from autoplace.text import html
from autoplace.text.sizes import format_size, parse_size, round_up
from tests.planning.support import ROOMY, mlp


@given(st.integers(0, 2**45))
def test_a_rounded_up_size_reads_back_as_no_less(nbytes):
    assert nbytes <= parse_size(format_size(round_up(nbytes))) <= 1.011 * nbytes + 1


def test_a_title_stays_text():
    assert "<script>" not in html.page("<script>", html.picture("<script>", "", []))


def test_a_plan_and_a_report_can_share_a_notebook():
    def rules(picture):
        return dict(re.findall(r"(?m)^(\S[^{\n]*)\{(.*)\}$", picture))

    plan, report = rules(autoplace.plan(mlp(), ROOMY)._repr_html_()), rules(html_view.render("", None, "", None))
    shared = plan.keys() & report.keys()
    assert shared and all(plan[selector] == report[selector] for selector in shared)
    assert all(".ap-" in selector for selector in plan.keys() ^ report.keys())
