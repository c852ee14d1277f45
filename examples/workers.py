"""The tasks and models of the two multi-agent examples: replayed by default, or live with --base-url."""

import argparse

from antiloop.testing import ReplayChatModel

TASKS = {
    "greeter": "Greet a guest in one sentence.",
    "poet": "Write a poem about autumn leaves.",
    "closer": "Say goodbye in one sentence.",
}
REPLAYS = {
    "greeter": ["Welcome, come on in."],
    "poet": ["The leaves fall, a sight to behold. " * 500, "Red and gold, they drift to rest."],
    "closer": ["Goodbye, and get home safely."],
}


def models_from_command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--base-url", help="an OpenAI-compatible server, such as the one that `make model` starts")
    parser.add_argument("--model", default="local")
    args = parser.parse_args()
    if not args.base_url:
        return {name: ReplayChatModel(outputs=outputs) for name, outputs in REPLAYS.items()}

    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=args.base_url, model=args.model, api_key="none", temperature=0, max_tokens=1500)
    return dict.fromkeys(TASKS, model)
