"""Put a copy of a translation in doubt, on a server that cuts unasked (see core/doubt.py)."""

from dataclasses import replace
from typing import TypeVar

from admission.core.count import NO_SLACK
from admission.core.doubt import Doubt
from admission.core.job import Job, Reader
from admission.core.jsonbody import JsonObject
from admission.counting.forms import form_of_request

Prompt = TypeVar("Prompt")


def in_doubt(reader: Reader[Prompt], api_name: str) -> Reader[Prompt]:
    """Make a reader whose counts are inexact until the usage has confirmed their form."""

    def read(body: JsonObject) -> Job[Prompt]:
        return replace(reader(body), doubt=doubt_about(body, api_name))

    return read


def doubt_about(body: JsonObject, api_name: str) -> Doubt:
    return Doubt((api_name, form_of_request(body)), NO_SLACK)
