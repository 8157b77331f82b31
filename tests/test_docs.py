"""Check the docs: their examples run, their links resolve, and the reference names every option and key."""

import re
import runpy
import shlex
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import tiny

import fedloom
from fedloom.config.candidates import CANDIDATES
from fedloom.config.task_defaults import TASK_DEFAULTS

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
ALL_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
CODE_BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)

# Each entry names pages whose examples run in one folder, in order. The pages on sites and on the export have tests of
# their own, in sites/test_runs.py and test_export_page.py.
EXAMPLE_PAGES = [
    "tutorial",
    "../README how-to/dashboard",
    "how-to/train reference/python",
    "how-to/compare",
    "how-to/non-iid",
    "how-to/extending",
    "how-to/privacy",
    "how-to/duplicates",
    "how-to/workers",
    "how-to/studies",
    "reference/files",
    "reference/tasks",
]


def test_the_options_page_is_current():
    page = runpy.run_path(str(DOCS / "make_options.py"))["page"]()
    assert (DOCS / "reference/options.md").read_text(encoding="utf-8") == page


@pytest.fixture
def example_files(tiny_model, job, tmp_path, monkeypatch):
    """Enter a folder that holds the files which the examples name, and a tiny model in place of each default one."""
    monkeypatch.chdir(tmp_path)
    for name in ("tickets.csv", "reviews.csv"):
        tiny.write_csv(tmp_path / name, tiny.make_rows(150))
    for seed, name in enumerate(("a.csv", "b.csv", "c.csv")):
        rows = (
            f"{text},{label},{'train' if index % 4 else 'test'}\n"
            for index, (text, label) in enumerate(tiny.make_rows(20, seed=seed))
        )
        Path(name).write_text("text,label,split\n" + "".join(rows))
    for name, tags in {"north": ("PERSON", "DATE", "AGE"), "south": ("PER", "PER", "PER")}.items():
        sentences = (f"word{index} O\nfruit{index % 3} B-{tags[index % 3]}\n\n" for index in range(30))
        Path(f"{name}.conll").write_text("".join(sentences))

    models = {"label": tiny_model()}
    for form, name in {"spans": "notes.conll", "target": "mail.jsonl", "chat": "chats.jsonl"}.items():
        Path(name).symlink_to(job(form)["data"])
        models[form] = job(form)["model"]
    by_name = {TASK_DEFAULTS[form].model: model for form, model in models.items()}
    for task, form in {"classify": "label", "tag": "spans"}.items():
        by_name |= dict.fromkeys([*CANDIDATES[task].english, CANDIDATES[task].multilingual], models[form])
    for name, model in by_name.items():  # a folder of this name takes the place of the hub's model
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(model)


def run_commands(cli, commands):
    """Run the lines that call fedloom or a page's own script. Skip `fedloom ui`, which never returns."""
    for line in commands.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            runpy.run_path(arguments[0])
        elif program == "fedloom" and arguments[0] != "ui":
            assert cli(*arguments)[0] == 0, line


@pytest.mark.parametrize("pages", EXAMPLE_PAGES)
@pytest.mark.end_to_end
def test_the_examples_run(cli, example_files, started, pages):
    text = "".join((DOCS / f"{page}.md").read_text(encoding="utf-8") for page in pages.split())
    blocks = CODE_BLOCK.findall(text)
    assert "sh" in dict(blocks)
    for language, code in blocks:
        script_name = re.match(r"# (\w+\.py)\n", code)
        if script_name:
            assert code.count("\n") < 20
            Path(script_name[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "toml":
            Path("run.toml").write_text(code)
            assert pages == "how-to/studies" or fedloom.inspect(config="run.toml")["rows"] == 150
        else:
            run_commands(cli, code)


def test_the_runs_page_names_every_key(trained, topics, tiny_model):
    page = (DOCS / "reference/runs.md").read_text(encoding="utf-8")
    summary = trained.summary()
    parts = [summary, summary["test"], summary["rounds"][0], summary["clients"][0], summary["baselines"]]
    parts += [trained.analyze(), trained.analyze()["updates"]["clients"][0], summary["clients"][0]["updates"]]
    parts += [summary["baselines"]["alone"][0], fedloom.inspect(topics, model=tiny_model()), trained.predict("x")[0]]
    comparison = fedloom.compare(trained, trained)
    parts += [comparison, comparison["runs"][0], comparison["scores"]["accuracy"]]
    assert [key for part in parts for key in part if f"`{key}`" not in page] == []


def prose_of(page):
    """Return a page's text without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """Return the anchors that GitHub gives a page's headings. A repeated heading gets a number."""
    anchors = set()
    for heading in re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchor = slug
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        anchors.add(anchor)
    return anchors


def relative_links(page):
    """Yield each relative link of a page, with the path and the anchor that it points to."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        parts = urlsplit(link)
        if not parts.scheme:
            target = page.parent / unquote(parts.path or page.name)
            yield link, target.resolve(), unquote(parts.fragment)


def broken_links(page):
    """Return the relative links of a page whose file or anchor does not exist."""
    broken = []
    for link, target, anchor in relative_links(page):
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def test_the_link_check_finds_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# A site's `policy`\n## Limits\n## Limits\n```sh\n# comment\n```\n")
    working = ["other.md", "other.md#a-sites-policy", "other.md#limits-1", "#top", "https://example.org/gone.md"]
    broken = ["gone.md", "other.md#top", "other.md#limits-2", "other.md#comment", "#limits"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n" + " ".join(f"[text]({link})" for link in working + broken))
    assert broken_links(page) == broken


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {target for _, target, _ in relative_links(ROOT / "README.md")}
    assert [page for page in DOCS.rglob("*.md") if page.resolve() not in linked] == []
