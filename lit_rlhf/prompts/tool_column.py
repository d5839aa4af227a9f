"""Reads the JSON schemas in a row's `tools` column."""

import json
from collections.abc import Mapping
from typing import Any

from lit_rlhf.errors import UsageError, warn

Schemas = list[dict[str, Any]]


def row_tools(columns: Mapping[str, Any], origin: str) -> Schemas | None:
    """None if the row lists none, or if the column is about something else."""
    listed = columns.get("tools")
    if isinstance(listed, str) and listed.lstrip().startswith(("[", "{")):
        try:
            listed = json.loads(listed)
        except ValueError as error:
            if '"' not in listed and "{" not in listed:
                return _not_schemas()
            raise UsageError(f"{origin}, column 'tools' is not valid JSON: {error}.") from error
    if not listed or listed != listed:  # a table's empty cell is NaN
        return None
    schemas = [_schema(each) for each in (listed if isinstance(listed, list | tuple) else [listed])]
    return schemas if all(schemas) else _not_schemas()


def names_of(schemas: Schemas) -> list[str]:
    return [schema.get("function", schema)["name"] for schema in schemas]


def _schema(listed: Any) -> dict[str, Any]:
    """Empty if it is none."""
    schema = _without_nulls(listed) if isinstance(listed, Mapping) else {}
    function = schema.get("function", schema)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return {}
    return schema if "function" in schema else {"type": "function", "function": schema}


def _without_nulls(value: Any) -> Any:
    """In a table, every tool has the parameters of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _not_schemas() -> Any:
    warn("The column 'tools' does not hold JSON schemas of tools, so the chat template does not get it.")
