"""What a plugin's author is told of a mistake."""

from contextlib import AsyncExitStack

import pytest
from pydantic import BaseModel

from onceward import plugin, resource
from onceward.errors import SetupError
from onceward.plugins.catalog import Catalog
from onceward.plugins.configured import Configuration
from tests.cli.shop import charge


class Config(BaseModel):
    url: str


def test_a_plugin_that_gives_an_effect_for_a_handler_is_named():
    with pytest.raises(SetupError, match=r"plugins\.psp: it gave <effect charge .*not a handler"):
        Catalog([plugin("psp")(lambda _: [charge])], Configuration({"psp": {}}))


async def test_a_resource_with_no_configuration_says_where_that_goes():
    @resource
    def cards(config: Config):
        yield config.url

    with pytest.raises(SetupError, match=r"url: Field required; set plugins\.cards in the file"):
        await Catalog([cards]).open(AsyncExitStack())
