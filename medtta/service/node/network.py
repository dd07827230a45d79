"""What receiving and sending share: the node's identity on the network, and its encryption."""

import ssl
from typing import Any

from pynetdicom import AE

from medtta.config.study import ServeSpec, TlsSpec
from medtta.errors import InputError

_TIMEOUT_SECONDS = 30


def entity_for(settings: ServeSpec) -> AE:
    entity = AE(settings.ae_title)
    entity.connection_timeout = _TIMEOUT_SECONDS
    entity.maximum_pdu_size = 131072
    return entity


class _LateHandshake(ssl.SSLContext):
    """Shakes hands at the first read, so that a silent caller does not hold up the others."""

    def wrap_socket(self, sock: Any, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        options["do_handshake_on_connect"] = self.protocol != ssl.PROTOCOL_TLS_SERVER
        return super().wrap_socket(sock, *arguments, **options)


def tls_context(tls: TlsSpec, protocol: Any) -> ssl.SSLContext:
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
