"""One layer or network from two, with a measure of what the blend loses."""

from opwright.blending.analysis import Compatibility, analyze_compatibility
from opwright.blending.blend import BlendReport, align, auto_config, blend_layers, interpolate
from opwright.blending.config import BlendConfig
from opwright.blending.errors import AccuracyError, BlendError
from opwright.blending.strategies import BlendJob, register_strategy
from opwright.blending.validation import Score

__all__ = [
    "AccuracyError",
    "BlendConfig",
    "BlendError",
    "BlendJob",
    "BlendReport",
    "Compatibility",
    "Score",
    "align",
    "analyze_compatibility",
    "auto_config",
    "blend_layers",
    "interpolate",
    "register_strategy",
]
