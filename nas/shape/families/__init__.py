"""The Hugging Face model types that can be imported and exported."""

from nas.shape.families.custom import Custom
from nas.shape.families.deepseek_v2 import DeepseekV2
from nas.shape.families.deepseek_v3 import DeepseekV3
from nas.shape.families.gemma2 import Gemma2
from nas.shape.families.gemma3 import Gemma3
from nas.shape.families.glm4_moe import Glm4Moe
from nas.shape.families.gpt2 import GPT2
from nas.shape.families.gpt_neox import GPTNeoX
from nas.shape.families.gpt_oss import GptOss
from nas.shape.families.granite import Granite
from nas.shape.families.lfm2 import Lfm2
from nas.shape.families.llama import Llama
from nas.shape.families.mistral import Mistral
from nas.shape.families.mixtral import Mixtral
from nas.shape.families.nemotron_h import NemotronH
from nas.shape.families.olmo2 import Olmo2
from nas.shape.families.phi3 import Phi3
from nas.shape.families.qwen2 import Qwen2
from nas.shape.families.qwen3 import Qwen3
from nas.shape.families.qwen3_moe import Qwen3Moe
from nas.shape.families.qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from nas.shape.families.smollm3 import SmolLM3

# A config of these is read as a shape with no `model_type`, as stored ids require.
UNTYPED_FAMILIES = (GPT2(), Llama(), Mistral(), Mixtral(), Qwen2(), Qwen3(), Qwen3Moe())
# A shape with no `model_type` is exported as the first of these that holds it.
STOCK_FAMILIES = (*UNTYPED_FAMILIES, DeepseekV3())
_OTHERS = (
    Gemma2(),
    Gemma3(),
    Phi3(),
    Olmo2(),
    Granite(),
    SmolLM3(),
    GPTNeoX(),
    GptOss(),
    Glm4Moe(),
    DeepseekV2(),
    Qwen3Next(),
    Qwen35(),
    Qwen35Moe(),
    Lfm2(),
    NemotronH(),
)
CUSTOM = Custom()
FAMILIES = {family.model_type: family for family in (*STOCK_FAMILIES, *_OTHERS, CUSTOM)}
# The values of a shape's `model_type`. Qwen's classes are named for shapes whose layers differ.
MODEL_TYPES = ("qwen2", "qwen3", "qwen3_moe", "deepseek_v3", *(family.model_type for family in _OTHERS))
