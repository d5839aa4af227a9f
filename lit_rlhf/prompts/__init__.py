"""Prompt files: reading them, checking them, tokenising them and batching them."""
