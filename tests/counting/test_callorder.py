import json

import pytest

from admission.counting.callorder import put_names_first


@pytest.mark.parametrize("indent", [None, 2])
def test_each_printed_call_is_reordered_and_nothing_inside_its_arguments(indent):
    inner = {"arguments": 1, "name": "kept"}

    def prompt(*keys):
        function = {key: {"name": "add", "arguments": inner}[key] for key in keys}
        return 'say {"arguments": oops} ' + json.dumps([{"function": function}] * 2, indent=indent)

    assert put_names_first(prompt("arguments", "name")) == prompt("name", "arguments")
