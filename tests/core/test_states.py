from dataclasses import replace

import pytest

from admission.backends.probe import stand_in
from admission.core.states import Down, Lost, Slow, Unidentified, Unwell, Up, after

STRANGER = stand_in(None, {})
KNOWN = replace(STRANGER, kind="known")
SILENT = Down(KNOWN, "was", silent=True)


@pytest.mark.parametrize(
    ("state", "event", "expected"),
    [
        (Unidentified(STRANGER, "was"), KNOWN, Up(KNOWN)),
        (Unidentified(STRANGER, "was"), Lost("now"), Unidentified(STRANGER, "now")),
        (Unidentified(STRANGER, "was"), Slow("now", False), Unidentified(STRANGER, "now")),
        (Up(KNOWN), Slow("now", False), Up(KNOWN)),
        (Up(KNOWN), Slow("now", True), Down(KNOWN, "now", silent=True)),
        (Up(KNOWN), Lost("now"), Down(KNOWN, "now")),
        (Up(KNOWN), Unwell(KNOWN, "now", ("api",)), Down(KNOWN, "now", ("api",))),
        (SILENT, Slow("now", False), Up(KNOWN)),
        (SILENT, Lost("now"), Down(KNOWN, "now")),
        (Down(KNOWN, "was"), Slow("now", False), Down(KNOWN, "now")),
        (Down(KNOWN, "was", ("api",)), Slow("now", False), Down(KNOWN, "now", ("api",))),
        (Down(KNOWN, "was"), Unwell(STRANGER, "now"), Unidentified(STRANGER, "now")),
    ],
)
def test_the_transitions(state, event, expected):
    assert after(state, event) == expected


def test_what_each_state_serves():
    states = (
        Unidentified(STRANGER, ""),
        Up(KNOWN),
        Down(KNOWN, ""),
        Down(KNOWN, "", ["api"]),
        SILENT,
    )
    assert [state.serves("api") for state in states] == [False, True, False, True, True]
