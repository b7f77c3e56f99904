"""Find tokens, private keys and passwords in URLs by their shape, in time linear in the text.

A token is known by its issuer's prefix, never by looking random, so hashes and sequences are left
alone. The supervisor of commands imports this file too, so it uses the standard library alone.
"""

import re
import string
from collections.abc import Container, Iterator

REDACTED = "[redacted]"
REACH = 16_000  # no match depends on text further away; an RSA key of 16,384 bits fits

_TOKENS = {  # each prefix, and what follows it
    "gh[pousr]_": r"[A-Za-z0-9]{36,}",  # GitHub
    "github_pat_": r"[A-Za-z0-9]{22}_\w{40,}",
    "gl(?:pat|dt|ft|rt|ptt|cbt|oas|soat|imt|agent)-": r"[\w-]{20,}(?:\.[\w-]+)*",  # GitLab
    "sk-": r"(?:(?:proj|svcacct|admin|ant|or-v1)-[\w-]{32,}|[A-Za-z0-9]{48,}|[0-9a-f]{32})",
    "hf_": r"(?:[A-Za-z0-9]{34}|[A-Za-z]{35,})",  # Hugging Face; a wheel's hash can begin so
    "api_org_": r"[A-Za-z]{34}",
    "(?:gsk_|xai-|pplx-)": r"[A-Za-z0-9]{48,}",  # Groq, xAI, Perplexity
    "r8_": r"[A-Za-z0-9]{37}",  # Replicate
    "(?:nvapi-|wandb_v1_)": r"[\w-]{60,}",
    "lsv2_": r"(?:pt|sk)_[0-9a-f]{32}_[0-9a-f]{10}",  # LangSmith
    "AKIA": r"(?=[A-Z]{0,15}[0-9BJOUZ])[A-Z0-9]{16}",  # AWS; a peptide has none of those
    "ASIA": r"(?=[A-Z]{0,15}[2-7])[A-Z2-7]{16}",
    "AIza": r"(?<![+/]AIza)[\w-]{35}",  # Google; not a stretch of base64
    r"ya29\.": r"[\w.-]{30,}",
    "GOCSPX-": r"[\w-]{28}",
    "(?:xox[abeprs]|xapp)-": r"\d+-[A-Za-z0-9-]{16,}",  # Slack
    "[sr]k_(?:live|test)_": r"[A-Za-z0-9]{24,}",  # Stripe
    "npm_": r"[A-Za-z0-9]{36}",
    "pypi-": r"AgE[\w-]{50,}",
    "dckr_[po]at_": r"[\w-]{27,}",
    "do[opr]_v1_": r"[0-9a-f]{64}",  # DigitalOcean
    "(?:dapi|shp(?:at|ca|pa|ss)_)": r"[0-9a-f]{32}",  # Databricks, Shopify
    r"hv[sb]\.": r"[\w-]{90,}",  # Vault
    r"SG\.": r"[\w-]{22}\.[\w-]{43}",  # SendGrid
    "ATATT3": r"[\w=-]{100,}",  # Atlassian
    "AGE-SECRET-KEY-1": r"[A-Z0-9]{58}",
    "eyJ": r"[A-Za-z0-9]{10,500}\.eyJ[\w-]{8,}(?:\.[\w-]+)?",  # a JSON Web Token
}
# A token starts a word, or follows an escape such as `\n`, `%3D` or a colour code.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[\[\d]m))"
_EACH_TOKEN = "|".join(prefix + rest for prefix, rest in _TOKENS.items())
_TOKEN = re.compile(rf"{_START}(?:{_EACH_TOKEN})(?![A-Za-z0-9])", re.ASCII)
# Looking only in words of 20 characters or more is many times faster.
_IN_A_WORD = f"{string.ascii_letters}{string.digits}_.=-".encode()
_AS_W = bytes(ord("w" if code in _IN_A_WORD else " ") for code in range(256))
_LONG_WORD = re.compile(b"w" * 20 + b"w*")

# Secrets with no prefix, known by what stands before them. Each is the pattern's last group.
_LABELLED = {
    r"://": r"""([^\s:/?#"<>]{0,200}):([^\s/?#"'`<>{}\[\]\\]{4,500})@(?!sha\d)(?=[\w\[${])""",
    r"uthorization": r"""["']?[:=] ?["']?(?i:bearer|basic|token) ([\w.~+/-]{16,}=*)""",
    r"UTHORIZATION": r": (?i:bearer|basic|token) ([\w.~+/-]{16,}=*)",
    r"ccessKey": r"\W{1,6}([A-Za-z0-9+/]{40})(?![\w+/])",  # AWS, in its three spellings
    r"secret_access_key": r"\W{1,6}([A-Za-z0-9+/]{40})(?![\w+/])",
    r"SECRET_ACCESS_KEY": r"\W{1,6}([A-Za-z0-9+/]{40})(?![\w+/])",
    r"AccountKey=": r"([A-Za-z0-9+/]{86}==)",  # Azure
    r"hooks\.slack\.com/services/": r"T\w{1,20}/B\w{1,20}/(\w{20,})",
}
_AFTER_A_LABEL = [re.compile(label + rest, re.ASCII) for label, rest in _LABELLED.items()]
_PLACEHOLDER = re.compile(
    r"(?i)(my|your|the)?[_-]?(pass(w(or)?d)?|secret|(access|api)?[_-]?(token|key))([_-]here)?"
    r"|[*x.]+|\$(?-i:[A-Z_][A-Z0-9_]*)|\$[a-z_]+|\$\(.*|%\(\w+\)s|\d{1,5}"
)

_KEY_START = re.compile(r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----")
_KEY_END = re.compile(r"\n-----END [A-Z0-9 ]{0,20}PRIVATE KEY")
# The gap allows for quotes, `\n`, a diff's signs, grep's file names and the key's own headers.
_KEY_LINE = re.compile(r"(?:(?!-----).){0,200}?(?<!\\)([A-Za-z0-9+/]{32,}=*)", re.DOTALL)
_KEY_REST = re.compile(r"((?:(?!-----).){0,400})-----END", re.DOTALL)
_BASE64 = re.compile(r"(?<!\\)[A-Za-z0-9+/]{4,}=*")
_UNFINISHED = re.compile(
    rf"{_START}(?:{'|'.join(_TOKENS)})[\w.=-]*\Z|://[^\s:/]*:[^\s/]*\Z"
    rf"|(?:{'|'.join(list(_LABELLED)[1:])})[^\n]*\Z",
    re.ASCII,
)
_LONGEST_TOKEN = 2000

Secret = tuple[int, int, str]  # its start, its end, and what it is


def find(text: str, exempt: Container[str] = ()) -> list[Secret]:
    """Find the secrets in a text, in order. None holds a line break, and two may overlap."""
    if len(text) < 20 and "://" not in text:  # only a password in a URL can be so short
        return []
    found = (*_tokens(text), *_labelled(text), *_private_keys(text), *_ends_of_keys(text))
    return sorted(span for span in found if text[span[0] : span[1]] not in exempt)


def redact(text: str, exempt: Container[str] = (), start: int = 0, end: int | None = None) -> str:
    """Return `text[start:end]` with each secret replaced. The rest helps to find them."""
    pieces, end = [], len(text) if end is None else end
    for first, last, _ in find(text, exempt):
        if start < last and first < end:
            pieces += [text[start:first], REDACTED]
            start = last
    return "".join((*pieces, text[start:end]))


class Stream:
    """Redacts a text that comes in pieces, holding back what may be the start of a secret."""

    def __init__(self, exempt: Container[str] = ()) -> None:
        self._exempt = exempt
        self._passed = self._held = ""

    def add(self, piece: str, *, is_last: bool = False) -> str:
        text, start = self._passed + self._held + piece, len(self._passed)
        end = len(text) if is_last else max(start, _start_of_unfinished(text))
        self._passed, self._held = text[max(end - 250, 0) : end], text[end:]
        return redact(text, self._exempt, start, end)


def _tokens(text: str) -> Iterator[Secret]:
    for word in _LONG_WORD.finditer(text.encode("ascii", "replace").translate(_AS_W)):
        for token in _TOKEN.finditer(text, *word.span()):
            yield *token.span(), "a token"


def _labelled(text: str) -> Iterator[Secret]:
    for pattern in _AFTER_A_LABEL:
        for found in pattern.finditer(text):
            *user, secret = found.groups()
            if secret not in user and not _PLACEHOLDER.fullmatch(secret):
                yield *found.span(pattern.groups), "a password in a URL" if user else "a token"


def _private_keys(text: str) -> Iterator[Secret]:
    """Find private keys line by line, so that the lines of a file keep their numbers."""
    for header in _KEY_START.finditer(text):
        end = header.end()
        while line := _KEY_LINE.match(text, end):
            yield *line.span(1), "a private key"
            end = line.end()
        rest = _KEY_REST.match(text, end)
        # Code that only names the two markers has neither a long line nor only base64 between.
        if rest and (end > header.end() or _BASE64.fullmatch(rest[1].strip())):
            for piece in _BASE64.finditer(text, *rest.span(1)):
                yield *piece.span(), "a private key"


def _ends_of_keys(text: str) -> Iterator[Secret]:
    """Find the last lines of a key, which `tail` prints without its first."""
    start = 0
    for footer in _KEY_END.finditer(text):
        end, start = footer.start(), max(start, footer.start() - REACH)
        for line in reversed(text[start:end].split("\n")):
            if not _BASE64.fullmatch(line):
                break
            yield end - len(line), end, "a private key"
            end -= len(line) + 1
        start = footer.end()


def _start_of_unfinished(text: str) -> int:
    for key in _KEY_START.finditer(text, max(len(text) - REACH, 0)):
        if text.find("-----END", key.end()) < 0:
            return key.start()
    last_line = max(text.rfind("\n"), len(text) - _LONGEST_TOKEN, 0)
    found = _UNFINISHED.search(text, last_line)
    return found.start() if found else len(text)
