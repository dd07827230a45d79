"""A program written against a release keeps working."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from record_release import interface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


@pytest.mark.parametrize("part", ["commands", "settings"])
def test_every_flag_and_method_setting_remains(released, part):
    today = interface()[part]
    lost = {name: set(keys) - set(today.get(name, ())) for name, keys in released[part].items()}
    assert released[part].keys() <= today.keys()
    assert not {name: keys for name, keys in lost.items() if keys}


def test_every_config_key_remains(released):
    assert set(released["config"]) <= set(interface()["config"])


def losses(name, then, now):
    if isinstance(then, dict):
        for member in then:
            if member not in now:
                yield f"{name}.{member}"
            else:
                yield from losses(f"{name}.{member}", then[member], now[member])
    elif then is not None:
        positional = [p for p in then if not p.startswith("*") and p != "settings"]
        by_name = {p.lstrip("*") for p in now}
        if now[: len(positional)] != positional or not {p.lstrip("*") for p in then} <= by_name:
            yield f"{name}{then}"


def test_every_import_path_remains_with_its_members_and_parameters(released):
    assert not list(losses("", released["imports"], interface()["imports"]))


def test_import_medtta_alone_reaches_what_the_manual_spells_out():
    paths = [
        "norms.IABN",
        "demo.prepare_demo",
        "evaluation.folders.evaluate",
        "adapter.Adapter",
        "report.sensitivity.plot_sensitivity",
    ]
    program = "import medtta; " + "; ".join(f"medtta.{path}" for path in paths)
    subprocess.run([sys.executable, "-c", program], check=True)
