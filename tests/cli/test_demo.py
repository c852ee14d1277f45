import json
from importlib.resources import files

from antiloop import Ladder
from antiloop._cli import main
from tests.support.protocols import Reply
from tests.support.samples import GOOD, LOOPING


def test_the_replay_says_so_and_shows_the_loop_the_cut_the_event_and_the_retry(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    places = [
        output.index(text) for text in ("Replay", "Attempt 1", "Cut after", "RepetitionDetected", "Retry", "Recovered")
    ]
    assert places == sorted(places)


def test_the_recorded_retry_was_made_with_the_default_step():
    recorded = json.loads(files("antiloop._cli.demo").joinpath("recording.json").read_text())
    assert recorded["attempts"][1]["sampling"] == Ladder().steps[0].model_dump(exclude_defaults=True)


def test_live_with_model_text_that_would_steer_a_terminal(server, capsys):
    server.script(LOOPING, Reply(f"{GOOD}\x1b[2J[bold]"))
    assert main(["demo", "--base-url", f"{server.url}/v1", "--model", "mine"]) == 0
    assert f"{GOOD}\\x1b[2J[bold]" in capsys.readouterr().out
    assert server.requests[0].was_cut()
    assert [(body["model"], body["temperature"] >= 0.7) for body in server.bodies] == [("mine", False), ("mine", True)]


def test_a_model_that_never_recovers_is_a_failure(server, capsys):
    server.script(LOOPING)
    assert main(["demo", "--base-url", f"{server.url}/v1", "--model", "mine"]) == 1
    assert "Still looping after 3 attempts" in capsys.readouterr().out


def test_a_refusal_or_a_missing_url_is_explained(server, capsys):
    server.script(Reply(status=401))
    assert main(["demo", "--base-url", server.url]) == 2
    assert "401" in capsys.readouterr().err
    assert main(["demo", "--model", "mine"]) == 2
    assert "--base-url" in capsys.readouterr().err
