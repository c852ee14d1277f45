"""The results as a Markdown table, with a column for each strategy."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from rich import box
from rich.table import Table

from .outcome import STUB_TOKENS, Outcome

NO_FIGURE = "-"


def results_table(outcomes: Mapping[str, Sequence[Outcome]]) -> Table:
    columns = [_figures(column) for column in outcomes.values()]
    table = Table("", *outcomes, box=box.MARKDOWN)
    for label in columns[0]:
        table.add_row(label, *(column[label] for column in columns))
    return table


def _figures(outcomes: Sequence[Outcome]) -> dict[str, str]:
    recovered = [outcome for outcome in outcomes if outcome.recovered]

    def count(holds: Callable[[Outcome], bool]) -> str:
        return str(sum(map(holds, outcomes)))

    def parsing(kind: str) -> str:
        of_kind = [outcome for outcome in recovered if outcome.prompt.kind == kind]
        return f"{sum(outcome.parses for outcome in of_kind)} of {len(of_kind)}" if of_kind else NO_FIGURE

    def per_recovered(tokens: int) -> str:
        return f"{tokens / len(recovered):,.0f}" if recovered else NO_FIGURE

    tokens = sum(outcome.tokens for outcome in outcomes)
    lengths = [outcome.answer_tokens for outcome in recovered]
    return {
        "Recovered": f"{len(recovered)} ({len(recovered) / len(outcomes):.1%})",
        "Recovered by the first retry": count(lambda outcome: outcome.recovered and len(outcome.attempts) == 2),
        "Still looping": count(lambda outcome: outcome.looped),
        "At the cap, no loop detected": count(lambda outcome: not (outcome.recovered or outcome.looped)),
        "Recovered code that parses": parsing("code"),
        "Recovered JSON that parses": parsing("json"),
        "Median recovered answer, tokens": f"{median(lengths):.0f}" if lengths else NO_FIGURE,
        f"Recovered answers under {STUB_TOKENS} tokens": count(lambda outcome: outcome.is_stub),
        "Tokens in all": f"{tokens:,}",
        "Tokens per recovered answer": per_recovered(tokens),
        "The same, retries only": per_recovered(sum(outcome.retry_tokens for outcome in outcomes)),
    }
