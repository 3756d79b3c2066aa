"""Attention shapes of language and video models, by name or from a Hugging Face config."""
