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
_WORD = re.compile(r"[!-z]+")  # only ASCII, since other scripts write whole sentences without a space
_MISPLACED_RECIPIENT = re.compile(rf"\s*(?:{_WORD.pattern}\s+to=|(?=functions\.))([^\s{{]+)")


class Header:
    def __init__(self) -> None:
        self.channel = ""
        self.tool = ""  # the tool that the message is sent to, without its namespace if that is `functions`

    def read(self, opener: str, section: str, goes_on: bool, is_cut: bool) -> str:
        """Reads the section after the marker `opener`, and returns the text at its end that no header could have.

        `goes_on` means that the next marker belongs to this header, and `is_cut` that the model had not finished. Only
        then does one unknown word count as part of the header, because it could otherwise be all that the model said.
        """
        first = _FIRST_WORD[opener].match(section)
        if opener == CHANNEL and first:
            self.channel = first[1]
        at = first.end() if first else 0
        while recipient := _RECIPIENT.match(section, at) or (goes_on and _MISPLACED_RECIPIENT.match(section, at)):
            self.tool = "" if recipient[1] in (*_ROLES, "all") else recipient[1].removeprefix(FUNCTIONS)
            at = recipient.end()
        rest = section[at:]
        word = rest.strip()
        if opener or at:
            is_header = word == "json" or ((goes_on or is_cut) and bool(_WORD.fullmatch(word)))
        else:
            is_header = is_cut and any(whole.startswith(word) for whole in ("assistant", "to="))
        return "" if not word or is_header else rest.removeprefix(" ") if at else rest
