"""The DICOM storage service: scans come in by C-STORE, and results go out the same way."""

import logging
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.status import code_to_category

from medtta.config.serve import ServeSpec, TlsSpec, checked_title
from medtta.data.io.dicom.files import discreetly, read_dataset
from medtta.errors import InputError
from medtta.service.node.arrivals import Arrivals
from medtta.service.node.inbox import MEGABYTE, Inbox, NoRoomError

logger = logging.getLogger(__name__)

_STORED, _OUT_OF_RESOURCES, _NOT_UNDERSTOOD = 0x0000, 0xA700, 0xC000
_CALLER_UNKNOWN = (0x01, 0x01, 0x03)  # PS3.8, table 9-21: permanent, by the user, calling title
_BROKEN_OFF = 6
"""A sender that has not said goodbye may come back with more, so the wait is this much longer."""
_ECHO = "1.2.840.10008.1.1"
_MOST_CALLERS = 10
_TIMEOUT_SECONDS = 30
# Uncompressed first: a sender may offer lossy compression too, and the first match is taken.
_SYNTAXES = list(
    dict.fromkeys([ExplicitVRLittleEndian, ImplicitVRLittleEndian, *ALL_TRANSFER_SYNTAXES])
)


class Receiver:
    def __init__(self, inbox: Inbox, arrivals: Arrivals, settings: ServeSpec) -> None:
        self._inbox, self._arrivals, self._settings = inbox, arrivals, settings
        self._series: WeakKeyDictionary[Association, set[str]] = WeakKeyDictionary()
        self._unstored_bytes: WeakKeyDictionary[Association, int] = WeakKeyDictionary()

    @contextmanager
    def listening(self, port: int) -> Iterator[None]:
        settings, entity = self._settings, _entity(self._settings)
        entity.require_called_aet, entity.maximum_associations = True, _MOST_CALLERS
        entity.add_supported_context(_ECHO)
        for context in AllStoragePresentationContexts:
            entity.add_supported_context(str(context.abstract_syntax), _SYNTAXES)
        handlers: list[Any] = [
            (evt.EVT_REQUESTED, self._admit),
            (evt.EVT_DATA_RECV, self._count),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_RELEASED, self._complete),
        ]
        tls = settings.tls if settings.tls and settings.tls.direction != "send" else None
        secure = _context(tls, ssl.PROTOCOL_TLS_SERVER) if tls else None
        try:
            entity.start_server(
                (settings.host, port), block=False, ssl_context=secure, evt_handlers=handlers
            )
        except OSError as error:
            raise InputError(
                f"Cannot listen on {settings.host}, port {port} ({error.strerror}). "
                "Choose another --dicom-port, or check `serve.host`."
            ) from error
        try:
            yield
        finally:
            entity.shutdown()

    def _admit(self, event: Event) -> None:
        caller: Any = event.assoc.requestor
        allowed = self._settings.allowed_callers
        # pynetdicom would carry on after an error here, so only a match lets the caller in.
        with suppress(ValueError):
            title, address = caller.primitive.calling_ae_title.strip(), ip_address(caller.address)
            if not allowed or any(
                name == title and (not addresses or address in ip_network(addresses))
                for name, _, addresses in (entry.partition("@") for entry in allowed)
            ):
                return
        logger.warning("Refused a caller at %s: not in `serve.allowed_callers`.", caller.address)
        event.assoc.acse.send_reject(*_CALLER_UNKNOWN)
        event.assoc.kill()

    def _count(self, event: Event) -> None:
        """A file is held in memory as it comes. One that is far too large is not waited for."""
        size = self._unstored_bytes.get(event.assoc, 0) + len(event.data)
        self._unstored_bytes[event.assoc] = size
        if size > (self._settings.max_instance_mb + 1) * MEGABYTE and not event.assoc.is_aborted:
            logger.error("Broke off a transfer: a file is larger than `serve.max_instance_mb`.")
            event.assoc.abort(block=False)

    def _store(self, event: Event) -> int:
        self._unstored_bytes[event.assoc] = 0
        try:
            patience = _BROKEN_OFF * self._settings.quiet_seconds
            key = self._inbox.store(event.encoded_dataset(), patience)
        except InputError as error:
            logger.error("Refused a file from %s. %s", event.assoc.requestor.address, error)
            return _OUT_OF_RESOURCES if isinstance(error, NoRoomError) else _NOT_UNDERSTOOD
        self._series.setdefault(event.assoc, set()).add(key)
        return _STORED

    def _complete(self, event: Event) -> None:
        for key in self._series.pop(event.assoc, ()):
            self._arrivals.update(key, patience=self._settings.quiet_seconds)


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
        self._secure = _context(tls, ssl.PROTOCOL_TLS_CLIENT) if tls else None

    def send(self, file: Path) -> None:
        """ConnectionError if the peer cannot be reached, and InputError if it refuses this file."""
        peer, entity = self.destination, _entity(self._settings)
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


def _entity(settings: ServeSpec) -> AE:
    entity = AE(settings.ae_title)
    entity.connection_timeout = _TIMEOUT_SECONDS
    entity.maximum_pdu_size = 131072
    return entity


class _LateHandshake(ssl.SSLContext):
    """Shakes hands at the first read, so that a silent caller does not hold up the others."""

    def wrap_socket(self, sock: Any, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["do_handshake_on_connect"] = self.protocol != ssl.PROTOCOL_TLS_SERVER
        return super().wrap_socket(sock, *arguments, **options)


def _context(tls: TlsSpec, protocol: Any) -> ssl.SSLContext:
    context = _LateHandshake(protocol)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
        if tls.authorities:
            context.load_verify_locations(tls.authorities)
            context.verify_mode = ssl.CERT_REQUIRED
        else:
            context.load_default_certs()
    except OSError as error:
        raise InputError(
            f"`serve.tls`: its files cannot be used ({error.strerror}). Give a certificate and "
            "its key in PEM format, the key without a password."
        ) from error
    return context
