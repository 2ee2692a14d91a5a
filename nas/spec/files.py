"""Reading a spec, or a file like one, from TOML, YAML or JSON."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nas.errors import BadInput
from nas.spec.schema import S, Spec, validate
from nas.spec.values import MAX_CHARACTERS, MAX_DEPTH
from nas.text import parse_json, read_text

MAX_BYTES = 2**20
_DEEP_KEY = re.compile(rf"""(?m)^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+') *\. *){{{MAX_DEPTH}}}""")


def load_spec(path: Path) -> Spec:
    """The spec in a file. Its paths stay as written, relative to the file's folder."""
    return load_table(Spec, path, "spec", if_empty="for the default search, name no spec")


def load_table(section: type[S], path: Path, what: str, if_empty: str = "it should hold keys") -> S:
    """A file that is written as a spec is. `what` it is goes into the errors."""
    readers = {".toml": _read_toml, ".yaml": _read_yaml, ".yml": _read_yaml, ".json": _read_json}
    text = read_text(path, MAX_BYTES)
    if path.suffix.lower() not in readers:
        raise BadInput(f"{path}: a {what}'s name must end in .toml, .yaml or .json")
    if not text.strip():
        raise BadInput(f"{path} is empty; {if_empty}")
    try:
        data = readers[path.suffix.lower()](path, text)
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply to be a {what}") from None
    try:
        return validate(section, data)
    except BadInput as error:
        raise BadInput("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None


def to_toml(table: Mapping[str, Any], path: str = "") -> str:
    """For tables with bare keys. None is left out, and a knob's choices stay on one line."""
    tables = {
        key: value for key, value in table.items() if isinstance(value, Mapping) and "choices" not in value
    }
    lines = [
        f"{key} = {_toml_value(value)}\n"
        for key, value in table.items()
        if key not in tables and value is not None
    ]
    lines += [f"\n[{path}{key}]\n{to_toml(value, f'{path}{key}.')}" for key, value in tables.items()]
    return "".join(lines)


def _toml_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{choices = {_toml_value(value['choices'])}}}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _read_json(path: Path, text: str) -> Any:
    return parse_json(text, path)


def _paste_fix(text: str, number: int) -> str | None:
    """The fix for damage from a web page or a word processor in this line or the one before, if any."""
    lines = "\n".join(text.split("\n")[max(number - 2, 0) : number])
    fixes = {
        "```": "remove the Markdown fence",
        "\u00a0": "replace the non-breaking space with a plain one",
        "[\u2018\u2019\u201c\u201d]": 'use plain double quotes (")',
    }
    return next((fix for pattern, fix in fixes.items() if re.search(pattern, lines)), None)


def _read_toml(path: Path, text: str) -> Any:
    if _DEEP_KEY.search(text):  # tomllib's time and memory grow with the square of a key's parts
        raise BadInput(f"{path}: a key is nested more than {MAX_DEPTH} levels deep; flatten it")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        found = re.search(r" \(at line (\d+), column \d+\)", str(error))
        if not isinstance(error, tomllib.TOMLDecodeError):
            raise BadInput(f"{path} holds a number with thousands of digits; shorten it") from None
        if found is None:
            raise BadInput(f"{path}: not valid TOML: {error}") from None
        line = text.split("\n")[int(found[1]) - 1].strip()
        cause = str(error).replace(found[0], "")
        if fix := _paste_fix(text, int(found[1])):
            cause = fix
        elif re.search(r'"[^"]*\\[^"]*"', line):
            cause = "write a path with forward slashes, or in single quotes"
        elif (
            bare := re.fullmatch(r"([\w.]+)\s*=\s*(\w[^\"'#]*?)\s*(#.*)?", line)
        ) and "overwrite" not in cause:
            meant = bare[2].lower() if bare[2].lower() in ("true", "false") else f'"{bare[2]}"'
            cause = f"write {bare[1]} = {meant}"
        raise BadInput(f"{path}, line {found[1]}: not valid TOML: {cause}") from None


class _Loader(yaml.SafeLoader):
    characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stop at once if aliases repeat a long text, since parsing the rest would take seconds."""
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.ScalarNode):
            self.characters += len(node.value)
            if self.characters > MAX_CHARACTERS:
                raise BadInput(f"with its aliases written out, it has over {MAX_CHARACTERS:,} characters")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # PyYAML would silently keep the last
                    raise yaml.MarkedYAMLError(
                        None, None, f"the key {key.value!r} appears twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: Any) -> Any:
        """YAML would read the date 2026-01-31 as a date, the time 1:30 as 90, and 010 as 8."""
        if len(node.value) > 1_000:
            raise BadInput(
                f"line {node.start_mark.line + 1} holds a number with over 1,000 digits; shorten it"
            )
        return node.value if re.search(r":|^0\d|\d-", node.value) else self.construct_yaml_int(node)


for _tag in ("int", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)


def _read_yaml(path: Path, text: str) -> Any:
    try:
        data = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(
            f"{path}, line {line}: not valid YAML: {_paste_fix(text, line) or error.problem}"
        ) from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
    return {} if data is None else data
