"""The stability study."""
