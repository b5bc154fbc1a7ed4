"""Describes msgspec's records in OpenAPI, which FastAPI does only for pydantic's."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from joulebook.core.wire import PROBLEM_TYPE, Problem

# msgspec tells records of the same name apart only if it is given them all at once.
_waiting: list[tuple[Any, dict[str, Any]]] = []


def schema_of(record: Any) -> dict[str, Any]:
    """Its JSON schema, which stays empty until a document is described."""
    _waiting.append((record, schema := dict[str, Any]()))
    return schema


def described(make_document: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """FastAPI's document, with the records among its components."""
    records, places = zip(*_waiting)
    schemas, components = msgspec.json.schema_components(records, ref_template="#/components/schemas/{name}")
    for place, schema in zip(places, schemas):
        place.update(schema)
    document = make_document()
    document["components"].setdefault("schemas", {}).update(json.loads(json.dumps(components), object_hook=_plain))
    return document


def _plain(schema: dict[str, Any]) -> dict[str, Any]:
    """Describes a tuple as an array, since some readers of OpenAPI reject `prefixItems`."""
    if members := schema.pop("prefixItems", None):
        schema["items"] = {"anyOf": members}
    return schema


def answers(record: Any, *statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {status: {"content": {"application/json": {"schema": schema_of(record)}}} for status in statuses or (200,)}


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "default": {"description": "Problem details", "content": {PROBLEM_TYPE: {"schema": schema_of(Problem)}}}
}
