"""Sending one result to the archive, by C-STORE."""

import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydicom.filereader import read_file_meta_info
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom.status import code_to_category

from medtta.config.study import ServeSpec, checked_title
from medtta.data.io.dicom.headers import discreetly, read_dataset
from medtta.errors import InputError
from medtta.service.node.network import entity_for, tls_context


@dataclass(frozen=True)
class Destination:
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(.+)@\[?([^@\s\[\]]+)\]?:(\d{1,5})", text.strip())
        with suppress(ValueError):
            if match and 0 < int(match[3]) < 2**16:
                return cls(checked_title(match[1]), match[2], int(match[3]))
        raise InputError(f"--send {text}: write it as AET@HOST:PORT, such as PACS@10.0.0.7:104.")

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


class Sender:
    def __init__(self, destination: Destination, settings: ServeSpec) -> None:
        self.destination, self._settings = destination, settings
        tls = settings.tls if settings.tls and settings.tls.direction != "receive" else None
        self._secure = tls_context(tls, ssl.PROTOCOL_TLS_CLIENT) if tls else None

    def send(self, file: Path) -> None:
        """ConnectionError if the peer cannot be reached, and InputError if it refuses this file."""
        peer, entity = self.destination, entity_for(self._settings)
        with discreetly(file):
            meta, dataset = read_file_meta_info(file), read_dataset(file)
        for syntax in dict.fromkeys([meta.TransferSyntaxUID, ImplicitVRLittleEndian]):
            entity.add_requested_context(meta.MediaStorageSOPClassUID, syntax)
        tls = (self._secure, peer.host) if self._secure else None
        link = entity.associate(peer.host, peer.port, ae_title=peer.title, tls_args=tls)
        if not (link.is_established or link.rejected_contexts):
            why = "it turned this node away" if link.is_rejected else "it does not answer"
            raise ConnectionError(why)
        try:
            status = link.send_c_store(dataset).get("Status")
        except (RuntimeError, ValueError):
            raise InputError(f"it takes no {meta.MediaStorageSOPClassUID.name}") from None
        finally:
            link.release()
        if status is None or code_to_category(status) not in ("Success", "Warning"):
            raise InputError("it broke off" if status is None else f"it answered {status:#06x}")
