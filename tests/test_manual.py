"""Runs the examples of the manual at tiny size."""

import re
import sys
from pathlib import Path

import pytest
import tiny

from reef_jax import load_config
from reef_jax.core.config import flatten
from reef_jax.sandbox.processes import Sandbox
from reef_jax.weight_loop.discover.problem import load_problem

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


def test_the_example_config_and_reward_train_together(cli, folder, tmp_path, monkeypatch):
    for name, source in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", MANUAL, re.DOTALL):
        (tmp_path / name).write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = [*tiny.flags(tiny.config_for(folder)), "--config.reward=my_rewards:right_and_short"]
    done = cli("run", *flags, f"--config={tmp_path}/large_groups.py", f"--workdir={tmp_path}/run")
    assert done.code == 0, done.err
    assert len(tiny.metrics_of(tmp_path / "run")) == 2


def test_the_example_problem_loads_and_scores(tmp_path):
    [source] = re.findall(r"```python\n# product\.py\n(.*?)```", MANUAL, re.DOTALL)
    (tmp_path / "product.py").write_text(source)
    problem, seed = load_problem(str(tmp_path / "product.py"), Sandbox(load_config("base").sandbox))
    assert (seed.score, problem.attempt("def solve(): return [3, 3, 4]").score) == (25, 36)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_and_link_in_the_manual_exists(page):
    keys, text = flatten(load_config("base")), page.read_text()
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = re.findall(
        rf"(?:`|--config\.)((?:{sections})\.(?!(?:py|md|json|sqlite|png)\b)\w+)", text
    )
    assert set(named) <= set(keys)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
