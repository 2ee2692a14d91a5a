"""Corpora: text or token ids, split and tokenised once into a memory-mapped cache."""

from nas.data.build import prepare
from nas.data.corpus import Corpus

__all__ = ["Corpus", "prepare"]
