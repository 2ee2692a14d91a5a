"""Shapes as Hugging Face model folders. Writing one does not need transformers."""

from nas.export.card import Card, Row
from nas.export.folder import MAX_FRESH_PARAMS, Exported, write_model

__all__ = ["MAX_FRESH_PARAMS", "Card", "Exported", "Row", "write_model"]
