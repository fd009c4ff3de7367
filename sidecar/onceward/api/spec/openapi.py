"""The HTTP routes, as an OpenAPI document."""

import inspect
import re
from importlib.metadata import version
from typing import Any

from msgspec import UNSET

from onceward.access import PERMISSIONS
from onceward.api import problems
from onceward.api.actions import propose_action
from onceward.api.application import ROUTES
from onceward.api.callbacks import receive_callback
from onceward.api.models import ActionEvent, ActionId, Problem, ShortEvent
from onceward.api.routing import Route
from onceward.api.spec.structs import Schema, inline, schemas_of
from onceward.core import view
from onceward.settings.http import HttpSettings
from onceward.transport.cloudevents import STRUCTURED

_JSON = "application/json"
_ANSWERS = {200: "OK.", 202: "The action is durable.", 204: "It is durable.", 503: "Why not."}
_PROBLEMS = {
    400: "The request cannot be read.",
    401: "There is no credential, or a wrong one.",
    403: "The caller may not do this.",
    404: "There is no such action, effect or type.",
    408: "The body came too slowly.",
    409: "It contradicts the action as it stands.",
    413: "A size limit is passed.",
    415: "The body is not JSON.",
    422: "The body or a name is not valid.",
    429: "A limit is reached, and nothing was done. Send it again later.",
    503: "It may or may not have been done. Send it again.",
}
_ID_OF_THE_ANSWER = {"id": "$response.body#/id"}
_ONLY_WITH_A_BODY = (408, 409, 415)


class ActionView(view.ActionView, kw_only=True):
    """An action as it stands."""

    # Declared again, since msgspec cannot write a `Raw` default into a schema.
    result: Any = UNSET


class _Definitions:
    def __init__(self) -> None:
        self.schemas: dict[str, Schema] = {}

    def refer(self, model: Any) -> Schema:
        model = ActionView if model is view.ActionView else model
        (schema,), definitions = schemas_of([model], "#/components/schemas/")
        self.schemas |= definitions
        return schema


def openapi() -> Schema:
    definitions = _Definitions()
    paths: dict[str, Schema] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, definitions)
    problem = {problems.MEDIA_TYPE: {"schema": definitions.refer(Problem)}}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Onceward",
            "version": version("onceward"),
            "description": "One intended action, one effect, one receipt.",
        },
        "servers": [{"url": f"http://{HttpSettings().http}"}],
        "paths": paths,
        "components": {
            "schemas": dict(sorted(definitions.schemas.items())),
            "responses": {
                _name(status): {"description": text, "content": problem}
                for status, text in _PROBLEMS.items()
            },
            "securitySchemes": {
                "token": {
                    "type": "http",
                    "scheme": "bearer",
                    "description": "A sidecar on loopback with no credentials needs none, and "
                    "takes every caller for an agent.",
                }
            },
        },
    }


def _operation(route: Route, definitions: _Definitions) -> Schema:
    summary, _, description = (inspect.getdoc(route.run) or "").partition("\n\n")
    roles = [role for role, may in PERMISSIONS.items() if route.permission in may]
    if roles:
        description = f"{description}\n\nRoles: {', '.join(roles)}.".strip()
    operation: Schema = {
        "operationId": route.run.__name__,
        "summary": summary,
        "description": description,
        "security": [{"token": []}, {}] if roles else [],
        "parameters": _parameters(route, definitions),
        "requestBody": _body(route, definitions),
        "responses": _responses(route, definitions),
    }
    return {key: it for key, it in operation.items() if it or key == "security"}


def _parameters(route: Route, definitions: _Definitions) -> list[Schema]:
    parameters = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": definitions.refer(ActionId if name == "id" else str),
        }
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    query = inline(route.query)[0] if route.query else {"properties": {}}
    for name, schema in query["properties"].items():
        parameter: Schema = {"name": name, "in": "query", "required": name in query["required"]}
        if "description" in schema:
            parameter["description"] = schema.pop("description")
        # A query cannot say null.
        plain = [it for it in schema.get("anyOf", ()) if it != {"type": "null"}]
        parameters.append(parameter | {"schema": plain[0] if plain else schema})
    return parameters


def _body(route: Route, definitions: _Definitions) -> Schema | None:
    if route is receive_callback:
        return {"content": {"*/*": {"schema": {}}}}
    if route is propose_action:
        whole = definitions.refer(ActionEvent)
        either = {"anyOf": [definitions.refer(ShortEvent), whole]}
        content = {_JSON: {"schema": either}, STRUCTURED: {"schema": whole}}
        return {"required": True, "content": content}
    if route.body:
        required = bool(inline(route.body)[0]["required"])
        return {"required": required, "content": {_JSON: {"schema": definitions.refer(route.body)}}}
    return None


def _responses(route: Route, definitions: _Definitions) -> Schema:
    responses: Schema = {}
    for status, model in route.answers.items():
        response: Schema = {"description": _ANSWERS[status]}
        if isinstance(model, str):
            response["content"] = {model: {}}
        elif model:
            media = "text/plain" if model is str else _JSON
            response["content"] = {media: {"schema": definitions.refer(model)}}
        if route is propose_action:
            response["links"] = {
                it.run.__name__: {"operationId": it.run.__name__, "parameters": _ID_OF_THE_ANSWER}
                for it in ROUTES
                if "{id}" in it.path
            }
        responses[str(status)] = response
    if route.path.startswith("/v1/"):
        for status in _PROBLEMS:
            if route.method == "POST" or status not in _ONLY_WITH_A_BODY:
                responses[str(status)] = {"$ref": f"#/components/responses/{_name(status)}"}
    return responses


def _name(status: int) -> str:
    return f"Problem{status}"
