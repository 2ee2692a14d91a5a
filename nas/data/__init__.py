"""Corpora: text or token ids, split and tokenised once into a memory-mapped cache."""

from nas.data.corpus import Corpus, prepare

__all__ = ["Corpus", "prepare"]
