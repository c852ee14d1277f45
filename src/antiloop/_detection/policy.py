"""What counts as a loop, and where to look for one."""

from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    GetPydanticSchema,
    SerializationInfo,
    StrictStr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_serializer,
)

from antiloop._detection.published.circuit_breaker import CircuitBreaker
from antiloop._detection.published.suffix_repeats import SuffixRepeats
from antiloop._detection.published.token_cycles import TokenCycles
from antiloop._detection.rule import Rule
from antiloop._detection.settings import Count, Settings

Channel = Literal["text", "reasoning", "tool_args"]
Sensitivity = Literal["lenient", "balanced", "strict"]

_BuiltInRule = SuffixRepeats | TokenCycles | CircuitBreaker


def _as_rule(value: object, load_built_in: ValidatorFunctionWrapHandler) -> object:
    if isinstance(value, type):
        raise ValueError(f"expected a rule, got the class {value.__name__}; pass an instance: {value.__name__}()")
    if isinstance(value, Rule) and callable(value.start):
        return value
    if isinstance(value, dict):
        return load_built_in(value)
    raise ValueError(f"expected a rule, which has a start() method, got {type(value).__name__}")


_AnyRule = Annotated[
    Rule,
    GetPydanticSchema(lambda _, build: build.generate_schema(Annotated[_BuiltInRule, Field(discriminator="type")])),
    WrapValidator(_as_rule),
]


class Policy(Settings):
    """Frozen detection settings. Store one with `model_dump_json` or pickle."""

    sensitivity: Sensitivity = "balanced"
    """How much repetition it takes: `strict` cuts soonest, `lenient` last. `rules` keep their own thresholds."""
    channels: frozenset[Channel] = Field(default=frozenset(get_args(Channel)), min_length=1)
    """The parts of a response to watch."""
    exempt_tools: frozenset[StrictStr] = frozenset()
    """Names of tools whose arguments and calls may repeat freely."""
    max_chars: Count | None = None
    """Cut a channel that grows longer than this, whether or not it repeats."""
    rules: tuple[_AnyRule, ...] = ()
    """Run beside the default detector: any of `antiloop.rules`, or your own `Rule`."""

    def __hash__(self) -> int:
        # A user's rule need not be hashable; a plain dataclass is not.
        return hash((self.sensitivity, self.channels, self.exempt_tools, self.max_chars, len(self.rules)))

    @field_serializer("channels", "exempt_tools", when_used="json")
    def _in_order(self, names: frozenset[str]) -> list[str]:
        return sorted(names)

    @field_serializer("rules")
    def _tagged(self, rules: tuple[Any, ...], info: SerializationInfo) -> list[dict[str, Any]]:
        for rule in rules:
            # The exact type, because a subclass would come back as its parent.
            if type(rule) not in get_args(_BuiltInRule):
                raise ValueError(
                    f"rules: {type(rule).__name__} is not a built-in rule, so a dump could not restore it; "
                    "pickle the policy, or dump it with exclude={'rules'}"
                )
        return [rule.model_dump(mode=info.mode) for rule in rules]
