"""Write options.md from the configuration's schema: `python docs/make_options.py`."""

from itertools import groupby
from pathlib import Path

from fedloom.config import AnalysisOptions, Config, flag
from fedloom.config.conflicts import CONFLICTS
from fedloom.config.fields import explanation, metavar, section_of

INTRODUCTION = """\
# Options

<!-- Written by make_options.py. -->

Each option is a flag of `train` and `serve`, a keyword of their functions and a key of the file that `--config` names.
Keywords and keys have underscores: `--batch-size 16` is `batch_size = 16`. Flags override the file, and a switch is
turned off by its `--no-` form. In the file, `data` names the training files, and relative paths start from the file's
own folder. `inspect` takes the first two groups; `evaluate` and `predict` take the first and the third; `join` takes
the first, and those of the machine. The last group is for `analyze` alone.
"""


def page():
    lines = [INTRODUCTION]
    options = [(schema, key) for schema in (Config, AnalysisOptions) for key in schema.model_fields]
    for section, group in groupby(options, lambda option: section_of(*option)):
        lines += [f"## {section}\n", "| Flag | Meaning |", "|---|---|"]
        for schema, key in group:
            usage = "DATA..." if key == "data" else f"{flag(key)} {metavar(schema, key)}".strip().replace("|", "\\|")
            lines.append(f"| `{usage}` | {explanation(schema, key)} |")
        lines.append("")
    return "\n".join([*lines, "## Refused together\n", *(f"- {reason}" for reason in CONFLICTS), ""])


if __name__ == "__main__":
    (Path(__file__).parent / "reference" / "options.md").write_text(page(), encoding="utf-8")
