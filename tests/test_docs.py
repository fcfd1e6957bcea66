import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from art.attacks import evasion
from art.defences import trainer

import art_geometry as ag
from art_geometry.evaluation.protocols import PROTOCOLS
from docs import result_tables
from tests.support import Apply, accuracy, digits, digits_classifier, mlp, wrap

ROOT = Path(__file__).parents[1]
README, FIRST_PAGE = ROOT / "README.md", ROOT / "docs" / "index.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
X, Y, X_TEST, Y_TEST = digits()


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with mock.patch.dict(PROTOCOLS):  # one example adds a protocol
        for code in examples(FIRST_PAGE)[: page not in (README, FIRST_PAGE)] + examples(page):
            exec(code, names)
    assert accuracy(names["classifier"], names["x_test"], names["y_test"]) > 0.85


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_results_page_shows_the_stored_results():
    assert result_tables.PAGE.read_text() == result_tables.filled_page(), "run make docs"


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^::: art_geometry\.(\S+)", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert sorted(listed) == sorted([*ag.__all__, *(f"geometry.{name}" for name in ag.geometry.__all__)])


def test_each_headline_figure_is_on_the_results_page():
    def numbers(text):
        return set(re.findall(r"\d+(?:[.,]\d+)*", text))

    headlines = README.read_text().split("## Headline figures")[1].split("\n## ")[0]
    assert len(numbers(headlines)) > 5 and numbers(headlines) <= numbers(result_tables.PAGE.read_text())


@pytest.mark.parametrize(
    ("theirs", "ours"), re.findall(r"^\| `(\w+\(c.*)` \| `(.*)` \|$", (ROOT / "docs/migrating.md").read_text(), re.M)
)
def test_each_migration_row_does_as_well_as_art(theirs, ours):
    def make(code, classifier):
        return eval(
            code, vars(evasion) | vars(trainer) | {name: getattr(ag, name) for name in ag.__all__} | {"c": classifier}
        )

    left = []
    for code in (theirs, ours):
        if "Trainer" in code:
            model = Apply(mlp(64, 10))  # ART's FBF trainer fails on a Sequential
            classifier = wrap(model, (1, 8, 8), 10)
            make(code, classifier).fit(X.copy(), np.eye(10, dtype=np.float32)[Y], batch_size=64, nb_epochs=8)
            left.append(
                1 - ag.evaluate(classifier, X_TEST, Y_TEST, eps=0.1, protocol="fast", verbose=False).robust_accuracy
            )
        else:
            classifier, x, y = digits_classifier(), X_TEST[:100].copy(), Y_TEST[:100]
            left.append(accuracy(classifier, make(code, classifier).generate(x, np.eye(10)[y]), y))
    assert left[1] <= left[0] + (0.05 if "Trainer" in ours else 0.01)
