"""Keeping the secrets in `storage_options` and in URLs out of everything that accel writes or says."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

OPTIONS_KEY = "storage_options"
# Each store has its own names for secrets, so text counts as one unless its name is known to be harmless.
_HARMLESS = re.compile(
    r"endpoint(_url|_override)?|region(_name)?|profile|project|account_name|host|addressing_style|signature_version|mode"
)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC|HF)_.*(KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING).*")
_SECRET_NAME = re.compile(r"key|secret|token|pass|pin", re.IGNORECASE)
_START = r"(?:://|(?<=[a-z][a-z0-9]):[/\\](?![/\\]))"  # In a `Path`, a URL has one slash.
_PLACEHOLDER = r"(?:\$?\{\w*\}|\$(?-i:[A-Z_]+)|%s)"  # The program fills it in.
_PASSWORD = re.compile(
    rf"""({_START}) (?![a-zA-Z]:[/\\])          # A drive is no user.
    [^/\\\s:@\[]* :
    (?!\d+[/\\?,;'"] | {_PLACEHOLDER}[/@])      # A port is no password.
    [^\s@]* @ (?!sha\d+:)                       # Nor is the tag before an image's digest.
    (?:[^\s/\\@'",]*@)*""",
    re.VERBOSE,
)
# Only its look tells a token from a user's name. Under other protocols it is a user or a container.
_TOKEN_AS_USER = re.compile(rf"((?i:https?){_START})(?=[\w.~%-]*?(?:[\w-]{{24}}|(?=[\w-]*\d)[\w-]{{16}}))[\w.~%-]+@")
_QUERY = re.compile(rf"({_START}[^\s?]*)\?[\w.-]+=[^\s'\"]*")
_URL = re.compile(rf"{_START}[^\s'\"]+")
_SECRET_PARAMETER = re.compile(
    rf"""([?&;][\w.-]*(?:
        (?:password|pwd|secret)= |
        (?:sig|signature|token|credential|(?:api|access|account|secret)[-_]?key)=
        (?!(?:true|false|\d{{1,5}}(?:\.\d+)?)(?:[&;\#]|$))  # A setting, as in `max_token=512`.
    )) (?!{_PLACEHOLDER}(?:[&;\#]|$)) [^&;\#]+""",
    re.IGNORECASE | re.VERBOSE,
)


def without_url_passwords(text: str) -> str:
    """`text` without the passwords, tokens and signatures of the URLs in it. The rest of a query is a setting."""
    if ":/" not in text and ":\\" not in text:
        return text
    text = _TOKEN_AS_USER.sub(r"\1", _PASSWORD.sub(r"\1", text))
    return _URL.sub(lambda url: _SECRET_PARAMETER.sub(r"\1***", url[0]), text)


def without_url_secrets(text: str) -> str:
    """`text` without the passwords and the query strings, which hold signatures, of the URLs in it."""
    return _QUERY.sub(r"\1", without_url_passwords(text))


def recordable(name: Any, value: Any) -> Any:
    """`value`, but of one that is named `storage_options` only switches, numbers, and text such as the endpoint."""
    return _public(value) if isinstance(value, Mapping) and isinstance(name, str) and name == OPTIONS_KEY else value


def _public(options: Mapping[Any, Any]) -> dict[Any, Any]:
    public: dict[Any, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            public[name] = _public(value)
        elif not _is_secret(name, value):
            public[name] = without_url_secrets(value) if isinstance(value, str) else value
    return public


def redacted(text: str, options: Mapping[str, Any]) -> str:
    """A library's message, which may quote a request."""
    variables = (value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))
    for secret in sorted({*_secrets(options), *variables}, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return without_url_secrets(text)


def _is_secret(name: Any, value: Any) -> bool:
    if isinstance(value, str):
        return not _HARMLESS.fullmatch(str(name))
    if value is None or isinstance(value, bool):
        return False
    return not isinstance(value, int | float) or bool(_SECRET_NAME.search(str(name)))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif _is_secret(name, value):
            yield from map(str, value if isinstance(value, list | tuple) else [value])
