import re
import runpy
import shlex
from pathlib import Path

import pytest
import tiny

import fedloom
from fedloom.config.task_defaults import TASK_DEFAULTS

DOCS = Path(__file__).parents[1] / "docs"


def test_the_options_page_is_current():
    page = runpy.run_path(str(DOCS / "make_options.py"))["page"]()
    assert (DOCS / "reference/options.md").read_text(encoding="utf-8") == page


PAGES = ["tutorial", "reference/files", "reference/tasks"]
PAGES += [f"how-to/{page}" for page in ("non-iid", "extending", "privacy", "duplicates", "workers", "studies")]
PAGES += ["../README how-to/dashboard"]  # the two pages on sites are in sites/test_runs.py


@pytest.mark.parametrize("pages", PAGES)
def test_the_examples_run(cli, tiny_model, job, tmp_path, monkeypatch, started, pages):
    monkeypatch.chdir(tmp_path)
    for name in ("tickets.csv", "reviews.csv"):
        tiny.write_csv(tmp_path / name, tiny.make_rows(150))
    for seed, name in enumerate(("a.csv", "b.csv", "c.csv")):
        rows = (
            f"{text},{label},{'train' if at % 4 else 'test'}\n"
            for at, (text, label) in enumerate(tiny.make_rows(20, seed=seed))
        )
        Path(name).write_text("text,label,split\n" + "".join(rows))
    for name, tags in {"north": ("PERSON", "DATE", "AGE"), "south": ("PER", "PER", "PER")}.items():
        sentences = (f"word{at} O\nfruit{at % 3} B-{tags[at % 3]}\n\n" for at in range(30))
        Path(f"{name}.conll").write_text("".join(sentences))
    for form, name in {"label": None, "spans": "notes.conll", "target": "mail.jsonl", "chat": "chats.jsonl"}.items():
        (
            default := Path(TASK_DEFAULTS[form].model)
        ).parent.mkdir()  # a folder of the default model's name takes its place
        default.symlink_to(job(form)["model"] if name else tiny_model())
        if name:
            Path(name).symlink_to(job(form)["data"])
    text = "".join((DOCS / f"{page}.md").read_text(encoding="utf-8") for page in pages.split())
    blocks = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
    assert "sh" in dict(blocks)
    for language, code in blocks:
        if named := re.match(r"# (\w+\.py)\n", code):
            assert code.count("\n") < 20
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "toml":
            Path("run.toml").write_text(code)
            assert pages == "how-to/studies" or fedloom.inspect(config="run.toml")["rows"] == 150
        else:
            for line in code.splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "fedloom" and words[0] != "ui":  # the dashboard never returns, and has tests of its own
                    assert cli(*words)[0] == 0, line


def test_the_runs_page_names_every_key(trained, topics, tiny_model):
    page, summary = (DOCS / "reference/runs.md").read_text(encoding="utf-8"), trained.summary()
    parts = [summary, summary["test"], summary["rounds"][0], summary["clients"][0], summary["baselines"]]
    parts += [trained.analyze(), trained.analyze()["updates"]["clients"][0], summary["clients"][0]["updates"]]
    parts += [summary["baselines"]["alone"][0], fedloom.inspect(topics, model=tiny_model()), trained.predict("x")[0]]
    assert [key for part in parts for key in part if f"`{key}`" not in page] == []
