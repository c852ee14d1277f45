"""Every way in which a LangChain model's loop can be cut, for tests and the benchmark of the disconnect."""

import warnings

from langchain.agents import create_agent
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate

from antiloop import Ladder, guard, guard_sync
from antiloop.langchain import RepetitionCallbackHandler, RepetitionMiddleware, with_loop_retry
from tests.support.samples import drain

ONCE = Ladder(max_retries=0)
QUESTION = {"q": "x"}
CHAT = {"messages": "x"}


def chain(model):
    return ChatPromptTemplate([("user", "{q}")]) | model | StrOutputParser()


def callback(service):
    return {"callbacks": [RepetitionCallbackHandler(service=service)]}


def retrying(runnable, service, **options):
    return with_loop_retry(runnable, service=service, ladder=ONCE, **options)


def guarded_agent(model, service):
    return create_agent(model, middleware=[RepetitionMiddleware(service=service, ladder=ONCE)])


async def events_v3(runnable, given, config=None, wrap=lambda stream: stream):
    with warnings.catch_warnings(action="ignore"):  # LangChain marks version 3 as beta.
        stream = await runnable.astream_events(given, config, version="v3")
    return await drain(wrap(stream))


ASYNC_CUTS = {
    "guard model": lambda m, s: drain(guard(m.astream("x"), service=s)),
    "guard chain": lambda m, s: drain(guard(chain(m).astream(QUESTION), service=s)),
    "guard chain events": lambda m, s: drain(guard(chain(m).astream_events(QUESTION), service=s)),
    "guard graph": lambda m, s: drain(guard(create_agent(m).astream(CHAT, stream_mode="messages"), service=s)),
    "guard graph events": lambda m, s: drain(guard(create_agent(m).astream_events(CHAT), service=s)),
    "guard model v3": lambda m, s: events_v3(m, "x", wrap=lambda stream: guard(stream, service=s)),
    "guard graph v3": lambda m, s: events_v3(create_agent(m), CHAT, wrap=lambda stream: guard(stream, service=s)),
    "callback ainvoke": lambda m, s: m.ainvoke("x", callback(s)),
    "callback astream": lambda m, s: drain(m.astream("x", callback(s))),
    "callback abatch": lambda m, s: chain(m).abatch([QUESTION], callback(s)),
    "callback chain events": lambda m, s: drain(chain(m).astream_events(QUESTION, callback(s))),
    "callback graph": lambda m, s: create_agent(m).ainvoke(CHAT, callback(s)),
    "callback graph v3": lambda m, s: events_v3(create_agent(m), CHAT, callback(s)),
    "retry ainvoke": lambda m, s: retrying(chain(m), s).ainvoke(QUESTION),
    "retry astream": lambda m, s: drain(retrying(chain(m), s).astream(QUESTION)),
    "retry live": lambda m, s: drain(retrying(chain(m), s, live=True).astream(QUESTION)),
    "middleware": lambda m, s: guarded_agent(m, s).ainvoke(CHAT),
}

SYNC_CUTS = {
    "guard model": lambda m, s: list(guard_sync(m.stream("x"), service=s)),
    "guard chain": lambda m, s: list(guard_sync(chain(m).stream(QUESTION), service=s)),
    "guard graph": lambda m, s: list(guard_sync(create_agent(m).stream(CHAT, stream_mode="messages"), service=s)),
    "callback invoke": lambda m, s: m.invoke("x", callback(s)),
    "callback stream": lambda m, s: list(chain(m).stream(QUESTION, callback(s))),
    "callback batch": lambda m, s: chain(m).batch([QUESTION], callback(s)),
    "callback graph": lambda m, s: create_agent(m).invoke(CHAT, callback(s)),
    "retry invoke": lambda m, s: retrying(chain(m), s).invoke(QUESTION),
    "retry stream": lambda m, s: list(retrying(chain(m), s).stream(QUESTION)),
    "retry live": lambda m, s: list(retrying(chain(m), s, live=True).stream(QUESTION)),
    "middleware": lambda m, s: guarded_agent(m, s).invoke(CHAT),
}
