"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the place."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    choices = sorted(known)
    if nearest := get_close_matches(name.lower(), choices, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"choose from: {', '.join(choices)}" if choices else "there are none to choose from"
