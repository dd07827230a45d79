"""The DICOM storage service, by which scans come in."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_network
from typing import Any
from weakref import WeakKeyDictionary

from pydicom import uid
from pydicom.pixels import get_decoder
from pynetdicom import AllStoragePresentationContexts, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_RELEASE

from medtta.config.study import ANY, ServeSpec
from medtta.errors import InputError
from medtta.names import folded
from medtta.service.node.inbox import MEGABYTE, Inbox, NoRoomError, Transfer
from medtta.service.node.network import entity_for, tls_context
from medtta.service.node.privacy import without_text

logger = logging.getLogger(__name__)

_STORED, _OUT_OF_RESOURCES, _NOT_UNDERSTOOD = 0x0000, 0xA700, 0xC000
_CALLER_UNKNOWN = (0x01, 0x01, 0x03)  # PS3.8, table 9-21: permanent, by the user, calling title
_ECHO = "1.2.840.10008.1.1"
_MOST_CALLERS = 10
# Of those that a sender offers, the first in this order is taken.
_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian),
    *(uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian),
    *(uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    *(uid.RLELossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL),
    # These may lose detail, and those of the last line always do.
    *(uid.JPEG2000, uid.HTJ2K, uid.JPEGLSNearLossless),
    *(uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
)


def decodable_syntaxes() -> list[uid.UID]:
    """A sender converts its files, or keeps them, rather than use any other."""
    return [syntax for syntax in _SYNTAXES if get_decoder(syntax).is_available]


def check_exposure(settings: ServeSpec) -> None:
    """Beyond this computer, the config must say whose series the node takes, and which."""
    with suppress(ValueError):
        if settings.host.casefold() == "localhost" or ip_address(settings.host).is_loopback:
            return
    lacking = []
    if not settings.allowed_callers:
        lacking.append("the callers under `serve.allowed_callers`, as in [MR1@10.0.0.7]")
    if not any(map(folded, (*settings.modality, *settings.description, *settings.series))):
        lacking.append("the wanted series under `serve.modality` or `serve.description`")
    if lacking:
        raise InputError(
            f"`serve.host: {settings.host}` would let other computers call. First name "
            f"{', and '.join(lacking)}. To allow all, write `{ANY}` there."
        )


class Receiver:
    def __init__(self, inbox: Inbox, settings: ServeSpec) -> None:
        self._inbox, self._settings = inbox, settings
        self._transfers: dict[Association, Transfer] = {}
        self._unstored_bytes: WeakKeyDictionary[Association, int] = WeakKeyDictionary()

    @contextmanager
    def listening(self, port: int) -> Iterator[None]:
        settings, entity = self._settings, entity_for(self._settings)
        entity.require_called_aet, entity.maximum_associations = True, _MOST_CALLERS
        entity.add_supported_context(_ECHO)
        syntaxes: list[Any] = decodable_syntaxes()
        for context in AllStoragePresentationContexts:
            entity.add_supported_context(str(context.abstract_syntax), syntaxes)
        handlers: list[Any] = [
            (evt.EVT_REQUESTED, self._admit),
            (evt.EVT_DATA_RECV, self._count),
            (evt.EVT_C_STORE, self._store),
            # Unlike EVT_RELEASED, this comes before the sender is answered.
            (evt.EVT_ACSE_RECV, self._end),
        ]
        tls = settings.tls if settings.tls and settings.tls.direction != "send" else None
        secure = tls_context(tls, ssl.PROTOCOL_TLS_SERVER) if tls else None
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
        # pynetdicom would carry on after an error here, so only a match lets the caller in.
        with suppress(Exception):
            title, address = caller.primitive.calling_ae_title.strip(), ip_address(caller.address)
            address = getattr(address, "ipv4_mapped", None) or address
            for entry in self._settings.allowed_callers or [ANY]:
                name, _, addresses = entry.partition("@")
                if name in (title, ANY) and (not addresses or address in ip_network(addresses)):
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
            self._inbox.store(event.encoded_dataset(), self._transfer(event.assoc))
        except Exception as error:
            cause = error if isinstance(error, InputError) else without_text(error)
            logger.error("Refused a file from %s. %s", event.assoc.requestor.address, cause)
            return (
                _OUT_OF_RESOURCES if isinstance(error, NoRoomError | OSError) else _NOT_UNDERSTOOD
            )
        return _STORED

    def _transfer(self, link: Association) -> Transfer:
        if link not in self._transfers:
            for other in list(self._transfers):
                if not other.is_alive():
                    self._transfers.pop(other, None)
            self._transfers[link] = Transfer(thread=link)
        return self._transfers[link]

    def _end(self, event: Any) -> None:
        if transfer := self._transfers.pop(event.assoc, None):
            self._inbox.end(transfer, properly=isinstance(event.primitive, A_RELEASE))
