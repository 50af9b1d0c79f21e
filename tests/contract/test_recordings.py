import pytest

from tests.contract.recordings import LENGTH, paths_in, play, recorded
from tests.standins import MAKERS
from tests.support.requests import DATA


@pytest.mark.parametrize("name", sorted(path.stem for path in DATA.glob("recordings/*.json")))
def test_the_stand_in_does_what_the_real_server_did(start, name):
    server, recording = start.server(MAKERS[name](LENGTH)), recorded(name)
    heard = play(server, paths_in(recording), server.switches)
    assert {step: heard[step] for step in recording} == recording
