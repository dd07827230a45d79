"""One small demo cohort for every example that the tests execute."""

import shutil
from functools import cache

from medtta.demo import prepare_demo


def copy_small_demo(tmp_path_factory, folder):
    """Put the cohort where `medtta demo`, run in `folder`, looks for it."""
    shutil.copytree(_made_once(tmp_path_factory.getbasetemp()), folder / "medtta-demo")


@cache
def _made_once(base):
    return prepare_demo(base / "small-demo", small=True).parent
