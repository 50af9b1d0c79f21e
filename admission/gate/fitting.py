"""Compare a request's count with its limits. A new rule on sizes belongs in `check_fit`."""

from typing import Any

from admission.core.count import Count
from admission.core.endpoint import Measurement
from admission.core.errors import uncountable
from admission.core.inputs import check_length, check_total, check_truncation
from admission.core.job import Job
from admission.core.limits import Limits
from admission.core.output import OutputAsk, OutputLimit, decide_output, least_output


def check_fit(job: Job[Any], measurement: Measurement, limits: Limits) -> OutputLimit | None:
    """Raise unless the request fits. It gives the output limit to write into it, if any.

    The job's prompts have been dropped by now, so a rule here goes by the count alone.
    """
    count = measurement.count
    ask = measurement.output or job.output
    name = measurement.name_of_longest or _name_of_longest(job, count)

    # The server's own rule comes first: a client that shortened its prompt to any other limit
    # would be refused again.
    if measurement.refusal:
        raise measurement.refusal
    least = _least_output(job, ask, limits)
    check_length(count, limits, least_output=least, param=job.param, name=name)
    if count.is_lower_bound:
        why = f"the server stopped counting at {count.longest - 1} tokens"
        raise uncountable(job.param, measurement.why_stopped or why)
    if job.total_cap_param:
        check_total(count, limits, job.total_cap_param)

    output = decide_output(ask, count, limits) if ask else None
    if job.truncation:
        check_truncation(job.truncation, count, limits, _limit_in_force(ask, output), name)
    return output


def _name_of_longest(job: Job[Any], count: Count) -> str | None:
    """Give the client's name for the longest prompt, if the client sent several."""
    if len(count.prompts) == 1 or job.total_cap_param:
        return None  # a decision's prompts are the shim's making, and not the client's
    return f"{job.param}[{count.index_of_longest}]"


def _least_output(job: Job[Any], ask: OutputAsk | None, limits: Limits) -> int:
    if ask:
        return least_output(ask, limits)
    return 1 if job.generates_one_token else 0


def _limit_in_force(ask: OutputAsk | None, written: OutputLimit | None) -> int:
    """Give the output limit that the server will see, or 0 if it will see none."""
    if written:
        return written.tokens
    if ask:
        return ask.tokens or ask.unset_means or 0
    return 0
