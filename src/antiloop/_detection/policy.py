"""What counts as a loop, and where to look for one."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    SerializationInfo,
    StrictBool,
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
from antiloop._errors import check_type

ChannelName = Literal["text", "reasoning", "tool_args"]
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


class _ToolKeys(Mapping[str, frozenset[str]]):
    """A read-only dict that, unlike `MappingProxyType`, can be pickled."""

    def __init__(self, keys: Mapping[str, frozenset[str]]) -> None:
        self._keys = dict(keys)

    def __getitem__(self, tool: str) -> frozenset[str]:
        return self._keys[tool]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return repr(self._keys)


class Policy(Settings):
    """Frozen detection settings. Store one with `model_dump_json` or pickle."""

    sensitivity: Sensitivity = "balanced"
    """How much repetition it takes: `strict` cuts soonest, `lenient` last. `rules` keep their own thresholds."""
    channels: frozenset[ChannelName] = Field(default=frozenset(get_args(ChannelName)), min_length=1)
    """The parts of a response to watch."""
    exempt_tools: frozenset[StrictStr] = frozenset()
    """Names of tools whose arguments and calls may repeat freely."""
    max_chars: Count | None = None
    """Cut a channel that grows longer than this, whether or not it repeats."""
    rules: tuple[_AnyRule, ...] = ()
    """Run beside the default detector: any of `antiloop.rules`, or your own `Rule`."""
    tool_keys: Annotated[Mapping[StrictStr, frozenset[StrictStr]], AfterValidator(_ToolKeys)] = Field(
        default_factory=lambda: _ToolKeys({})
    )
    """For a tool's name, the arguments that identify its call. Calls that agree on them are the same call."""
    steps: StrictBool = True
    """Whether to look for loops in an agent's steps. Duplicate calls within one response are found either way."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        # A pickle holds only the fields that existed when it was made.
        super().__setstate__(state | {"__dict__": Policy().__dict__ | state["__dict__"]})

    def __hash__(self) -> int:
        # A user's rule need not be hashable; a plain dataclass is not.
        return hash((self.sensitivity, self.channels, self.max_chars, len(self.rules), self.exempt_tools, self.steps))

    @field_serializer("tool_keys")
    def _as_dict(self, keys: Mapping[str, frozenset[str]]) -> dict[str, list[str]]:
        return {tool: sorted(keys[tool]) for tool in sorted(keys)}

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


_DEFAULT_POLICY = Policy()


def checked_policy(policy: Policy | None) -> Policy:
    return check_type("policy", policy, Policy) or _DEFAULT_POLICY
