"""Passwords, certificates, and telling this machine from others."""

import json
import ssl
from ipaddress import ip_address
from pathlib import Path

from onceward.errors import SetupError


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_password(setting: str, path: Path) -> str:
    # The path is not quoted, in case someone put the password itself in the setting.
    try:
        raw = path.read_bytes()
        password = raw.decode(json.detect_encoding(raw)).rstrip("\r\n")
    except OSError as error:
        problem = error.strerror
    except UnicodeError:
        problem = "it is not UTF-8"
    else:
        if password:
            return password
        problem = "it is empty"
    raise SetupError(
        f"Cannot read the file named by {setting}: {problem}. It must hold just the password."
    )


def tls_context(
    server: str, ca: Path | None, cert: Path | None, key: Path | None
) -> ssl.SSLContext:
    """From the settings `SERVER_tls_ca`, `SERVER_tls_cert` and `SERVER_tls_key`."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise SetupError(
            f"{server}_tls_ca cannot be loaded ({error.strerror}). Name a PEM file of certificates."
        ) from None
    if cert:
        try:
            context.load_cert_chain(cert, key, password="")  # Else OpenSSL asks at the terminal.
        except OSError as error:
            raise SetupError(
                f"{server}_tls_cert and {server}_tls_key cannot be loaded ({error.strerror}). "
                "Name a PEM certificate and its unencrypted PEM key."
            ) from None
    return context
