"""The gaussian-flow study."""
