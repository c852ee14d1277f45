"""The default ladder. docs/benchmarks.md has the experiment behind it."""

from antiloop._sampling.settings import Step

DEFAULT_STEPS = (
    Step(
        temperature=0.8,
        frequency_penalty=0.3,
        # Sampling alone often turns a loop into a ramble. Asking only for brevity gets a title in place of an answer.
        instruction=(
            "Write out everything that was asked for, as concisely as the task allows, and do not repeat yourself."
        ),
    ),
    # A presence penalty is bounded, while a higher frequency penalty would keep growing on long code and JSON.
    Step(temperature=1.0, presence_penalty=0.8),
)
