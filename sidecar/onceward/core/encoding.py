"""Which Unicode encoding a JSON or YAML file was saved in."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_ZEROS = {"x000": "utf-32-le", "000x": "utf-32-be", "x0": "utf-16-le", "0x": "utf-16-be"}


def detect_encoding(head: bytes) -> str:
    """The codec for a file that starts with these four bytes. It leaves a BOM in the text.

    Both formats start with an ASCII character, so without a BOM its zero bytes tell.
    """
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    zeros = "".join("x" if byte else "0" for byte in head[:4])
    return _ZEROS.get(zeros) or _ZEROS.get(zeros[:2], "utf-8")
