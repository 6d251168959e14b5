"""How a client proves who it is, and checks who the server is."""

import os
from typing import TypedDict

from shardkeep import _core

_File = str | os.PathLike[str] | None


class Credentials(TypedDict, total=False):
    """For a server that needs them. A directory's private server does not.

    Attributes:
        token: A bearer token. By default, $SHARDKEEP_TOKEN.
        tls: Use TLS, trusting the system's authorities.
        ca_cert: Use TLS, trusting the authorities in this PEM file. By default, $SHARDKEEP_CA_CERT.
        client_cert, client_key: PEM files for mutual TLS. By default, $SHARDKEEP_CLIENT_CERT and
            $SHARDKEEP_CLIENT_KEY.
    """

    token: str | None
    tls: bool
    ca_cert: _File
    client_cert: _File
    client_key: _File


def client_for(
    address: str,
    *,
    token: str | None = None,
    tls: bool = False,
    ca_cert: _File = None,
    client_cert: _File = None,
    client_key: _File = None,
) -> _core.Client:
    def chosen(given: _File, variable: str) -> str:
        return os.environ.get(variable, "") if given is None else os.fspath(given)

    return _core.Client(
        address,
        token=chosen(token, "SHARDKEEP_TOKEN"),
        tls=tls,
        ca_cert=chosen(ca_cert, "SHARDKEEP_CA_CERT"),
        client_cert=chosen(client_cert, "SHARDKEEP_CLIENT_CERT"),
        client_key=chosen(client_key, "SHARDKEEP_CLIENT_KEY"),
    )
