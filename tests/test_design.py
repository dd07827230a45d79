"""What docs/architecture.md promises of the code."""

import re
import runpy
from collections import Counter
from pathlib import Path

from medtta.config.study import Config
from medtta.config.validation import Section

ROOT = Path(__file__).parents[1]
FILES = list(ROOT.glob("medtta/**/*.py"))


def test_no_two_classes_share_a_name():
    code = "".join(file.read_text(encoding="utf-8") for file in FILES)
    names = Counter(re.findall(r"^class ([A-Z]\w*)", code, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert named
    assert [name for name in named if not any(file.match(name) for file in FILES)] == []


def test_every_config_key_has_a_description():
    sections, undescribed = [Section], []
    for section in sections:
        sections += section.__subclasses__()
        if section.__module__.startswith("medtta.config"):
            undescribed += [key for key, x in section.model_fields.items() if not x.description]
    assert Config in sections
    assert undescribed == []


def test_the_manuals_generated_blocks_are_up_to_date():
    stale = runpy.run_path(str(ROOT / "docs/generate.py"))["refreshed"]()
    assert list(stale) == [], "Run python docs/generate.py"
