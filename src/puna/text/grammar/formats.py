"""The formats of strings, as regular expressions. Each matches only valid values, though not always all of them."""

_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?"
_TIME = rf"{_CLOCK}(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
LOCAL_DATE_TIME = f"{_DATE}T{_CLOCK}"

# Longer numbers would overflow Python's timedelta.
_HOURS = r"T(\d{1,6}H(\d{1,6}M(\d{1,9}S)?)?|\d{1,6}M(\d{1,9}S)?|\d{1,9}S)"
_DAYS = r"(\d{1,4}Y(\d{1,4}M(\d{1,6}D)?)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D)"

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL = rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+"
_URI_PART = r"([\w.~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*"
_SCHEME = "[A-Za-z][A-Za-z0-9+.-]*"
_URI = rf"{_SCHEME}:{_URI_PART}(#{_URI_PART})?"
_URI_REFERENCE = rf"({_SCHEME}:{_URI_PART}|[\w.~-]*([/?]{_URI_PART})?)(#{_URI_PART})?"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_POINTER = "(/([^/~]|~[01])*)*"


def _either(*alternatives: str) -> str:
    return f"({'|'.join(alternatives)})"


def _groups(least: int, most: int) -> str:
    """Groups of an IPv6 address, with colons between them."""
    if not most:
        return ""
    return f"({_GROUP}(:{_GROUP}){{{max(0, least - 1)},{most - 1}}}){'' if least else '?'}"


def _ipv4_network(length: int) -> str:
    """The bits after the prefix must be zero."""
    whole, bits = divmod(length, 8)
    partial = [_either(*map(str, range(0, 256, 256 >> bits)))] if bits else []
    return r"\.".join([*[_OCTET] * whole, *partial, *"0000"][:4]) + f"/{length}"


def _ipv6_network(groups: int) -> str:
    """With a prefix that covers the groups before the double colon."""
    return f"{_groups(groups, groups)}::/{_either(*map(str, range(16 * groups, 129)))}"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


def url(scheme: str = _SCHEME) -> str:
    """With a host that browsers take, whose last label is not a number unless all are."""
    label = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
    host = _either(rf"({label}\.)*[A-Za-z][A-Za-z0-9]*(-[A-Za-z0-9]+)*", _IPV4)
    port = r"(:([1-5]?\d{1,4}|6[0-4]\d{3}))?"
    return rf"{scheme}://([\w.~-]+(:[\w.~-]+)?@)?{host}{port}([/?]{_URI_PART})?(#{_URI_PART})?"


def decimal(digits: int | None = None, places: int | None = None) -> str:
    """A number with at most so many digits, of which at most so many follow the point."""

    def written(whole: int | None, fraction: int | None) -> str:
        before = "0" if whole == 0 else rf"\d{{1,{whole or ''}}}"
        return before if fraction == 0 else rf"{before}(\.\d{{1,{fraction or ''}}})?"

    if digits is None:
        return "-?" + written(None, places)
    splits = range(min(digits, 64)) if places is None else [min(places, digits)]
    return "-?" + _either(*(written(digits - fraction, fraction) for fraction in splits))


def anchored(pattern: str) -> str:
    """Anchor a pattern, since a schema's patterns otherwise match anywhere in a string."""
    return f"^({pattern})$"


_IPV6 = _either(_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8)))
_ADDRESSES = {
    "ipv4network": _either(*map(_ipv4_network, range(33))),
    "ipv6network": _either(*map(_ipv6_network, range(8))),
    "ipv4interface": rf"{_IPV4}(/(3[0-2]|[12]?\d))?",
    "ipv6interface": rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?",
}

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d{{1,6}}W)",
    **dict.fromkeys(("email", "idn-email", "name-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **_ADDRESSES,
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "ipvanynetwork": _either(_ADDRESSES["ipv4network"], _ADDRESSES["ipv6network"]),
    "ipvanyinterface": _either(_ADDRESSES["ipv4interface"], _ADDRESSES["ipv6interface"]),
    **dict.fromkeys(("uuid", "guid"), rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"),
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    **dict.fromkeys(("url", "multi-host-uri"), url()),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "decimal": decimal(),
    "fraction": r"-?\d+(\.\d+|/[1-9]\d*)?",
    # Protocol Buffers writes 64-bit integers as strings.
    "int64": r"-?(0|[1-9]\d{0,17}|[1-8]\d{18})",
    "uint64": r"(0|[1-9]\d{0,18})",
}
# llguidance knows these too. It allows more of their valid values, except for dates, where it allows invalid ones.
NATIVE = ("email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Formats that constrain nothing. OpenAPI and pydantic use them to say what a string is for.
LABELS = ("binary", "password", "path", "file-path", "directory-path", "textarea", "text", "string", "")
