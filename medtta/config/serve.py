"""The config's `serve` key."""

import re
from ipaddress import ip_network
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from medtta.config.validation import ConfigPath, Section, as_list
from medtta.names import folded

ANY = "any"


def checked_title(title: str) -> str:
    """An application entity (AE) title, by which DICOM programs know each other."""
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise ValueError(
            f"{title!r} is no AE title, which has 1 to 16 ASCII characters and no backslash"
        )
    return title.strip()


def _checked_caller(caller: str) -> str:
    title, at, addresses = caller.partition("@")
    return checked_title(title) + (f"@{ip_network(addresses, strict=False)}" if at else "")


def _as_texts(value: object) -> list[object]:
    return [str(one) if type(one) is int else one for one in as_list(value)]


Texts = Annotated[list[str], BeforeValidator(_as_texts)]


class TlsSpec(Section):
    """Encrypts the network traffic. All files are in PEM format."""

    certificate: ConfigPath
    """This node's certificate."""
    key: ConfigPath
    """Its private key, without a password."""
    authorities: ConfigPath | None = None
    """Those who may sign a peer's certificate. If given, every caller must show one."""
    direction: Literal["both", "receive", "send"] = "both"
    """Which connections are encrypted."""


class ServeSpec(Section):
    modality: Texts = []
    """Segment only DICOM series of these modalities, such as MR; or `any`."""
    description: Texts = []
    """Segment only DICOM series whose description holds one of these, in any letter case."""
    series: Texts = []
    """The series of a study that are the network's channels, in order, by description or number."""
    quiet_seconds: float = Field(default=5, gt=0, le=3600)
    """A file or series has its turn once nothing has been added to it for this long."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but this computer's own needs callers and series named."""
    ae_title: Annotated[str, AfterValidator(checked_title)] = "MEDTTA"
    """This node's name, which callers must use."""
    allowed_callers: Annotated[
        list[Annotated[str, AfterValidator(_checked_caller)]], BeforeValidator(as_list)
    ] = []
    """Each as TITLE, TITLE@10.0.0.7 or TITLE@10.0.0.0/24, where `any` stands for every title."""
    tls: TlsSpec | None = None
    """Certificates for encrypted connections."""
    keep_hours: PositiveFloat | Literal["forever"] = 24.0
    """How long received scans are kept once they have their mask. Failed ones stay."""
    max_instance_mb: PositiveFloat = 512
    """The size of one DICOM file."""
    max_series_mb: PositiveFloat = 4096
    """The size of one series."""
    max_waiting: PositiveInt = 1000
    """How many series may wait for their masks. Further ones are refused until there is room."""

    @staticmethod
    def wanted(texts: list[str]) -> list[str]:
        """A filter's texts as they are compared; none if it lets every series through."""
        parts = [folded(text) for text in texts]
        return [] if ANY in parts else list(filter(None, parts))
