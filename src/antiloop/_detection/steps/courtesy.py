"""Recognise an English message that is polite and says nothing else."""

import re

_LONGEST = 300
_POLITE = re.compile(
    r"\b(?:thank|appreciat|grateful|welcome|pleasure|glad|happy to|cheers|(?:good)?bye|farewell|take care|likewise"
    r"|you too|no problem|no worries|any ?time|(?:great|good|nice|wonderful|lovely) (?:day|one|work|job)"
    r"|all the best|same to you|talk soon|see you|don't mention)\w*"
)
_FILLER = """
a about absolutely again all also always am an and any anything are as ask assist assistance at be been best
collaborating collaboration could course d day do else everything excellent feel for free from goes great happy has have
hear help helpful helping here how i if indeed is it just kind kindness know let ll lot m many me mine more most much my
need next nice no not now of oh ok okay once our out perfect questions re reach really rest s should so soon support
sure t team that the there this time to together too truly us ve very was we well will wishes with wonderful words work
working would yes you your
"""
_FILLER_WORDS = frozenset(_FILLER.split())


def is_courtesy(value: object) -> bool:
    """Whether this is thanks or a farewell with hardly a word of substance."""
    if not isinstance(value, str) or len(value) > _LONGEST:
        return False
    rest, polite_phrases = _POLITE.subn(" ", value.lower())
    words = re.findall(r"\w+", rest)
    substance = [word for word in words if word not in _FILLER_WORDS]
    return polite_phrases > 0 and len(substance) <= len(words) // 6 and all(map(str.isalpha, substance))


def without_courtesies(args: object) -> object:
    """The arguments with each courtesy blanked, which leaves such things as the recipient."""
    if isinstance(args, dict):
        return {name: "" if is_courtesy(value) else value for name, value in args.items()}
    return "" if is_courtesy(args) else args
