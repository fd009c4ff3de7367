"""An earlier release of the shop, which has one type."""

from tests.support.shop import shop, with_lookup

__all__ = ["shop", "with_lookup"]
