"""The depth-shift study."""
