"""Evidence is kept as a digest: enough to tell later what was seen, without keeping it."""

from typing import Any

from onceward.core import jsonvalue
from onceward.shapes import Shape

ANYTHING: Shape[Any] = Shape(Any)


def digest_of(evidence: Any) -> str:
    if evidence is None:
        return ""
    return jsonvalue.fingerprint(jsonvalue.loads(ANYTHING.dump(evidence))).hex()
