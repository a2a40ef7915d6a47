"""The main report, on a pretrained model."""
