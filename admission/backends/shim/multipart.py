"""A decision that is sent as a form, with its JSON in one field and its images as files."""

import email.parser
import email.policy
from collections.abc import Iterator
from contextlib import suppress

from admission.apis.decisionbody import DecisionBody, parse_decision
from admission.apis.decisiontexts import is_text_field, lost_text
from admission.backends.shim.rendering import Shim
from admission.core.errors import Refusal, invalid
from admission.core.jsonbody import JsonObject, check_structure, encode

_ADVICE = "The shim reads one field of a form, so put this text in the JSON of the field `request`"


def parse_form(shim: Shim, raw: bytes, content_type: str) -> DecisionBody:
    """Parse a form with the shim's own code, and note the text fields that it passes over."""
    if not shim.health.images:
        raise invalid("This shim reads no images, and so no multipart requests. Send JSON.")
    body = shim.parse_multipart(content_type, raw)
    check_structure(encode(body))
    lost = []
    for name, content in _text_fields(raw, content_type):
        request = _as_the_request(content, body)
        if request is not None:
            lost += request.lost
        elif content.strip() and is_text_field((name,)):
            lost.append(lost_text((name,), _ADVICE))
    return DecisionBody(body, lost)


def _text_fields(raw: bytes, content_type: str) -> Iterator[tuple[str, bytes]]:
    """Give the name and the content of each field that is no file."""
    head = f"Content-Type: {content_type}\r\n\r\n".encode(errors="replace")
    form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + raw)
    for part in form.iter_parts():
        if part.get_filename() is None and part.get_content_maintype() != "image":
            name = part.get_param("name", "unnamed", header="content-disposition")
            content = part.get_payload(decode=True)
            yield str(name), content if isinstance(content, bytes) else part.as_bytes()


def _as_the_request(content: bytes, body: JsonObject) -> DecisionBody | None:
    """Parse a field, if it is the one that the shim made `body` from."""
    with suppress(Refusal):
        request = parse_decision(content)
        # The shim has added the form's files to the images.
        if request | {"images": None} == body | {"images": None}:
            return request
    return None
