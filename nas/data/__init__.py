"""Corpora: text or token ids, split and tokenised once into a memory-mapped cache."""

from nas.data.build import prepare
from nas.data.cache import cache_dir
from nas.data.corpus import Corpus
from nas.data.tokenizer import byte_tokenizer_json

__all__ = ["Corpus", "byte_tokenizer_json", "cache_dir", "prepare"]
