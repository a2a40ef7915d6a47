"""The main job: from a model and its tokens to a report on how far its output can move.

The files are the steps, in order. `_probe` takes the arguments, and `_tokens` chooses what is
probed. `_answer` and `_whole` measure a model on a cloud, `_pretrained` and `_scale` one on a text
or a picture, and `_blocks` either. They return the records of `_findings`. `_layouts` writes those
as JSON, `_claims` checks them, and `_lead`, `_verdict` and `_page` show them with `_figures`.
`_together` runs independent measurements side by side.
"""

from measureformer.inspection._blocks import chosen_blocks as chosen_blocks
from measureformer.inspection._blocks import log_slope as log_slope
from measureformer.inspection._probe import probe, probe_model
from measureformer.inspection._tokens import alice as alice

__all__ = ["probe", "probe_model"]
