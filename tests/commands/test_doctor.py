"""`admission-proxy doctor` finds each fault, and names its mend."""

import trustme

from admission.testing.simulator import MODEL
from tests.standins.ollama import Ollama
from tests.standins.vllm import BERT
from tests.support import images_shim
from tests.support import proxy as support
from tests.support.inprocess import run
from tests.support.requests import CHAT


def faults(*flags):
    done = run("doctor", *flags)
    found = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert (done.returncode, done.stderr) == (1 if found else 0, "")
    return "\n".join(found)


def test_a_sound_chain_passes_with_one_real_request(start, vllm):
    assert faults("--upstream", vllm.url, "--tokenizer", MODEL) == ""
    assert len(vllm.received(CHAT)) == 1
    assert faults(*start.shim(vllm).flags, "--cap", 300) == ""


def test_a_certificate_that_cannot_be_served(vllm, tmp_path):
    ours, another = (trustme.CA().issue_cert("127.0.0.1") for _ in range(2))
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    flags = ("--upstream", vllm.url, "--ssl-certfile", certificate, "--ssl-keyfile", key)
    ours.cert_chain_pems[0].write_to_path(certificate)
    assert f"--ssl-keyfile: cannot read {key}: No such file" in faults(*flags)
    another.private_key_pem.write_to_path(key)
    assert "matching pair" in faults(*flags)
    ours.private_key_pem.write_to_path(key)
    assert faults(*flags) == ""


def test_a_server_that_is_down(start):
    vllm = start.vllm()
    shim = start.shim(vllm)
    assert shim.get("/health").status == 200
    vllm.stop()
    assert f"cannot connect to {vllm.url}/v1/models; start the server, or check --vllm" in faults(
        *shim.flags
    )
    shim.stop()
    assert f"cannot connect to {shim.url}/v1/models; start the shim" in faults(*shim.flags)


def test_a_shim_with_no_flag_and_a_flag_with_no_shim(start, vllm):
    shim = start.shim(vllm)
    assert "pass --shim" in faults("--upstream", shim.url)
    assert "leave out --shim" in faults(*shim.flags, "--upstream", vllm.url)


def test_a_config_that_differs(start, vllm):
    for running in {"system": "Choose."}, {"prefill": "Pick:"}, {"max_state_tokens": 200}:
        flags = start.shim(vllm, prompt=running).flags
        assert "--shim-config" in faults(*flags[:-1], start.shim(vllm).flags[-1])


def test_a_cap_above_what_the_shim_or_the_model_takes_is_only_a_note(start, vllm):
    for flags, takes in (start.shim(vllm).flags, 300), (["--upstream", vllm.url], 8192):
        assert faults(*flags, "--cap", takes + 1) == ""
        said = run("doctor", *flags, "--cap", takes + 1).stdout
        assert f"note cap        {takes + 1} is above the {takes} tokens" in said


def test_an_old_release_is_noted(vllm):
    vllm.answer("/version", {"version": "0.28.0"})
    done = run("doctor", "--upstream", vllm.url)
    assert done.returncode == 0
    assert "note version    vLLM 0.28 is older than 0.32" in done.stdout


def test_shapes_that_disagree_with_the_model_length(vllm):
    flags = ("--upstream", vllm.url, "--warmup-prompt-lens", 8000, "--warmup-new-tokens")
    assert faults(*flags, 192) == ""
    assert "8100, but the server has 8192" in faults(*flags, 100)


def test_a_tokenizer_that_disagrees(vllm):
    assert "--tokenizer" in faults("--upstream", vllm.url, "--tokenizer", BERT)


def test_a_key_that_is_wanted_and_a_bill_that_differs(vllm):
    vllm.answer(CHAT, {"error": "Unauthorized"}, 401)
    assert "--upstream-api-key" in faults("--upstream", vllm.url)
    vllm.answer(CHAT, {"usage": {"prompt_tokens": 5}})
    assert "reported 5 tokens for a request counted at 31" in faults("--upstream", vllm.url)


def test_it_says_what_this_shim_does_not_read(start, vllm):
    def line(*module):
        report = run("doctor", *start.shim(vllm, *module).flags).stdout
        return next(line for line in report.splitlines() if line.startswith("note decisions"))

    always = "a question's further keys, top-level `instructions`, `context`"
    assert line().endswith(f"never reads them: images, {always}")
    assert line(images_shim).endswith(f"reads them: the other keys of an image object, {always}")


class WithAnEmbedderFirst(Ollama):
    def pages(self):
        return super().pages() | {"/v1/models": {"data": [{"id": "minilm"}, {"id": "smol:latest"}]}}


def test_it_tests_a_model_that_takes_a_chat_and_says_which(start):
    done = run("doctor", *start.server(WithAnEmbedderFirst(4096)).flags)
    assert done.returncode == 0, done.stdout
    assert "the tests below use smol:latest" in done.stdout
    assert "/api/chat reported" in done.stdout


def test_the_help_has_the_guards_before_the_shim_and_spyre():
    text = support.run("--help").stdout
    assert text.index("guards:") < text.index("the decision shim:") < text.index("Spyre")
