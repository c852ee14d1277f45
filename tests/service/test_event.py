import json
import pickle
import uuid
from pathlib import Path

import pytest
from pydantic import ValidationError

from antiloop import RepetitionDetected, RepetitionError, guard_sync
from tests.support.samples import LOOP

HERE = Path(__file__).parent


def cut(text=LOOP, **options):
    with pytest.raises(RepetitionError) as raised:
        list(guard_sync([text], **options))
    return raised.value


@pytest.mark.parametrize("text", [LOOP, "half \ud83d an emoji\x00 " * 900])
def test_json_round_trip(text):
    metadata = {"id": uuid.UUID(int=1), "nested": {"ratio": float("nan"), 3: (1, "\ud800")}, "lock": object()}
    event = cut(text, metadata=metadata).event
    assert RepetitionDetected.model_validate_json(event.model_dump_json()) == event
    assert RepetitionDetected.model_validate(json.loads(json.dumps(event.model_dump(mode="json")))) == event


def test_a_stored_event_of_format_1_opens_whole():
    stored = json.loads((HERE / "event_v1.json").read_text())
    assert RepetitionDetected.model_validate(stored).model_dump(mode="json") == stored


def test_the_published_schema_is_current():
    published = json.loads((HERE.parents[1] / "docs" / "event.schema.json").read_text())
    assert published == RepetitionDetected.model_json_schema(), "run `make schema`"


def test_it_is_frozen():
    with pytest.raises(ValidationError):
        cut().event.kind = "other"


def test_the_error_pickles():
    error = cut()
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.event, copy.partial, copy.clean_text, str(copy)) == (error.event, LOOP, error.clean_text, str(error))


def test_generated_text_is_in_no_repr_or_log_line(caplog):
    error = cut()
    assert "tide" in error.event.sample
    assert "tide" not in repr(error) + str(error) + repr(error.event) + str(error.event) + caplog.text
    assert len(caplog.records) == 1
