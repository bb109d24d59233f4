"""The examples, the manual's snippets and the import itself, each run as a user would."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SNIPPET.search(page.read_text())]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "sharded"]  # it is run by torchrun


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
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
print(before == settings(), {"botorch", "matplotlib", "qpth", "sklearn", "statsmodels"} & set(sys.modules))
"""
    assert run(tmp_path, "-c", code) == "True set()\n"


# A module may import from its own layer and the ones before it. `chance` and `basis` share a layer, but not code.
LAYERS = [
    {"errors", "inputs", "shapes", "limits", "saving", "evaluation"},
    {"numerics"},
    {"fitting"},
    {"chance", "basis"},
    {"fit"},
    {"__init__"},
    {"sklearn", "botorch", "plotting"},
]


@pytest.mark.parametrize("path", sorted(ROOT.glob("gpytorch_constraints/**/*.py")), ids=lambda path: path.stem)
def test_imports_point_one_way(path):
    parts = path.relative_to(ROOT / "gpytorch_constraints").with_suffix("").parts
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(parts):
            for target in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                assert level[target] <= level[parts[0]] and {target, parts[0]} != {"chance", "basis"}, target


def test_the_device_tests_need_neither_qpth_nor_daqp():
    code = "import sys, pytest; sys.modules.update(daqp=None, qpth=None, clarabel=None); sys.exit(pytest.main())"
    assert " passed" in run(ROOT, "-c", code, "-p", "no:cacheprovider", "-k", "not chance", "tests/test_devices.py")


@pytest.mark.parametrize(
    ("module", "package"), [("sklearn", "sklearn"), ("botorch", "botorch"), ("plotting", "matplotlib")]
)
def test_a_missing_extra_names_its_install_command(module, package, monkeypatch):
    for name in [name for name in sys.modules if name.startswith((f"gpytorch_constraints.{module}", f"{package}."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install "gpytorch_constraints\[{module}\]"'):
        importlib.import_module(f"gpytorch_constraints.{module}")
