"""DeepSeek's indexer logits."""
