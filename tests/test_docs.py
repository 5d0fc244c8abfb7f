import re
import shlex

import pytest

from canter.cli.main import main
from tests.pages import PAGES, with_fresh_tables


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples_run_in_order(page):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert names["model"].num_timesteps > 0


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "console")])
def test_commands_run_in_order(page):
    for line in "".join(blocks(page, "console")).splitlines():
        assert main(shlex.split(line.removeprefix("$ canter "))) == 0, line


@each(PAGES)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert text == with_fresh_tables(text), "run: python -m tests.pages"
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target
