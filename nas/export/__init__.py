"""Shapes as Hugging Face, GGUF or ONNX model folders. Writing one does not need transformers."""

from nas.export.card import Card, Row, Section
from nas.export.folder import Exported, write_model

__all__ = ["Card", "Exported", "Row", "Section", "write_model"]
