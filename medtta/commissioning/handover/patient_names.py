"""Making sure that a folder which is to be shared names no patient."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import medtta
from medtta.commissioning.handover.file_texts import text_of
from medtta.data.cohorts.case import Case
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.data.io.formats.suffixes import DICOM, ITK, NIFTI, PICTURES, is_dicom, stem_of
from medtta.errors import InputError
from medtta.names import without_role

_IDENTIFYING = ("PatientName", "PatientID", "AccessionNumber", "StudyInstanceUID")
_PLACEHOLDERS = {"anon", "anonymous", "anonymised", "anonymized", "unknown", "removed"}
_NOBODY = {"image", "volume", "scan", "none", *_PLACEHOLDERS}
_WORD = re.compile(r"[^\W\d_]+|\d+")
_SUFFIX = "|".join(map(re.escape, (*NIFTI, *ITK, *DICOM, *PICTURES, ".npy", ".npz")))
_FILE_NAME = re.compile(rf"""["'/\\]([\w^-][\w^ .-]{{0,100}}?)(?:{_SUFFIX})(?=["'\s])""")
_RECORD_NUMBER = 6  # Shorter numbers are more likely sizes, seeds and years.
_BEYOND_CHANCE = 12  # A name with this many letters counts even inside a longer word.
_LIST = 3  # So many numbered files are a list of cases, and not an example.


class PatientNames:
    """The names that these cases go by: their own, their files' and those in DICOM headers.

    A name counts wherever it stands, in any letter case and with any separators, unless it could
    be there by chance. `case7` counts only as a quoted text or a file, and `1` or `image` never.
    """

    def __init__(self, cases: Iterable[Case]) -> None:
        cases = list(cases)
        # The user chose the site's name for the folder itself.
        sites = {_plain(case.site) for case in cases}
        spelt = [{name for name in _names_of(case) if _plain(name) not in sites} for case in cases]
        self._anywhere: set[tuple[str, ...]] = set()
        self._quoted: set[str] = set()
        parts = Counter[tuple[str, ...]]()
        for names in spelt:
            parts.update({part for name in names for part in _parts(name)})
            for name in names:
                if _is_distinctive(name):
                    self._anywhere.add(_words(name))
                elif _could_be_a_code(name):
                    self._quoted.add(name)
        # What most cases share is the name of a study or a sequence.
        self._anywhere |= {part for part, n in parts.items() if n <= max(1, len(cases) / 2)}

    def check(self, folder: Path) -> None:
        """Refuse a folder in which a file's name or content names one of them, or lists scans."""
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            if "__pycache__" in file.parts:
                continue
            name = file.relative_to(folder).as_posix()
            text = f"/{name}\n{text_of(file)}"
            # The message leaves the name out, since it may end up in a log.
            if self._named_in(text) or _lists_scans(text):
                raise InputError(
                    f"{name}: names a patient or a scan, and would be part of the folder that is "
                    f"to be shared. Take the names out of your own copy of {file.name}, or out of "
                    "what the model imports. If they are no patient's, rename those scans."
                )

    def _named_in(self, text: str) -> bool:
        # The digits of a measurement are nobody's number.
        words = _words(re.sub(r"(?<![\w.])\d{1,5}\.\d+(?![\w.])", " 0 ", text))
        present, joined, spaced = set(words), "".join(words), f" {' '.join(words)} "
        for name in self._anywhere:
            whole = "".join(name)
            if whole in present or (present.issuperset(name) and f" {' '.join(name)} " in spaced):
                return True
            if sum(map(str.isalpha, whole)) >= _BEYOND_CHANCE and whole in joined:
                return True
        return any(_is_quoted(name, text) for name in self._quoted if name in text)


def _names_of(case: Case) -> Iterator[str]:
    yield from (case.name, case.patient)
    file = case.image_files[0]
    if len(case.image_files) <= len(case.images):
        yield stem_of(file)
    # A scan that cannot be read fails later, alone.
    with suppress(InputError, OSError):
        if is_dicom(file):
            with discreetly(file):
                header = read_dataset(file, pixels=False)
                values = [str(header.get(keyword) or "") for keyword in _IDENTIFYING]
            yield from (name for value in values for name in value.split("="))


def _plain(text: str) -> str:
    """In lower case and without accents."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(_plain(text)))


@cache
def _vocabulary() -> frozenset[str]:
    """The trade's ordinary words, for which those in medtta's own code stand."""
    files = Path(medtta.__file__).parent.rglob("*.py")
    code = " ".join(file.read_text(encoding="utf-8") for file in files)
    return frozenset(re.findall(r"(?<![A-Za-z])[a-z]+", code)) | _PLACEHOLDERS


def _is_rare(word: str) -> bool:
    if word.isdigit():
        return len(word.lstrip("0")) >= _RECORD_NUMBER - 1 and len(word) >= _RECORD_NUMBER
    return len(word) > (2 if word.isascii() else 1) and word not in _vocabulary()


def _is_distinctive(name: str) -> bool:
    return any(map(_is_rare, _words(name))) or any(_parts(name))


def _parts(name: str) -> Iterator[tuple[str, ...]]:
    """A long number, or two words in either order. One surname may just as well be an author's."""
    words = _words(name)
    if not re.fullmatch(r"[\d.]+", name):  # The pieces of a DICOM UID say little.
        yield from ((word,) for word in words if word.isdigit() and _is_rare(word))
    for pair in pairwise(_WORD.findall(unicodedata.normalize("NFC", name))):
        first, second = plain = [_plain(word) for word in pair]
        is_name = all(word.istitle() for word in pair) and without_role("_".join(plain)).count("_")
        if first.isalpha() and second.isalpha() and (is_name or any(map(_is_rare, plain))):
            yield from ((first, second), (second, first))


def _could_be_a_code(name: str) -> bool:
    """Such as `case7` or `White`, but not `7`, `T2`, `image_7` or `liver`."""
    core = without_role(name)
    is_word = re.fullmatch(r"[a-z_ -]+", name) or _plain(name) in _NOBODY
    return len(core) > 3 and not core.replace("_", "").isdigit() and not is_word


def _is_quoted(name: str, text: str) -> bool:
    name = re.escape(name)
    return bool(re.search(rf"""["'/\\]{name}["'/\\_]|\b{name}(?:{_SUFFIX})""", text))


def _lists_scans(text: str) -> bool:
    """The training set's patients are unknown here, so only their files can give them away."""
    stems = set(_FILE_NAME.findall(text))
    numbered = [stem for stem in stems if re.search(r"\d\d|\d$", stem) and _could_be_a_code(stem)]
    personal = any(all(map(_is_rare, part)) for stem in stems for part in _parts(stem))
    return personal or len(numbered) >= _LIST
