import os
import re
import shutil
import subprocess
import sys

import pytest

import onbudget
from onbudget.config.schema import keys_of
from onbudget.config.settings import RouteSettings, ServerSettings
from tests.conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
WITH_EXAMPLES = [page for page in PAGES if re.search("^```(?!text|sh|$)", page.read_text(), re.M)]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    if "$ curl" in page.read_text() and not shutil.which("curl"):
        pytest.skip("needs curl: `apt-get install curl`")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run = subprocess.run(
        [sys.executable, "-m", "tests.pages", page],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "80"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_reference_has_every_name_and_key():
    reference = (ROOT / "docs" / "reference.md").read_text()
    tables = (ServerSettings, RouteSettings, onbudget.Policy, onbudget.Pool)
    names = [*onbudget.__all__, *(key for table in tables for key in keys_of(table))]
    assert [name for name in names if f"`{name}`" not in reference] == []
