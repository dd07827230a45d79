"""Every method, by name."""

from typing import Any

from medtta.errors import InputError
from medtta.methods.auto import Auto
from medtta.methods.base import Adapter
from medtta.methods.bn import BN
from medtta.methods.cotta import CoTTA
from medtta.methods.eata import EATA
from medtta.methods.eta import ETA
from medtta.methods.grata import GraTa
from medtta.methods.harmonize import Harmonize
from medtta.methods.histogram import Histogram
from medtta.methods.intent import InTEnt
from medtta.methods.lame import LAME
from medtta.methods.note import NOTE
from medtta.methods.pl import PL
from medtta.methods.sar import SAR
from medtta.methods.shot import SHOT
from medtta.methods.source import Source
from medtta.methods.t3a import T3A
from medtta.methods.tent import Tent
from medtta.methods.tsd import TSD
from medtta.methods.ttn import TTN
from medtta.methods.vptta import VPTTA

METHODS: dict[str, type[Adapter[Any]]] = {
    "source": Source,
    "bn": BN,
    "tent": Tent,
    "tsd": TSD,
    "note": NOTE,
    "ttn": TTN,
    "cotta": CoTTA,
    "pl": PL,
    "shot": SHOT,
    "t3a": T3A,
    "eta": ETA,
    "eata": EATA,
    "sar": SAR,
    "lame": LAME,
    "vptta": VPTTA,
    "grata": GraTa,
    "intent": InTEnt,
    "histogram": Histogram,
    "harmonize": Harmonize,
    "auto": Auto,
}


def method_class(name: str) -> type[Adapter[Any]]:
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. The methods are: {', '.join(METHODS)}.")
    return METHODS[name]
