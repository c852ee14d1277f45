"""What a policy and the built-in rules share: they are frozen, and refuse a misspelt field."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

# Strict, because True would otherwise pass as 1.
Count = Annotated[int, Field(gt=0, strict=True)]
Repeats = Annotated[int, Field(ge=2, strict=True)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
