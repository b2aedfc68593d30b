"""Names Harmony's markers, and reads the header of a message.

    <|start|>ROLE<|channel|>NAME to=RECIPIENT <|constrain|>TYPE<|message|>

The recipient may also follow the role. A section is the text between two markers.
"""

import re

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
ANALYSIS, COMMENTARY, FINAL = CHANNELS = ("analysis", "commentary", "final")
FUNCTIONS = "functions."

_ROLES = ("assistant", "user", "developer", "system")
# What each marker's section begins with. A reply's first section has no marker, since the prompt ends with the role.
_FIRST_WORD = {
    "": re.compile(r"\s*(assistant)(?=\s+to=|\s*\Z)"),
    START: re.compile(rf"\s*({'|'.join(_ROLES)})\b"),
    CHANNEL: re.compile(rf"\s*({'|'.join(CHANNELS)})"),
    CONSTRAIN: re.compile(r"\s*((?i:json)|\w+(?=\s*\Z))"),
}
_RECIPIENT = re.compile(r"\s*to=([^\s{]*)")
_BARE_RECIPIENT = re.compile(r"\s*(functions\.[^\s{]+)")
_ONE_WORD = re.compile(r"\s*([\w/?-]+)(?=\s+to=|\s*\Z)")


class Header:
    def __init__(self) -> None:
        self.channel = ""
        self.tool = ""  # the tool that the message is sent to, without its namespace if that is `functions`

    def read(self, opener: str, section: str, goes_on: bool, is_cut: bool) -> str:
        """Reads the section after the marker `opener`, and returns the text at its end that no header could have.

        `goes_on` means that the next marker belongs to this header. Only then does an unknown word count as the name of
        a channel, a tool or a type, because it could otherwise be all that the model had to say.
        """
        first = _FIRST_WORD[opener].match(section)
        if opener == CHANNEL and (first := first or (_ONE_WORD.match(section) if goes_on else None)):
            self.channel = first[1]
        at = first.end() if first else 0
        while recipient := _RECIPIENT.match(section, at) or (goes_on and _BARE_RECIPIENT.match(section, at)):
            self.tool = "" if recipient[1] in (*_ROLES, "all") else recipient[1].removeprefix(FUNCTIONS)
            at = recipient.end()
        rest = section[at:]
        word, expected = rest.strip(), CHANNELS if opener == CHANNEL else _ROLES
        is_type = (word == "json" and bool(at)) or ((goes_on or is_cut) and self.tool and _ONE_WORD.fullmatch(word))
        is_unfinished = is_cut and any(whole.startswith(word) for whole in (*expected, "to=", "json"))
        return "" if not word or is_type or is_unfinished else rest.removeprefix(" ") if at else rest
