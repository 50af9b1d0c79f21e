"""Decisions that lose something in the shim, like ones that lose nothing, and random ones."""

import base64
import json
from typing import NamedTuple

from hypothesis import strategies as st

from tests.support.requests import QUESTIONS, decision, form

_PNG = b"\x89PNG\r\n\x1a\n\x00" + b"door" * 72
IMAGE = "data:image/png;base64," + base64.b64encode(_PNG).decode()
OTHER_IMAGE = IMAGE[:-4] + "AAAA"
LINK = "https://127.0.0.1:9/door.png"
_WRAPPED = "data:image/png;base64," + base64.encodebytes(_PNG).decode()
_ASKED = json.dumps(QUESTIONS)
_JSON = {"Content-Type": "application/json"}


class Loss(NamedTuple):
    body: object
    path: str
    place: str
    hint: str | None = None
    headers: dict = _JSON


def asking(**question):
    return {"state": "A record.", "questions": {"q": question}}


def _in_a_form(path, place, request, **fields):
    body, headers = form(request, **fields)
    return Loss(body, path, place, headers=headers)


ON_EVERY_SHIM = {
    "instruction": Loss(
        asking(type="noul", instruction="Is it late?"),
        "questions.q.instruction",
        "questions",
        "instructions",
    ),
    "question": Loss(
        asking(type="noul", question="Is it late?"),
        "questions.q.question",
        "questions",
        "instructions",
    ),
    "a further key of a question": Loss(
        asking(type="noul", instructions="Is it late?", notes="Mind the date."),
        "questions.q.notes",
        "questions",
    ),
    "a criterion that its type does not read": Loss(
        asking(type="noul", instructions="Late?", criteria={"ture": "after noon"}),
        "questions.q.criteria.ture",
        "questions",
        "true",
    ),
    "instructions at the top": Loss(decision(instructions="Be strict."), "instructions", "other"),
    "context": Loss(decision(context={"week": "It snowed."}), "context.week", "other"),
    "audio": Loss(decision(audio=["data:audio/wav;base64,AAAA"]), "audio[0]", "other"),
    "videos": Loss(decision(videos=[LINK]), "videos[0]", "other"),
    "a state given twice": Loss(
        f'{{"state": "First.", "state": "Second.", "questions": {_ASKED}}}'.encode(),
        "state",
        "state",
    ),
    "a key of the state given twice": Loss(
        f'{{"state": [{{"due": 1, "due": 2}}], "questions": {_ASKED}}}'.encode(),
        "state[0].due",
        "state",
    ),
    "a question's id given twice": Loss(
        b'{"state": "", "questions": {"q": {"type": "noul", "instructions": "Late?"}, '
        b'"q": {"type": "noul", "instructions": "Lost?"}}}',
        "questions.q",
        "questions",
    ),
}
ON_A_TEXT_SHIM = {
    "images": Loss(decision(images=[IMAGE]), "images[0]", "images"),
    "a link in images": Loss(decision(images=[LINK]), "images[0]", "images"),
    "image_url": Loss(decision(image_url=IMAGE), "image_url", "images"),
    "a data URI in the state": Loss(decision({"photo": IMAGE[:62]}), "state.photo", "images"),
    "an input_image part": Loss(
        decision([{"type": "input_image", "image_url": LINK}]), "state[0].image_url", "images"
    ),
}
ON_A_SHIM_THAT_SEES = {
    "a text beside an image": Loss(
        decision({"type": "image", "image": IMAGE, "body": "It leaks. " * 3000}),
        "state.body",
        "state",
    ),
    "a number beside an image": Loss(
        decision({"door": {"type": "image", "image": IMAGE, "width_cm": 90}}),
        "state.door.width_cm",
        "state",
    ),
    "words after a data URI": Loss(
        decision({"photo": f"{IMAGE} the door was left open"}), "state.photo", "state"
    ),
    "a misspelt field of images": Loss(decision(imgaes=[IMAGE]), "imgaes[0]", "images", "images"),
    "a further field of a form": _in_a_form("notes", "other", decision(), notes="It leaks."),
    "a state beside a form's request": _in_a_form("state", "state", decision(), state="It leaks."),
    "a key given twice in a form": _in_a_form(
        "state", "state", f'{{"state": "First.", "state": "Second.", "questions": {_ASKED}}}'
    ),
}
ON_A_SHIM_WITHOUT_ASSETS = {
    "assets": Loss(decision(assets={"door": IMAGE}), "assets.door", "images"),
    "assets in a form": _in_a_form("assets.door", "other", decision(assets={"door": "part"})),
}

WHOLE = {
    "ids and switches": decision(
        model="jev-latest", effort="fast", request_id="r 1", user="ada", metadata={"run": "no 7"}
    ),
    "a threshold and an id": asking(type="noul", instructions="Late?", threshold=0.7, id="late"),
    "no instructions": asking(type="noul"),
    "options named like switches": asking(criteria={"type": "a kind", "id": "a number", "x": None}),
    "empty fields": decision(images=[], assets={}, context="", instructions=None),
    "a text that is read elsewhere": decision("It leaks.", context="It leaks."),
    "a link in a record": decision({"type": "image", "url": LINK, "alt": "A door."}),
    "a key given twice alike": f'{{"state": "A", "state": "A", "questions": {_ASKED}}}'.encode(),
    "a model given twice": (
        f'{{"model": "a", "model": "b", "state": "A", "questions": {_ASKED}}}'.encode()
    ),
}
WHOLE_ON_A_SHIM_THAT_SEES = {
    "a text beside an image's key": decision({"photo": IMAGE, "notes": ["It leaks.", 3, True]}, 3),
    "an image part with an id": decision([{"type": "image", "image": IMAGE, "id": 7}, "It leaks."]),
    "an image in lines": decision(images=[_WRAPPED]),
    "two images": decision(images=[IMAGE, OTHER_IMAGE]),
}


def check_is_refused(reply, loss):
    assert reply.outcome == (422, "truncation_refused")
    assert f"never shows `{loss.path}` to the model" in reply.message
    assert reply.message.endswith(f"--allow-unread {loss.place}.")
    assert (f"Did you mean `{loss.hint}`?" in reply.message) == (loss.hint is not None)
    assert ("Did you mean" in reply.message) == (loss.hint is not None)


_PIECES = [
    "a",
    "Pump",
    " the",
    " leaks",
    "7",
    "2026",
    "東京",
    "é",
    "🙂",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
]
_PIECES += [".", "?", "'s", '"', "=", "}", "<b>", "<|im_end|>"]
_texts = st.lists(st.sampled_from(_PIECES), max_size=25).map("".join)
_words = _texts.filter(str.strip)
_values = st.recursive(
    _texts | st.integers(-999, 10**6) | st.booleans() | st.none() | st.just(1.5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words, inner, max_size=3),
    max_leaves=6,
)
_choices = st.dictionaries(_words, _words | st.none(), min_size=2, max_size=4)
_sides = st.none() | st.fixed_dictionaries({"true": _words, "false": _words})
_levels = st.lists(_words, min_size=2, max_size=4, unique=True)
_questions = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), "instructions": _texts, "criteria": criteria})
    for kind, criteria in (("choice", _choices), ("noul", _sides), ("score", _levels))
)


def decisions():
    """Requests with each type of question, about a text or any other value."""
    questions = st.dictionaries(st.sampled_from("abc"), _questions, min_size=1)
    state = _texts | st.dictionaries(_words, _values, max_size=4) | _values
    return st.fixed_dictionaries({"state": state, "questions": questions})
