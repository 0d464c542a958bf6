"""Runs a model on data, for both the coordinator and the agent: data readers, the ONNX trainer and the torch trainer.

Only `model_runtime.torch_backend` imports torch.
"""

import os

# onnxruntime reads this variable once, on import. The equivalent API call would take effect too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
