"""Which Unicode encoding a JSON or YAML file was saved in."""

import json


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with these four bytes.

    It names the byte order and leaves a BOM in the text, so any piece encodes back to its bytes.
    """
    codec = json.detect_encoding(head).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        return codec + ("-le" if head[0] == 0xFF else "-be")
    return codec
