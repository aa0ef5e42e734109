"""The `key = value` files of TI's tools, read as people type them and not as strictly as TI's parsers do."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from qemu_tidl.errors import TidlError
from qemu_tidl.files import PathLike, read_bytes

_MAX_BYTES = 1 << 18
_MAX_SETTINGS = 512
_QUOTED = re.compile(r"""["“”„]([^"“”]*)["“”]|['\u2018]([^'\u2019]*)['\u2019]""")
_COMMENT = re.compile(r"#|(?:^|\s)//(?:\s|$)|^\s*(?://|;)")
_TRUTH = {"0": False, "false": False, "1": True, "true": True}


class _Entry(NamedTuple):
    line: int
    value: str


def read_lines(path: PathLike) -> list[str]:
    text = read_bytes(path, _MAX_BYTES).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise TidlError(
            f"{path}: this is not a config in UTF-8. If it is one in UTF-16, save it as UTF-8. "
            "If it is a net file, name its parameter file too."
        )
    return text.splitlines()


class Config:
    """Settings under TI's spelling of their keys, and a note for each one that is overridden or has no effect.

    Args:
        keys: those that the caller reads.
        inert: those that have no effect, and why.
        aliases: other dialects' names for some of `keys`.
    """

    def __init__(
        self, path: PathLike, keys: Collection[str], inert: Mapping[str, str], aliases: Mapping[str, str] | None = None
    ) -> None:
        self.file, self.folder = Path(path), Path()
        self.notes: list[str] = []
        self._entries: dict[str, _Entry] = {}
        known = {key.lower(): key for key in [*keys, *inert, *(aliases or {})]}
        for typed, entry in self._settings():
            key = known.get(typed.lower()) or self._unknown(typed, entry.line, known)
            key = (aliases or {}).get(key, key)
            if key in self._entries and self._entries[key].value != entry.value:
                self.notes.append(f"{key} on line {self._entries[key].line} is overridden by line {entry.line}.")
            self._entries[key] = entry
        for key in self._entries:
            if key not in keys:
                self.ignore(key, inert.get(key, "this kind of config has no such key"))

    def _settings(self) -> Iterator[tuple[str, _Entry]]:
        depth = count = 0
        for number, line in enumerate(read_lines(self.file), 1):
            bare = _COMMENT.split(line, 1)[0].strip()
            if depth > 0 or not bare:  # tidl-api's list of layer groups may go on over several lines
                depth += bare.count("{") - bare.count("}")
                continue
            key, equals, value = (part.strip() for part in line.partition("="))
            if not equals or not re.fullmatch(r"\w{1,64}", key):
                raise self._error(number, f"'{bare[:60]}' is no setting. Write key = value, or start the line with #")
            if quoted := _QUOTED.match(value):
                value, rest = quoted[1] or quoted[2] or "", _COMMENT.split(value[quoted.end() :], 1)[0]
                is_clean = not rest.strip().rstrip(";,")
            else:
                value = _COMMENT.split(value, 1)[0].strip().rstrip(";,").rstrip()
                is_clean = not re.search('[="“”]', value)
                depth = value.count("{") - value.count("}") if value.startswith("{") else 0
            if not is_clean:
                raise self._error(number, f"{key} has a stray quote or more than a value. Write one setting a line")
            if (count := count + 1) > _MAX_SETTINGS:
                raise self._error(number, f"a config holds at most {_MAX_SETTINGS} settings. Check that it is one")
            yield key, _Entry(number, value.strip())
        if depth > 0:
            raise TidlError(f"{self.file}: a list that opens with {{ never ends. Close it.")

    def _unknown(self, key: str, line: int, known: Mapping[str, str]) -> str:
        """A slip of the finger would silently leave a default in force. Any other key TI's tools pass over too."""
        if nearest := difflib.get_close_matches(key.lower(), known, 1, cutoff=0.75):
            raise self._error(line, f"there is no key '{key}'. Did you mean {known[nearest[0]]}? If not, remove it")
        return key

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def text(self, key: str) -> str:
        return self._entries[key].value if key in self else ""

    def numbers(self, key: str) -> tuple[float, ...]:
        try:
            words = re.split(r"[\s,;]+", self.text(key).strip("[](){} "))
            values = tuple(map(float, words)) if key in self else ()
            if all(map(isfinite, values)):
                return values
        except ValueError:
            pass
        raise self.error(key, "it must be a number, or several with blanks between")

    def integers(self, key: str, allowed: Collection[int], described: str = "") -> tuple[int, ...]:
        values = self.numbers(key)
        if any(value % 1 or int(value) not in allowed for value in values):
            if isinstance(allowed, range):
                described = described or f"a whole number from {allowed[0]} to {allowed[-1]}"
            raise self.error(key, f"it must be {described or ' or '.join(map(str, allowed))}")
        return tuple(map(int, values))

    def integer(self, key: str, default: int, allowed: Collection[int], described: str = "") -> int:
        """The default may be stated, even where it is not among the values allowed."""
        if len(self.numbers(key)) > 1:
            raise self.error(key, "it must be one number")
        return default if self.numbers(key) in ((), (default,)) else self.integers(key, allowed, described)[0]

    def flag(self, key: str, default: bool) -> bool:
        if key in self and self.text(key).lower() not in _TRUTH:
            raise self.error(key, "it must be 0 or 1")
        return _TRUTH.get(self.text(key).lower(), default)

    def locate(self, *inputs: str) -> None:
        """Choose the folder that relative paths start from, by where the files that these keys name are.

        It is the working directory, as for TI's tools, or else the config's own. An export's configs always
        mean the files beside them.
        """
        paths = {key: self._as_typed(key) for key in inputs}
        here, beside = Path(), self.file.parent
        folders = (beside, here) if (beside / "manifest.json").is_file() else (here, beside)
        missing = {folder: [key for key, path in paths.items() if not (folder / path).exists()] for folder in folders}
        self.folder = min(folders, key=lambda folder: len(missing[folder]))
        if absent := missing[self.folder]:
            raise self.error(
                absent[0],
                f"there is no {(self.folder / paths[absent[0]]).absolute()}. "
                "All relative paths start from the working directory, or all from the config's folder",
            )

    def path(self, key: str) -> Path:
        return self.folder / self._as_typed(key)

    def _as_typed(self, key: str) -> Path:
        if not self.text(key):
            raise TidlError(f"{self.file}: it does not give {key}. Add a line {key} = FILE.")
        path = Path(self.text(key).replace("\\", "/"))
        if re.match("[A-Za-z]:", str(path)) and not path.drive:
            raise self.error(key, "this system has no such drive. Use a relative path")
        if len(str(path)) > 1024 or any(len(part.encode()) > 200 for part in path.parts):
            raise self.error(key, "it is too long for a path")
        return path

    def ignore(self, key: str, reason: str) -> None:
        if key in self and not any(note.startswith(f"{key} has") for note in self.notes):
            self.notes.append(f"{key} has no effect: {reason}.")

    def override(self, key: str, value: object, reason: str) -> None:
        change = f"= {self.text(key)} is overridden by" if key in self else "is not given, and taken as"
        self.notes.append(f"{key} {change} {value}: {reason}.")

    def error(self, key: str, problem: str) -> TidlError:
        if key not in self:
            return TidlError(f"{self.file}: {key} is not given; {problem}.")
        return self._error(self._entries[key].line, f"{key} is '{self.text(key)[:200]}'; {problem}")

    def _error(self, line: int, problem: str) -> TidlError:
        return TidlError(f"{self.file}, line {line}: {problem}.")
