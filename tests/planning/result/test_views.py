from html.parser import HTMLParser

from torch import nn

import autoplace
from tests.planning.support import ROOMY, mlp


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text.append(text)


def training_plan():
    return autoplace.plan(nn.ModuleDict({"layers": mlp(6, 512)}), {0: "16MiB", 1: "16MiB", 2: "1MiB"}, train=True)


def test_the_table():
    assert str(training_plan()).splitlines()[:12] == [
        "Plan for ModuleDict",
        "training, AdamW; 1,572,864 trainable parameters",
        "",
        "MiB    weights  gradients  optimizer  activations  free  budget",
        "sim:0     3.00       3.00       6.00         0.00  4.00   16.00  [####gggggooooooooo......]  75%",
        "sim:1     3.00       3.00       6.00         0.00  4.00   16.00  [####gggggooooooooo......]  75%",
        "sim:2     0.00       0.00       0.00         0.00  1.00    1.00  [........................]   0%",
        "                                      # weights  g gradients  o optimizer  + activations  . free",
        "",
        "sim:0  layers.0-2",
        "sim:1  layers.3-5",
        "sim:2  (nothing)",
    ]


def test_the_picture_has_blocks_cuts_and_memory_and_fetches_nothing():
    html = training_plan()._repr_html_()
    page = Page(html)
    assert {"layers", "5", "cut before layers.3", "optimizer 6.00 MiB", "12.00 MiB of 16.00 MiB"} <= set(page.text)
    assert page.attributes == {"class", "style", "title"}
    assert "url(" not in html


def test_names_stay_text(tmp_path):
    name = '"><script>alert(1)</script>\x1b[2J'
    plan = autoplace.plan(nn.ModuleDict({"first": nn.Linear(2, 2), name: nn.Linear(2, 2)}), ROOMY)
    for shown in (plan, autoplace.Plan(plan.device_map)):
        page = Page(shown._repr_html_())
        assert name in page.text
        assert "script" not in page.tags
        assert "\x1b" not in str(shown)


def test_a_budget_that_dwarfs_the_model_has_its_own_unit():
    row = str(autoplace.plan(nn.Linear(32, 32), {0: "32GiB"})).splitlines()[4]
    assert row.split()[1:9] == ["4.12", "0.00", "0.00", "0.00", "32.00", "GiB", "32.00", "GiB"]
