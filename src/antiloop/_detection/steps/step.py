"""The little that is remembered of one tool call."""

from dataclasses import dataclass

from antiloop._detection.loop import SAMPLE_LIMIT
from antiloop._detection.steps.arguments import essential_arguments, is_repeatable
from antiloop._detection.steps.courtesy import is_courtesy, without_courtesies
from antiloop._detection.steps.outcome import Outcome, outcome_of, without_bookkeeping
from antiloop._detection.steps.values import as_text, parsed_arguments, result_text


@dataclass(slots=True, kw_only=True)
class Step:
    call: int
    """A hash of the tool and its arguments."""
    exact: int
    """A hash of the call and its result."""
    loose: int
    """The same without the arguments that only tune the call."""
    outcome: Outcome
    courtesy: bool
    waiting: bool
    """Whether an unchanged answer is to be expected for a while."""
    exempt: bool
    call_text: str
    result_text: str


def read_step(tool: str, args: object, result: object, *, exempt: bool) -> Step:
    """Raises if the values cannot be read."""
    args, answer = parsed_arguments(args), result_text(result)
    args_text, outcome = as_text(args), outcome_of(answer)
    call = hash((tool, args_text))
    courtesy = is_courtesy(answer) and (addressing := without_courtesies(args)) != args
    if courtesy:
        exact = loose = hash((tool, as_text(addressing)))
    else:
        gist = without_bookkeeping(answer, outcome)
        exact = hash((call, gist))
        loose = hash((tool, as_text(essential_arguments(tool, args, answer, outcome)), gist))
    return Step(
        call=call,
        exact=exact,
        loose=loose,
        outcome=outcome,
        courtesy=courtesy,
        waiting=outcome is Outcome.WAITING or is_repeatable(tool, args_text),
        exempt=exempt,
        call_text=f"{tool}({args_text[:SAMPLE_LIMIT]})",
        result_text=answer[:SAMPLE_LIMIT],
    )
