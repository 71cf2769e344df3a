"""Users' names as identifiers that are safe in C, C++ and JavaScript."""

import re
import unicodedata

MAX_LENGTH = 48  # characters that are kept
# Their keywords, the lower-case macros of C's headers and compilers, and our own parameters.
_RESERVED = """
alignas alignof and and_eq arguments asm assert auto await bitand bitor bool break case catch char
char16_t char32_t char8_t class co_await co_return co_yield compl complex concept const const_cast
consteval constexpr constinit context continue debugger decltype default delete do double
dynamic_cast else enum errno eval explicit export extends extern false far finally float for friend
function goto i386 if imaginary implements import in inline instanceof int interface layout let
linux long mutable namespace near new noexcept noreturn not not_eq null nullptr operator or or_eq
package private protected public register reinterpret_cast requires restrict return short signed
sizeof small static static_assert static_cast stderr stdin stdout struct super switch template this
thread_local throw true try typedef typeid typename typeof union unix unsigned using var virtual
void volatile wchar_t while with workspace_bytes xor xor_eq yield
""".split()  # noqa: SIM905 (a list would take a page)


class Identifiers:
    """Gives each text an identifier of its own. None has capitals, which macros may have taken."""

    def __init__(self) -> None:
        self._taken = set(_RESERVED)

    def make(self, text: str, *suffixes: str) -> str:
        """The name is also free with each of the `suffixes`."""
        stem = spell(text).lower()
        name, count = stem + "_" * stem.endswith("_t"), 1
        while not self._taken.isdisjoint(name + suffix for suffix in ("", *suffixes)):
            name, count = f"{stem}_{count}", count + 1
        self._taken.update(name + suffix for suffix in ("", *suffixes))
        return name


def spell(text: str) -> str:
    """`text` in ASCII letters, digits and underscores, of which a letter comes first."""
    plain = "".join(x for x in unicodedata.normalize("NFKD", text) if not unicodedata.combining(x))
    name = "_".join(re.findall("[A-Za-z0-9]+", plain))[:MAX_LENGTH].rstrip("_")
    return name if name[:1].isalpha() else f"x{name}"
