"""The examples, the manual's snippets and the import itself, each run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SNIPPET.search(page.read_text())]


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_runs_and_draws_its_figure(example, tmp_path):
    printed = run(tmp_path, example)
    if example.stem in ("quickstart", "positive_function"):
        assert re.search(r"(probability +|= )0\.95", printed)
    assert (tmp_path / f"{example.stem}.png").stat().st_size > 10_000


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_snippets_run(page, tmp_path):
    run(tmp_path, "-c", "\n".join(SNIPPET.findall(page.read_text())))


def test_importing_changes_no_setting_and_needs_no_extra(tmp_path):
    code = """
import sys, gpytorch, torch
def settings():
    s = gpytorch.settings
    flags = s.max_cholesky_size.value(), s.fast_computations.solves.on(), s.cholesky_max_tries.value()
    return flags, torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist()
before = settings()
import gpytorch_constraints
print(before == settings(), {"botorch", "matplotlib", "statsmodels"} & set(sys.modules))
"""
    assert run(tmp_path, "-c", code) == "True set()\n"
