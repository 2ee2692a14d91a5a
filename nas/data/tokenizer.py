"""Naming, loading, training and applying tokenizers."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nas.data.files import stamp
from nas.data.special_tokens import DECLARING_FILES, TOKENIZER_CONFIG, SpecialTokens, declared_tokens
from nas.errors import BadInput, about
from nas.text import expand_home, read_text
from nas.units import parse_count

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CHOICES = "bytes, bpe:SIZE, ids:SIZE, a tokenizer.json or its folder, or a Hugging Face name"
_SIZES = {"bpe": (257, 2**18), "ids": (2, 2**24)}
_MAX_FILE = 128 * 2**20
_FILE = "tokenizer.json"
_OLDER_FILES = ("tokenizer.model", "vocab.json", "vocab.txt")
# No name on the hub is spelled so.
_PATH_LIKE = re.compile(r"^[./~]|/$|/.*/|\.json$")

# Encoding takes over 100 bytes of memory per byte of text, so the text is encoded in small pieces.
_PIECE = 2**14
_PIECES_PER_BATCH = 16

_SAMPLE = 8 * 2**20
_SAMPLE_PIECE = 2**10
_SAMPLE_DISTINCT = 3 * 2**20

# Tokenizers end a word before a lone space, so a cut there changes no token. Any space is second best.
_LAST_GAP = re.compile(r".*\w(?= \w)|.*\S(?=\s)", re.DOTALL)


@dataclass(frozen=True)
class Choice:
    """A parsed `data.tokenizer`. `size` is the size of the vocabulary, if the name gives it."""

    kind: Literal["bytes", "bpe", "ids", "file", "hub"]
    name: str
    size: int = 0

    @classmethod
    def parse(cls, name: str, folder: Path = Path()) -> "Choice":
        """A relative path starts at `folder`. A tokenizer on the disk wins over a name on the hub."""
        if name == "bytes":
            return cls("bytes", name, 256)
        kind, colon, size = name.partition(":")
        if colon and kind in _SIZES:
            low, high = _SIZES[kind]
            with about(f"tokenizer {name!r}"):
                count = parse_count(size)
            if not low <= count <= high:
                raise BadInput(f"tokenizer {name!r}: the size must be from {low} to {high:,}")
            return cls("bpe" if kind == "bpe" else "ids", f"{kind}:{count}", count)
        path = folder / expand_home(name)
        if _PATH_LIKE.search(name) or (name and _holds_tokenizer(path)):
            is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises for a name that is too long)
            return cls("file", str(path / _FILE if is_folder else path))
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) or re.fullmatch(
            r"(?i)(bytes?|bpe|ids)[-_]?\d*k?", name
        ):
            raise BadInput(f"unknown tokenizer {name!r}; use {_CHOICES}")
        return cls("hub", name)

    def stamps(self) -> list[object]:
        """What identifies the tokenizer and its declarations, without reading or fetching them."""
        if self.kind == "file":
            return [stamp(file) for file in (Path(self.name), *_declaring_files(self).values())]
        return [self.name, *DECLARING_FILES] if self.kind == "hub" else [self.name]


def _holds_tokenizer(path: Path) -> bool:
    """A folder of other things, such as text, may have a model's name by chance."""
    files = (path, *(path / name for name in (_FILE, TOKENIZER_CONFIG, *_OLDER_FILES)))
    return any(os.path.isfile(file) for file in files)  # noqa: PTH113 (as above)


def token_dtype(vocab: int) -> np.dtype[Any]:
    """The narrowest type that holds every id, in one byte order everywhere."""
    return np.dtype(np.min_scalar_type(vocab - 1)).newbyteorder("<")


def byte_tokenizer_json() -> str:
    """A byte-level BPE without merges, whose ids are the bytes themselves."""
    # The library spells each byte as a visible character: itself if it is one, else the next from U+0100 on.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = sorted(set(range(256)) - set(visible))
    vocab = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    return json.dumps(
        {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model}
    )


def load(choice: Choice) -> "Tokenizer":
    """Load a tokenizer from a file or the hub, with truncation, padding and dropout turned off."""
    from tokenizers import Tokenizer

    path = _file(choice)
    text = read_text(path, _MAX_FILE)
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise BadInput(f"{path} is not a tokenizer.json of the tokenizers library: {error}") from None
    if not 2 <= vocab_size(tokenizer) <= _SIZES["ids"][1]:
        raise BadInput(f"{path} has a vocabulary of {vocab_size(tokenizer):,}; use a trained tokenizer")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def special_tokens(choice: Choice) -> SpecialTokens:
    """Those that a tokenizer which has loaded declares, in its own file and in those beside it."""
    return declared_tokens(read_text(_file(choice), _MAX_FILE), _declaring_files(choice))


def train_bpe(text: Path, size: int) -> "Tokenizer":
    """A byte-level BPE, learned from pieces spread evenly over a file."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_sample(text), trainer)
    return tokenizer


def vocab_size(tokenizer: "Tokenizer") -> int:
    """One more than the largest id, which is more than the count where ids have gaps."""
    return int(max(tokenizer.get_vocab().values(), default=-1)) + 1


def encode(tokenizer: "Tokenizer", text: Path) -> Iterator[tuple[bytes, int]]:
    """Yield a file's ids in pieces, as `token_dtype` bytes, each with the number of bytes read so far."""
    dtype, pieces, done = token_dtype(vocab_size(tokenizer)), _pieces(text), 0
    while batch := list(islice(pieces, _PIECES_PER_BATCH)):
        try:
            encodings = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"the tokenizer cannot encode this corpus ({error}); choose another") from None
        done += sum(len(piece.encode()) for piece in batch)
        yield b"".join(np.array(encoding.ids, dtype).tobytes() for encoding in encodings), done


def loses_text(tokenizer: "Tokenizer", text: Path) -> bool:
    """Whether encoding and decoding changes the start of a file, for example by lowercasing it."""
    piece = next(_pieces(text)).strip()
    ids = tokenizer.encode(piece, add_special_tokens=False).ids
    return bool(tokenizer.decode(ids, skip_special_tokens=False).strip() != piece)


def _pieces(text: Path) -> Iterator[str]:
    with text.open(encoding="utf-8", newline="") as file:
        rest = ""
        while block := file.read(_PIECE):
            piece = rest + block
            gap = _LAST_GAP.match(piece, len(piece) // 2)
            cut = gap.end() if gap else len(piece)
            yield piece[:cut]
            rest = piece[cut:]
        if rest:
            yield rest


def _sample(text: Path) -> list[str]:
    size, pieces = text.stat().st_size, []
    with text.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_PIECE, size * _SAMPLE_PIECE // _SAMPLE)):
            file.seek(start)
            pieces.append(file.read(_SAMPLE_PIECE).decode(errors="ignore"))
    # Training's memory grows with the distinct words, and in text without spaces each piece is one word.
    distinct = sum(len(word.encode()) for word in {word for piece in pieces for word in piece.split()})
    return pieces[:: 1 + distinct // _SAMPLE_DISTINCT]


def _file(choice: Choice) -> Path:
    if choice.kind != "hub":
        return Path(choice.name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(choice.name, _FILE))
    except Exception as error:  # it passes on the errors of its HTTP library, which differs between versions
        raise BadInput(
            f"cannot fetch {_FILE} for {choice.name!r} from Hugging Face ({_cause(error)}), and no folder of "
            f"that name holds one; check the name, the network and HF_TOKEN. A tokenizer is {_CHOICES}"
        ) from None


def _declaring_files(choice: Choice) -> dict[str, Path]:
    """Those that exist beside the tokenizer. Offline, the hub's are those that were fetched before."""
    if choice.kind != "hub":
        beside = {name: Path(choice.name).parent / name for name in DECLARING_FILES}
        return {name: path for name, path in beside.items() if os.path.isfile(path)}  # noqa: PTH113
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    files = {}
    for name in DECLARING_FILES:
        try:
            files[name] = Path(hf_hub_download(choice.name, name))
        except EntryNotFoundError:
            continue
        except Exception as error:
            raise BadInput(f"cannot fetch {name} for {choice.name!r} ({_cause(error)}); try again") from None
    return files


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
