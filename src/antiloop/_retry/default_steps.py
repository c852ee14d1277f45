"""The default ladder. docs/benchmarks.md has the experiment behind it."""

from antiloop._sampling.settings import Step

DEFAULT_STEPS = (
    Step(temperature=0.7, frequency_penalty=0.3),
    Step(temperature=1.0, frequency_penalty=0.5),
)
