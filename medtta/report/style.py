"""What every figure shares: a palette safe for colour-blind readers, and names as plain text."""

from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's palette. No meaning rests on colour alone: markers and line styles differ too.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#767676"
ON_SCANS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#CC79A7", VERMILION, BLUE)


class NotebookFigure(Figure):
    """A figure that shows in Jupyter without pyplot, which would keep it alive for ever."""

    def _repr_png_(self) -> bytes:
        return encoded(self, "png")


def encoded(figure: Figure, file_format: str, **options: Any) -> bytes:
    file = BytesIO()
    figure.savefig(file, format=file_format, **options)
    return file.getvalue()


def literal(name: str) -> str:
    """Matplotlib would typeset what stands between two dollar signs as mathematics."""
    return name.replace("$", r"\$")
