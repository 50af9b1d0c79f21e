"""What the restatements of OpenAI's and Anthropic's APIs as native requests have in common."""

import json
from typing import Any

from admission.core.errors import invalid
from admission.core.jsonbody import JsonObject

# A release that does not know these rejects the real request by itself.
_THINK_OF_EFFORT = {"none": False, "minimal": "low", "xhigh": "max", "ultra": "max"}


def pick(body: JsonObject, *names: str) -> JsonObject:
    """Copy those of the named fields that a body has."""
    return {name: body[name] for name in names if name in body}


def tool_call(call_id: Any, name: Any, arguments: Any) -> JsonObject:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def parsed_arguments(text: str, param: str) -> Any:
    """Parse a call's arguments, which OpenAI's APIs give as JSON in a string."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise invalid(f"The arguments of a tool call in `{param}` are not JSON.", param) from None


def think_field(effort: Any) -> JsonObject:
    """Give the native field for one of OpenAI's reasoning efforts."""
    if not effort:
        return {}
    return {"think": _THINK_OF_EFFORT.get(str(effort), effort)}


def format_field(response_format: JsonObject) -> JsonObject:
    """Give the native field for a format. Only that there is one matters to the count."""
    if response_format.get("type") in ("json_object", "json_schema"):
        return {"format": "json"}
    return {}


def image_data(image_url: Any) -> str:
    """Give the base64 of an image. Ollama rejects any but a data URL, and so does the preflight."""
    if isinstance(image_url, dict):
        image_url = image_url["url"]
    return str(image_url).rpartition(";base64,")[2]
