"""The Hugging Face model types that can be imported and exported, one in each file."""

from nas.shape.families.custom import Custom
from nas.shape.families.gpt2 import GPT2
from nas.shape.families.llama import Llama
from nas.shape.families.mistral import Mistral
from nas.shape.families.mixtral import Mixtral
from nas.shape.families.qwen2 import Qwen2
from nas.shape.families.qwen3 import Qwen3
from nas.shape.families.qwen3_moe import Qwen3Moe

# A shape is exported as the first of these that holds it.
STOCK_FAMILIES = (GPT2(), Llama(), Mistral(), Mixtral(), Qwen2(), Qwen3(), Qwen3Moe())
FAMILIES = {family.model_type: family for family in (*STOCK_FAMILIES, Custom())}
